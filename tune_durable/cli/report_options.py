"""The options of `report`."""

from typing import Annotated

import typer

from tune_durable.cli import report as page
from tune_durable.cli.options import Endpoint, Metric, Mode, Run, Source, folder_at
from tune_durable.errors import OptionError
from tune_durable.report.data import Request


def command(
    source: Source,
    file: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write one .html file.")
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Show it live. EXP may also be a storage_path.")
    ] = False,
    host: Annotated[
        str | None, typer.Option("--host", metavar="ADDRESS", help="Default: 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="N", min=0, max=65535, help="Default: a free one."),
    ] = None,
    metric: Metric = None,
    mode: Mode = None,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Show the search as a web page: in a file, or live."""
    if serve == (file is not None):
        raise OptionError("Give either --output FILE to write the page, or --serve to show it.")
    if not serve and (host is not None or port is not None):
        raise OptionError("--host and --port go with --serve.")
    request = Request(metric, mode, run, endpoint_url)
    if file is None:
        page.serve(folder_at(source, endpoint_url), request, host, port)
    else:
        page.write(folder_at(source, endpoint_url), request, file)

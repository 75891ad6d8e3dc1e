"""The commands, their options and their exit codes."""

import enum
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tune_durable.cli import doctor, output, progress, status, verify
from tune_durable.cli.pull import show as show_pulled
from tune_durable.commands.pull import Choice, local_folder, pull
from tune_durable.commands.status import Status, read_status
from tune_durable.commands.verify import verify as verify_store
from tune_durable.errors import DamagedJournalError, OptionError, TuneDurableError
from tune_durable.experiment import Experiment
from tune_durable.storage.location import Location, locate
from tune_durable.version import __version__

PROGRAM = "tune-durable"
UNSOUND, FAILED = 1, 2
# Some releases of typer use click's class, and others their own copy of it.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Mode(str, enum.Enum):
    MIN = "min"
    MAX = "max"


Source = Annotated[
    str,
    typer.Argument(metavar="EXP", help="The experiment's folder or URI: <storage_path>/<name>."),
]
Endpoint = Annotated[
    str | None,
    typer.Option("--endpoint-url", metavar="URL", help="The address of an S3-compatible store."),
]
Run = Annotated[
    int | None, typer.Option("--run", metavar="N", help="An earlier run under the same name.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print strict JSON.")]
Metric = Annotated[
    str | None,
    typer.Option("--metric", metavar="NAME", help="Rank by this. Default: the experiment's."),
]
Direction = Annotated[
    Mode | None, typer.Option("--mode", case_sensitive=False, help="Default: the experiment's.")
]


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit code."""
    try:
        return int(app(list(arguments) or ["--help"], PROGRAM, standalone_mode=False) or 0)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else PROGRAM
        output.show_error(error.format_message())
        output.show(output.line(f"See `{command} --help`."), stream=sys.stderr)
        return FAILED
    except (TuneDurableError, OSError) as error:
        output.show_error(str(error))
        return UNSOUND if isinstance(error, DamagedJournalError) else FAILED


def _folder(place: str, endpoint_url: str | None) -> Location:
    location = locate(place, endpoint_url=endpoint_url)
    if location.filesystem.type_name == "local" and os.path.isfile(location.path):
        raise OptionError(f"{location.path} is a file. Give a folder, such as the one it lies in.")
    return location


def _show_version(wanted: bool) -> None:
    if wanted:
        output.show(output.line(f"{PROGRAM} {__version__}"))
        raise typer.Exit()


@app.callback()
def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Inspect, check and copy stored Ray Tune experiments. No cluster is needed."""


@app.command("status")
def _status(
    source: Source,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until the run ends.")] = False,
    interval: Annotated[
        float, typer.Option("--interval", metavar="SECONDS", help="Time between refreshes.")
    ] = 2.0,
    metric: Metric = None,
    mode: Direction = None,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Show who is writing, the trials by state, and the best one."""
    if not 0 < interval <= 86400:
        raise OptionError(f"--interval must be above 0 and at most 86400 seconds, not {interval}.")
    experiment = Experiment(_folder(source, endpoint_url).open(), run)

    def read() -> Status:
        return read_status(experiment, metric, mode.value if mode else None)

    if watch:
        status.watch(experiment, read, interval, as_json)
    else:
        status.show(read(), as_json)


@app.command("verify")
def _verify(
    source: Source, as_json: AsJson = False, run: Run = None, endpoint_url: Endpoint = None
) -> None:
    """Check the journal, the checkpoints and Tune's usual files."""
    report = verify_store(_folder(source, endpoint_url).open(), run)
    verify.show(report, as_json)
    raise typer.Exit(UNSOUND if report.damage else 0)


@app.command("pull")
def _pull(
    source: Source,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A local folder.")],
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint (default).")] = False,
    trial: Annotated[
        str | None,
        typer.Option(
            "--trial", metavar="ID", help="This trial's latest checkpoint; with --best, its best."
        ),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every kept checkpoint, each in its trial's folder.")
    ] = False,
    metric: Metric = None,
    mode: Direction = None,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace an earlier pull, and files of the same names."),
    ] = False,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Download checkpoints. Run it again to continue."""
    ranked = bool(best or metric or mode)
    if everything and (ranked or trial is not None):
        raise OptionError(
            "--all takes every checkpoint: drop --best, --trial, --metric and --mode."
        )
    choice = Choice(everything, trial, ranked, metric, mode.value if mode else None)
    location = _folder(source, endpoint_url)
    folder = local_folder(destination, location)
    pulled = pull(Experiment(location.open(), run), folder, choice, replace, progress.bar)
    show_pulled(pulled, folder, everything)


@app.command("doctor")
def _doctor(
    place: Annotated[
        str, typer.Argument(metavar="PATH", help="An experiment, or any folder or URI.")
    ],
    as_json: AsJson = False,
    endpoint_url: Endpoint = None,
) -> None:
    """Measure a store, and name the bottleneck of an experiment's sync."""
    report = doctor.examine(_folder(place, endpoint_url))
    doctor.show(report, as_json)
    raise typer.Exit(UNSOUND if report.store.problems else 0)


@app.command("export")
def _export(
    source: Source,
    destination: Annotated[
        str | None, typer.Argument(metavar="[DEST]", help="A new folder or URI. Default: in place.")
    ] = None,
    run: Run = None,
    before_damage: Annotated[
        bool, typer.Option("--before-damage", help="Take the moment before a damaged commit.")
    ] = False,
    endpoint_url: Endpoint = None,
) -> None:
    """Write the layout that plain Ray resumes.

    This loads the experiment's pickles, which can run any code: export only what you trust.
    """
    origin = _folder(source, endpoint_url)
    target = None if destination is None else _folder(destination, endpoint_url)
    from tune_durable.tune.export import export_experiment

    summary = export_experiment(origin, target, run=run, before_damage=before_damage)
    output.show(*map(output.line, summary.split("\n")))

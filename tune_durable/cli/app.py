"""The commands, their options and their exit codes."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from tune_durable.cli import doctor, ls, output, progress, results, show, status, verify
from tune_durable.cli import report as page
from tune_durable.cli.options import (
    AsJson,
    By,
    Direction,
    Endpoint,
    Metric,
    Run,
    Source,
    folder_at,
    opened,
    warn,
)
from tune_durable.cli.prune import Dialogue
from tune_durable.cli.pull import show as show_pulled
from tune_durable.commands.ls import read_listing
from tune_durable.commands.pull import Choice, local_folder, pull
from tune_durable.commands.results import read_results, step_rows, trial_rows
from tune_durable.commands.show import read_trial
from tune_durable.commands.status import Status, read_status
from tune_durable.commands.tables import writer_for
from tune_durable.commands.verify import verify as verify_store
from tune_durable.errors import DamagedJournalError, OptionError, TuneDurableError
from tune_durable.experiment import Experiment
from tune_durable.journal.joined import open_joined
from tune_durable.report.data import Request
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


@app.command("ls")
def _ls(
    place: Annotated[str, typer.Argument(metavar="PATH", help="A storage_path: folder or URI.")],
    as_json: AsJson = False,
    endpoint_url: Endpoint = None,
) -> None:
    """List the experiments in a folder, newest first."""
    location = folder_at(place, endpoint_url)
    ls.show(read_listing(location, progress.bar), location.open().label, as_json)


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
    experiment = opened(source, run, endpoint_url)

    def read() -> Status:
        return read_status(experiment, metric, mode.value if mode else None)

    if watch:
        status.watch(experiment, read, interval, as_json)
    else:
        status.show(read(), as_json)


@app.command("results")
def _results(
    source: Source,
    metric: Metric = None,
    mode: Direction = None,
    by: Annotated[
        By, typer.Option("--by", case_sensitive=False, help="Which step of a trial counts.")
    ] = By.LAST,
    top: Annotated[int | None, typer.Option("--top", metavar="N", help="Only the N best.")] = None,
    steps: Annotated[bool, typer.Option("--steps", help="A row for each step.")] = False,
    file: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write .csv, .parquet or .jsonl."),
    ] = None,
    as_json: AsJson = False,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """List the trials, best first, with the parameters that vary."""
    if file is not None and as_json:
        raise OptionError("--json prints, and --output writes a file. Give one of them.")
    write = None if file is None else writer_for(file)
    experiment = opened(source, run, endpoint_url)
    with progress.waiting("Reading the results"):
        ranked = read_results(experiment, metric, mode.value if mode else None, by.value, top)
        rows = step_rows(experiment, ranked) if steps else trial_rows(ranked) if write else []
        written = write(rows) if write else None
    if written:
        output.show(output.line(f"Wrote {output.count(len(rows), 'row')} to {written}"))
    elif steps:
        results.show_steps(rows, ranked.metric, as_json)
    else:
        results.show_trials(ranked, as_json)
    warn(experiment, metric, mode)


@app.command("show")
def _show(
    source: Source,
    trial: Annotated[str, typer.Argument(metavar="TRIAL", help="Its id, or a unique part of it.")],
    metric: Annotated[
        str | None, typer.Option("--metric", metavar="NAME", help="Draw this one's curve.")
    ] = None,
    as_json: AsJson = False,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Show one trial: its config, curve, checkpoints, restarts and error."""
    experiment = opened(source, run, endpoint_url)
    warn(experiment)
    show.show(read_trial(experiment, trial, metric), as_json)


@app.command("report")
def _report(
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
    mode: Direction = None,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Show the search as a web page: in a file, or live."""
    if serve == (file is not None):
        raise OptionError("Give either --output FILE to write the page, or --serve to show it.")
    if not serve and (host is not None or port is not None):
        raise OptionError("--host and --port go with --serve.")
    request = Request(metric, mode.value if mode else None, run, endpoint_url)
    if file is None:
        page.serve(folder_at(source, endpoint_url), request, host, port)
    else:
        page.write(folder_at(source, endpoint_url), request, file)


@app.command("verify")
def _verify(
    source: Source,
    deep: Annotated[bool, typer.Option("--deep", help="Read every byte of checkpoints.")] = False,
    as_json: AsJson = False,
    run: Run = None,
    endpoint_url: Endpoint = None,
) -> None:
    """Check the journal, the checkpoints and Tune's usual files."""
    report = verify_store(open_joined(folder_at(source, endpoint_url)), run, deep, progress.bar)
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
    location = folder_at(source, endpoint_url)
    folder = local_folder(destination, location)
    experiment = Experiment(open_joined(location), run, location)
    show_pulled(pull(experiment, folder, choice, replace, progress.bar), folder, everything)
    warn(experiment, metric, mode)


@app.command("prune")
def _prune(
    source: Source,
    keep_best: Annotated[
        int,
        typer.Option("--keep-best", metavar="N", min=1, help="How many finished trials keep any."),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
    metric: Metric = None,
    mode: Direction = None,
    as_json: AsJson = False,
    endpoint_url: Endpoint = None,
) -> None:
    """Delete all but the best trials' checkpoints.

    This loads the experiment's pickles, which can run any code: prune only what you trust.
    """
    place = folder_at(source, endpoint_url)
    from tune_durable.tune.resume.prune import prune

    with Dialogue(yes, as_json) as dialogue:
        plan = prune(
            place.path,
            keep_best,
            metric=metric,
            mode=mode.value if mode else None,
            storage_filesystem=place.filesystem,
            confirm=dialogue.confirm,
        )
        dialogue.conclude(plan)


@app.command("doctor")
def _doctor(
    place: Annotated[
        str, typer.Argument(metavar="PATH", help="An experiment, or any folder or URI.")
    ],
    as_json: AsJson = False,
    endpoint_url: Endpoint = None,
) -> None:
    """Measure a store, and name the bottleneck of an experiment's sync."""
    report = doctor.examine(folder_at(place, endpoint_url))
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
    origin = folder_at(source, endpoint_url)
    target = None if destination is None else folder_at(destination, endpoint_url)
    from tune_durable.tune.resume.export import export_experiment

    summary = export_experiment(origin, target, run=run, before_damage=before_damage)
    output.show(*map(output.line, summary.split("\n")))

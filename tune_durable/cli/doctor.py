"""`doctor`: how fast a store is, what it can do, and where an experiment's sync time went."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich.console import RenderableType
from rich.table import Table

from tune_durable.cli import output
from tune_durable.cli.probes import Measurements, measure
from tune_durable.errors import DamagedJournalError, NewerFormatError, NoExperimentError
from tune_durable.experiment import Experiment
from tune_durable.figures import Diagnosis, PhaseFigures, format_bytes
from tune_durable.storage.location import Location
from tune_durable.threads import PARALLEL_REQUESTS

_ABILITIES = {
    "write": "Write",
    "read_after_write": "Read after write",
    "list_after_write": "List after write",
    "create_if_absent": "Create if absent",
    "delete": "Delete",
}


@dataclass
class Report:
    """Its fields are the keys of `doctor --json`."""

    path: str
    store: Measurements = field(default_factory=Measurements)
    figures: dict[str, PhaseFigures] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    #: Why there is no diagnosis.
    notice: str | None = None


def examine(location: Location) -> Report:
    store = location.open()
    report = Report(store.label)
    # First, so that a wrong address fails before anything is written to it.
    try:
        experiment = Experiment(store)
        report.figures, report.diagnosis = experiment.figures, experiment.diagnosis()
        report.notice = None if report.diagnosis else "The experiment has stored no figures yet."
    except (NoExperimentError, DamagedJournalError, NewerFormatError) as error:
        report.notice = f"Only the store was measured. {error}"
    with _terminating_like_ctrl_c(), _leaving_no_new_folder(location):
        report.store = measure(store)
    return report


@contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    """Lets the probes be removed when `timeout` or a job scheduler ends the command."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _leaving_no_new_folder(location: Location) -> Iterator[None]:
    folder = Path(location.path)
    is_local = location.filesystem.type_name == "local"
    new = [each for each in (folder, *folder.parents) if is_local and not each.exists()]
    try:
        yield
    finally:
        for each in new:
            if each.is_dir() and not any(each.iterdir()):
                each.rmdir()


def show(report: Report, as_json: bool) -> None:
    if as_json:
        output.show_json(asdict(report))
        return
    parts: list[RenderableType] = [output.fields([("Store", report.path), *_rows(report.store)])]
    parts += [output.line(problem, "red") for problem in report.store.problems]
    if report.figures:
        parts += ["", _figures_table(report.figures)]
    output.show(*parts, "", output.line(str(report.diagnosis or report.notice)))


def _rows(found: Measurements) -> Iterator[tuple[str, str]]:
    latencies = {
        "write": found.write_seconds,
        "read": found.read_seconds,
        "list": found.list_seconds,
    }
    if known := [f"{verb} {1000 * s:.1f} ms" for verb, s in latencies.items() if s is not None]:
        yield "Latency", ", ".join(known)
    speeds = {"up": found.upload_bytes_per_second, "down": found.download_bytes_per_second}
    if known := [f"{way} {format_bytes(speed)}/s" for way, speed in speeds.items() if speed]:
        yield "Throughput", ", ".join(known)
    if found.parallel_gain is not None:
        yield "Parallel gain", f"{found.parallel_gain:.1f}x with {PARALLEL_REQUESTS} writes at once"
    for ability, can in found.abilities.items():
        answer = {True: "yes", False: "no", None: "not tried"}[can]
        if ability == "create_if_absent" and can is False:
            answer += " (the journal is safe without it)"
        yield _ABILITIES[ability], answer


def _figures_table(figures: dict[str, PhaseFigures]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("Phase")
    for heading in "Rounds", "Seconds", "Requests", "Bytes", "Retries":
        table.add_column(heading, justify="right")
    table.add_column("Largest item", overflow="fold")
    for phase, each in figures.items():
        item = max(each.largest, key=each.largest.__getitem__, default=None)
        largest = "" if item is None else f"{item} ({format_bytes(each.largest[item])})"
        numbers = [each.rounds, f"{each.seconds:.1f}", each.requests, format_bytes(each.bytes)]
        table.add_row(
            *(output.line(str(cell)) for cell in [phase, *numbers, each.retries, largest])
        )
    return table

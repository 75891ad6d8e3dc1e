"""Plain records of what was searched and what happened, for people who look at a search later.

A resume needs none of them, and format 1 has none. Each event is a record of its own, written
once, so a commit carries only the events since the last one.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.model import records

Record = TypeVar("Record")

SPACE = "space"
FORK = "fork"
UPLOADS = "uploads"
EXTENT = "extent"
DRIVER = "driver/"
START = "start/"
STOP = "stop/"


@dataclass(frozen=True)
class Parameter:
    """One searched key of the config. Constants are not listed."""

    #: Nested keys and list positions are joined by "/".
    name: str
    #: "linear", "log", "categorical" (a choice or a grid) or "other" (a function, say).
    kind: str
    low: float | None = None
    high: float | None = None
    choices: list[Any] | None = None


@dataclass(frozen=True)
class ForkRecord:
    #: Where the source lay, without credentials.
    path: str
    run_id: str
    #: Each trial's id in the source, by its id here.
    trials: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Uploads:
    """Checkpoints that have been reported, and are not yet whole in storage."""

    waiting: int = 0
    waiting_bytes: int = 0
    #: When the oldest of them was reported.
    waiting_since: float | None = None
    #: Bytes that were not sent, since storage had them already.
    reused_bytes: int = 0


@dataclass(frozen=True)
class Extent:
    """How much the search is to do."""

    #: All that it will have, those that are not made yet too. None if there is no limit.
    trials: int | None = None
    #: When `time_budget_s` runs out, if this driver lasts.
    deadline: float | None = None


@dataclass(frozen=True)
class DriverRecord:
    epoch: int
    host: str
    pid: int
    started_at: float
    #: When the state that it resumed from was committed: the last sign of the driver before.
    resumed_from: float | None = None
    #: None while it runs, and for ever if it was killed.
    ended_at: float | None = None
    #: Whether it ran the search to its end. The time until an edit extends that is no interruption.
    finished: bool = False


@dataclass(frozen=True)
class Start:
    """A trial began to run."""

    trial_id: str
    at: float
    #: "new", "resume" (its driver is a new one), "failure", "pause", "exploit" (PBT gave it
    #: another trial's checkpoint), "damage" (it fell back to an older checkpoint) or "fork".
    #: A reader also gives "preemption", "retry" and "extension", by how it had stopped.
    reason: str
    #: The `training_iteration` that it goes on from; its next result is the one after.
    step: int = 0
    #: Those that storage had. A step that was under way, or not yet committed, is lost too.
    steps_redone: int = 0
    #: What it started from, relative to the experiment.
    checkpoint: str | None = None
    #: After an exploit: whose checkpoint that is, and the config that it now runs with.
    parent: str | None = None
    config: dict[str, Any] | None = None
    #: The rows that it keeps. PBT sets its step back, and keeps them all. Without this, as in
    #: format 2, `step` counts rows.
    rows: int | None = None


@dataclass(frozen=True)
class Stop:
    """A trial ceased to run. A kill of the driver leaves no such record."""

    trial_id: str
    at: float
    #: "TERMINATED", "ERROR", "PAUSED", or "PENDING" if it is to be tried again.
    status: str
    #: The rows that it has.
    step: int = 0
    #: Whether a preemption, and no failure of its own, made it "PENDING".
    preempted: bool = False


class HistoryRecorder:
    """Turns one driver's news into records for its next commit. It needs no earlier state."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._numbers = itertools.count()

    def entry(
        self, news: Start | Stop | DriverRecord | Uploads | Extent | ForkRecord
    ) -> dict[str, bytes]:
        if isinstance(news, Start | Stop):
            prefix = START if isinstance(news, Start) else STOP
            key = f"{prefix}{news.trial_id}/{self._epoch:06d}-{next(self._numbers):010d}"
        elif isinstance(news, DriverRecord):
            key = f"{DRIVER}{news.epoch:06d}"
        else:
            key = {Uploads: UPLOADS, Extent: EXTENT, ForkRecord: FORK}[type(news)]
        return {key: records.dump(vars(news))}


def space_entry(parameters: list[Parameter]) -> dict[str, bytes]:
    return {SPACE: records.dump([vars(each) for each in parameters])}


def parse(key: str, data: bytes, kind: type[Record]) -> Record:
    """Unknown fields are passed over, so a later release may add some."""

    def build(stored: Any) -> Record:
        try:
            return msgspec.convert(stored, kind)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    return records.parse(key, data, build)


def read_one(state: ExperimentState, key: str, kind: type[Record]) -> Record | None:
    data = state.records.get(key)
    return None if data is None else parse(key, data, kind)


def read_drivers(state: ExperimentState) -> list[DriverRecord]:
    """Oldest first."""
    stored = sorted(state.under(DRIVER).items())
    return [parse(DRIVER + key, data, DriverRecord) for key, data in stored]


def seconds_with_a_driver(state: ExperimentState) -> float:
    """By the journal alone, so a driver that was killed counts until its last commit."""
    drivers = read_drivers(state)
    last_commits = [*(each.resumed_from for each in drivers[1:]), state.written_at]
    spans = zip(drivers, last_commits, strict=False)
    return sum(max((each.ended_at or last or 0) - each.started_at, 0) for each, last in spans)

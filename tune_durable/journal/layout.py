"""Tune's usual files in an experiment's folder, and what a folder turns out to hold."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from tune_durable.errors import NoExperimentError
from tune_durable.journal.moment import Moment
from tune_durable.journal.names import ROOT
from tune_durable.journal.records import read_run
from tune_durable.storage.base import Entry, Store
from tune_durable.threads import parallel_map

TUNER_FILE = "tuner.pkl"
RESULT_FILE = "result.json"
PROGRESS_FILE = "progress.csv"
EVENTS_PREFIX = "events.out.tfevents."
SET_ASIDE_FILE = "set_aside.jsonl"

_STATE_FILE = re.compile(r"experiment_state-(.*)\.json")
_OUR_MARK = "_durable"
# What Tune itself would name a state file; a sync tool's "(conflicted copy)" is no such thing.
_PLAIN_STATE_FILE = re.compile(r"experiment_state-[\d_-]+\.json")
_MOST_CHILDREN_SEARCHED = 50


def state_file(session: str) -> str:
    return f"experiment_state-{session}.json"


def state_files(entries: Iterable[Entry]) -> list[str]:
    """In the order in which plain Ray ranks them: it loads the last."""
    return sorted(entry.path for entry in entries if _STATE_FILE.fullmatch(entry.path))


def plain_state_files(entries: Iterable[Entry]) -> list[str]:
    """Those that plain Ray wrote."""
    return [name for name in state_files(entries) if _PLAIN_STATE_FILE.fullmatch(name)]


def new_session(entries: Iterable[Entry], epoch: int, now: float) -> str:
    """A name for our state file that sorts after all others, whatever the clock says."""
    mark = f"{_OUR_MARK}{epoch:06d}"
    session = datetime.fromtimestamp(now).strftime("%Y-%m-%d_%H-%M-%S") + mark
    for name in state_files(entries):
        taken = name.removeprefix("experiment_state-").removesuffix(".json")
        for candidate in (session, taken.partition(_OUR_MARK)[0] + mark, taken + mark):
            if state_file(candidate) > name:
                session = candidate
                break
    return session


def newer_plain_state(entries: Iterable[Entry], moment: Moment | None) -> str | None:
    """The state file that plain Ray has written since `moment`, if it has."""
    known = read_run(moment).plain_state_files if moment else []
    return max((name for name in plain_state_files(entries) if name not in known), default=None)


def holds_experiment(entries: Sequence[Entry]) -> bool:
    return any(
        entry.name in (ROOT, TUNER_FILE) or _STATE_FILE.fullmatch(entry.name) for entry in entries
    )


def no_experiment(store: Store) -> NoExperimentError:
    """An error that says what lies there instead."""
    entries = store.list()
    names = {entry.name for entry in entries}
    if not entries:
        store.check_root()
        found = "It is empty or does not exist: check the path."
    elif plain_state_files(entries):
        return NoExperimentError(
            f"{store.label} holds an experiment of plain Ray, which has no journal. Read it with "
            "ray.tune.ExperimentAnalysis, or resume it after tune_durable.install() to adopt it."
        )
    elif state_files(entries) and ROOT not in names:
        return NoExperimentError(
            f"{store.label} holds an export, in plain Ray's layout and with no journal. Read it "
            "with ray.tune.ExperimentAnalysis, or resume it with Tuner.restore."
        )
    elif names & {ROOT, TUNER_FILE}:
        found = "One was set up there, but has not stored anything yet: start it."
    elif RESULT_FILE in names:
        found = "It is a trial's folder: give the folder above it."
    else:
        folders = sorted(each.path for each in entries if each.is_folder)[:_MOST_CHILDREN_SEARCHED]
        listings = zip(folders, parallel_map(store.list, folders), strict=True)
        inside = [repr(folder) for folder, listing in listings if holds_experiment(listing)]
        found = (
            f"It is the folder above {', '.join(inside[:5])}: add the experiment's name to it."
            if inside
            else "Give the experiment's own folder: <storage_path>/<name>."
        )
    return NoExperimentError(f"{store.label} holds no experiment. {found}")

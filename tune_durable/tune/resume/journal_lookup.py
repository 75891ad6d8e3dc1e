"""Finds the journal of an experiment that Ray is about to open."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from tune_durable.errors import OptionError, ResumeError, StorageError
from tune_durable.experiment import Experiment
from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.journal.names import ROOT, Driver
from tune_durable.journal.reader import read_files
from tune_durable.launcher import notes
from tune_durable.model import layout
from tune_durable.storage import local_files
from tune_durable.storage.base import Entry, Store
from tune_durable.storage.location import Location, locate
from tune_durable.storage.retry import RetryingStore
from tune_durable.threads import in_background
from tune_durable.tune import config
from tune_durable.tune.resume import placement

logger = logging.getLogger(__name__)


class Found(NamedTuple):
    location: Location
    store: RetryingStore
    state: ExperimentState


_Listed = tuple[Location, RetryingStore, Sequence[Entry]]
_found: ContextVar[Found | None] = ContextVar("found", default=None)
_read_ahead: dict[Driver, Future[tuple[Found, dict[str, bytes]]]] = {}


@contextmanager
def already_found(found: Found) -> Iterator[None]:
    """Spares `find_journal` a second read."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)


def read_results(found: Found, staging: Path | None = None) -> dict[str, bytes]:
    """Each trial's `result.json`, by its path. All that `staging` holds must be committed."""
    sizes, staged = found.state.file_sizes, {}
    paths = {path for path in sizes if path.endswith(f"/{layout.RESULT_FILE}")}
    for path in paths:
        with suppress(FileNotFoundError):  # Only the trials that ended last are still there.
            if staging and len(log := local_files.read_scratch_file(staging / path)) == sizes[path]:
                staged[path] = log
    return staged | read_files(found.store, found.state, (paths - staged.keys()).__contains__)


def read_results_ahead(driver: Driver, found: Found, staging: Path) -> None:
    """For the analysis that Tune returns when a search has finished."""
    _read_ahead.clear()
    _read_ahead[driver] = in_background("results", lambda: (found, read_results(found, staging)))


def results_read_ahead(driver: Driver) -> tuple[Found, dict[str, bytes]] | None:
    """Once. None also if it failed: a fresh reading then says why."""
    reading = _read_ahead.pop(driver, None)
    return reading.result() if reading and not reading.exception() else None


def list_folder(place: Any, filesystem: Any) -> _Listed | None:
    """Without `install()`, None for a place that has no journal or cannot be listed.

    That is for plain Ray to open, or to report.
    """
    is_installed = config.installation.active
    try:
        location = locate(place, filesystem)
        if placement.current:
            with notes.of_errors():
                location = placement.current.find(location)
        store = location.open()
        entries = store.list()
    except (OptionError, StorageError) as error:
        if is_installed:
            raise
        logger.debug("Leaving this place to Ray: %s", error)
        return None
    is_ours = is_installed or any(entry.name == ROOT for entry in entries)
    return (location, store, entries) if is_ours else None


def journaled(store: Store) -> Experiment:
    """For work that relies on the journal being the experiment's last word."""
    if (experiment := Experiment(store)).is_plain:
        raise layout.no_experiment(store)
    if plain_state := layout.newer_plain_state(store.list(), experiment.state):
        raise ResumeError(
            f"Plain Ray has continued {store.label} ({plain_state}), so its journal is out of "
            "date. First resume it after tune_durable.install(), which adopts it."
        )
    return experiment


def find_journal(place: Any, filesystem: Any) -> Found | None:
    """The experiment's last state, unless it is plain Ray's, or plain Ray has continued it."""
    if found := _found.get():
        return found
    if not (listed := list_folder(place, filesystem)):
        return None
    location, store, entries = listed
    state = layout.stored_state(store, entries)
    if not state or layout.newer_plain_state(entries, state):
        return None
    return Found(location, store, state)

"""Finding an experiment's journal, and saying why one does not load."""

import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import ray

from tune_durable.errors import OptionError, ResumeError, StorageError, TuneDurableError
from tune_durable.journal import layout, records
from tune_durable.journal.moment import Moment
from tune_durable.journal.names import ROOT
from tune_durable.storage.credentials import redact
from tune_durable.storage.location import Location, locate
from tune_durable.storage.retry import RetryingStore
from tune_durable.tune.pickling import Binding
from tune_durable.version import __version__

logger = logging.getLogger(__name__)


class Found(NamedTuple):
    location: Location
    store: RetryingStore
    moment: Moment


_found: ContextVar[Found | None] = ContextVar("found", default=None)


@contextmanager
def already_found(found: Found) -> Iterator[None]:
    """Spares `find_journal` a second read."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)


def looks_durable(place: Any, filesystem: Any) -> bool:
    """False also for a place that cannot be listed: that is for plain Ray to report."""
    try:
        return any(entry.name == ROOT for entry in locate(place, filesystem).open().list())
    except (OptionError, StorageError) as error:
        logger.debug("Leaving this place to Ray: %s", error)
        return False


def find_journal(place: Any, filesystem: Any, must_open: bool) -> Found | None:
    """The experiment's last moment, unless it is plain Ray's, or plain Ray has continued it."""
    if found := _found.get():
        return found
    if not must_open and not looks_durable(place, filesystem):
        return None
    location = locate(place, filesystem)
    store = location.open()
    entries = store.list()
    moment = layout.stored_moment(store, entries)
    if not moment or layout.newer_plain_state(entries, moment):
        return None
    return Found(location, store, moment)


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "ray": ray.__version__,
        "tune_durable": __version__,
    }


def _listed(known: dict[str, str]) -> str:
    return f"Python {known.get('python')} and Ray {known.get('ray')}"


@contextmanager
def explained(moment: Moment, binding: Binding, label: str = "") -> Iterator[None]:
    """For all loading of a moment's pickles: an error names both sides' versions."""
    stored = records.read_run(moment).versions
    binding.stored_python = str(stored.get("python"))
    try:
        yield
    except TuneDurableError:
        raise
    except Exception as error:
        same = _listed(stored) == _listed(versions())
        advice = (
            "Make the code that it refers to importable, as it was when the experiment ran."
            if same
            else f"This is {_listed(versions())}: resume it under the versions that stored it."
        )
        raise ResumeError(
            redact(
                f"The experiment at {label or binding.location.open().label}, "
                f"stored by {_listed(stored)}, "
                f"does not load ({type(error).__name__}: {error}). {advice} Its results can still "
                "be read with tune_durable.open_experiment."
            )
        ) from error

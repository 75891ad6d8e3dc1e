"""Where an opened experiment gets its moments and its files from."""

from collections.abc import Collection
from typing import Protocol

from tune_durable.errors import NoExperimentError
from tune_durable.journal import layout, reader
from tune_durable.journal.moment import Moment
from tune_durable.storage.base import Store
from tune_durable.threads import parallel_map


class Source(Protocol):
    def read(self) -> Moment:
        """The newest moment."""

    def files(self, moment: Moment, paths: Collection[str]) -> dict[str, bytes]:
        """Those of `paths` that exist."""


def require_moment(store: Store, run: int | None = None, before_damage: bool = False) -> Moment:
    if moment := layout.stored_moment(store, None, run, before_damage):
        return moment
    if run is not None and (runs := reader.list_runs(store)):
        known = ", ".join(map(str, runs))
        raise NoExperimentError(f"{store.label} has no run {run}. Choose one of: {known}.")
    raise layout.no_experiment(store)


def usual_files(store: Store, paths: Collection[str]) -> dict[str, bytes]:
    """Those of `paths` that lie in the experiment's folder as ordinary files."""

    def get(path: str) -> bytes | None:
        try:
            return store.get(path)
        except FileNotFoundError:
            return None

    found = zip(paths, parallel_map(get, paths), strict=True)
    return {path: content for path, content in found if content is not None}


class Journal:
    def __init__(self, store: Store, run: int | None) -> None:
        self._store, self._run = store, run

    def read(self) -> Moment:
        return require_moment(self._store, self._run)

    def files(self, moment: Moment, paths: Collection[str]) -> dict[str, bytes]:
        return reader.read_files(self._store, moment, set(paths).__contains__)

"""How far a long piece of work has come, for whoever wants to show it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tune_durable.storage import local_files


class Tally:
    """Counts the bytes of unfinished files too, so that it moves during one huge file."""

    def __init__(self, total: int, unit: str = "bytes") -> None:
        self.total, self.unit = total, unit
        self._counting = threading.Lock()
        self._growing: set[Path] = set()
        self._done = 0

    def add(self, amount: int) -> None:
        with self._counting:
            self._done += amount

    @contextmanager
    def growing(self, temporary: Path, size: int) -> Iterator[None]:
        with self._counting:
            self._growing.add(temporary)
        try:
            yield
        finally:
            with self._counting:
                self._growing.discard(temporary)
                self._done += size

    @property
    def done(self) -> int:
        with self._counting:
            found = filter(None, map(local_files.stat, self._growing))
            return self._done + sum(status.st_size for status in found)


#: Shows a tally for as long as its context lasts.
Watch = Callable[[Tally], AbstractContextManager[object]]

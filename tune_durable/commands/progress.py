"""How far a long piece of work has come, for whoever wants to show it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager


class Tally:
    def __init__(self, total: int, unit: str = "bytes") -> None:
        self.total, self.unit, self.done = total, unit, 0
        self._counting = threading.Lock()

    def add(self, amount: int) -> None:
        with self._counting:
            self.done += amount


#: Shows a tally for as long as its context lasts.
Watch = Callable[[Tally], AbstractContextManager[object]]

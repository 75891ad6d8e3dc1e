"""Which checkpoints in a local folder are our copies, and which of them are the best.

The file's first line is all of that, as JSON. Each later line is one change, so that a change
costs the same among any number of copies.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from tune_durable.storage import local_files

_SPARE_LINES = 100


class Ledger:
    def __init__(self, file: Path) -> None:
        """Raises OSError or ValueError if the file cannot be read."""
        self._file, self._lines = file, 0
        self.run: str | None = None
        self.goal: list[str | None] | None = None
        self.copies: set[str] = set()
        #: Paths with their scores, the best first.
        self.best: list[tuple[str, float]] = []
        with contextlib.suppress(FileNotFoundError):
            first, *changes = local_files.read_file(file).split(b"\n")
            stored = json.loads(first)
            self.run, self.goal = stored["run"], stored.get("goal")
            self._apply(stored)
            for line in changes:
                with contextlib.suppress(ValueError):  # A kill cut it short, before it counted.
                    self._apply(json.loads(line))

    def begin(self, run: str, goal: list[str | None]) -> None:
        # Another experiment's copies are not ours to remove, nor is its best ours to beat.
        if self.run != run:
            self.copies = set()
        if (self.run, self.goal) != (run, goal):
            self.best = []
        self.run, self.goal = run, goal
        self._rewrite()

    def note(self, **change: Any) -> None:
        """Takes new `copies`, `removed` ones, or the `best`."""
        change["run"] = self.run
        if self._lines > len(self.copies) + _SPARE_LINES or not local_files.exists(self._file):
            self._rewrite()
        with local_files.open_file(self._file, "ab") as file:
            file.write(b"\n" + json.dumps(change).encode())
        self._lines += 1
        self._apply(change)

    def _apply(self, change: dict[str, Any]) -> None:
        if change["run"] == self.run:  # Another driver may share the folder.
            self.copies.update(change.get("copies", ()))
            self.copies.difference_update(change.get("removed", ()))
            self.best = [(path, score) for path, score in change.get("best", self.best)]

    def _rewrite(self) -> None:
        whole = {"run": self.run, "goal": self.goal, "copies": [*self.copies], "best": self.best}
        local_files.write_file(self._file, json.dumps(whole).encode())
        self._lines = 0

"""The progress bar of a download."""

import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from rich import progress
from rich.console import RenderableType

from tune_durable.cli import output


class DownloadBar(progress.Progress):
    """Counts the bytes of unfinished files too, so that it moves during one huge file."""

    def __init__(self, total: int) -> None:
        self._counting = threading.Lock()
        self._growing: set[Path] = set()
        self._done = 0
        super().__init__(
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=output.console(sys.stderr),
        )
        self.add_task("", total=total)

    def begin(self, temporary: Path) -> None:
        with self._counting:
            self._growing.add(temporary)

    def end(self, temporary: Path, size: int) -> None:
        with self._counting:
            self._growing.discard(temporary)
            self._done += size

    def get_renderables(self) -> Iterable[RenderableType]:
        with self._counting:
            arrived = self._done + sum(map(_size_so_far, self._growing))
        for task in self.task_ids:
            self.update(task, completed=arrived)
        return super().get_renderables()


def _size_so_far(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

"""The progress bar of long work."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from rich import progress
from rich.console import RenderableType

from tune_durable.cli import output
from tune_durable.commands.progress import Tally


class Bar(progress.Progress):
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        amounts = (
            [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
            if tally.unit == "bytes"
            else [progress.MofNCompleteColumn(), progress.TextColumn(tally.unit)]
        )
        super().__init__(
            progress.BarColumn(),
            *amounts,
            progress.TimeRemainingColumn(),
            console=output.console(sys.stderr),
            transient=True,
        )
        self.add_task("", total=tally.total)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.task_ids:
            self.update(task, completed=self._tally.done)
        return super().get_renderables()


def bar(tally: Tally) -> AbstractContextManager[object]:
    return Bar(tally) if sys.stderr.isatty() else nullcontext()


def waiting(text: str) -> AbstractContextManager[object]:
    """For work whose size is not known before it is done."""
    return output.console(sys.stderr).status(text) if sys.stderr.isatty() else nullcontext()

"""Commit, then delete: which checkpoints are still referred to, and which may go."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tune_durable.journal import records
from tune_durable.journal.moment import GARBAGE, Moment
from tune_durable.tune import compat

#: Set while Tune registers a durable trial's checkpoint: it takes over what Tune would delete.
releasing: ContextVar[Callable[[Any, str], bool] | None] = ContextVar("releasing", default=None)


def delete_or_release(original: Callable[..., None], fs: Any, fs_path: str) -> None:
    release = releasing.get()
    if not (release and release(fs, fs_path)):
        original(fs=fs, fs_path=fs_path)


def index_of(path: str | None) -> int:
    match = records.CHECKPOINT_PATH.match(path or "")
    return int(match["index"]) if match else -1


class References:
    """Counts references to checkpoints, by their paths from the experiment's folder."""

    def __init__(self, base: Moment | None = None) -> None:
        self._counts: Counter[str] = Counter()
        self._of_scheduler = records.read_scheduler_checkpoints(base) if base else set()
        self._stored = set(base.under(records.RELEASED)) if base else set()
        self._released = set(self._stored)
        self._skipped: set[str] = set()

    def add(self, path: str | None) -> None:
        if path:
            self._counts[path] += 1

    def drop(self, path: str | None) -> None:
        if path:
            self._counts[path] -= 1
            if not self._counts[path]:
                del self._counts[path]

    def release(self, path: str) -> None:
        """It is deleted once nothing refers to it."""
        self._released.add(path)

    def skip_numbers(self, storage: Any, count: int) -> None:
        """Gives up a trial's next numbers: a worker that we lost sight of may be using them."""
        for _ in range(count):
            storage.current_checkpoint_index += 1
            name = compat.StorageContext._make_checkpoint_dir_name(storage.current_checkpoint_index)
            self._skipped.add(f"{storage.trial_dir_name}/{name}")
            self.release(f"{storage.trial_dir_name}/{name}")

    def release_skipped_again(self) -> None:
        """For the end of a run: an upload may have landed after its folder was swept."""
        self._released |= self._skipped
        self._skipped = set()

    def changes(self, of_scheduler: Iterable[str] | None) -> dict[str, bytes | None]:
        """Records for the next commit. Call it after all references of that commit are counted."""
        changed: dict[str, bytes | None] = {}
        if of_scheduler is not None and (paths := set(of_scheduler)) != self._of_scheduler:
            self._of_scheduler = paths
            changed[records.SCHEDULER_CHECKPOINTS] = records.dump(sorted(paths))
        garbage = {p for p in self._released if p not in self._counts} - self._of_scheduler
        self._released -= garbage
        changed.update({GARBAGE + path: b"" for path in garbage})
        changed.update({records.RELEASED + path: None for path in self._stored - self._released})
        changed.update({records.RELEASED + path: b"" for path in self._released - self._stored})
        self._stored = set(self._released)
        return changed

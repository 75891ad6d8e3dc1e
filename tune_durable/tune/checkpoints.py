"""Commit, then delete: which checkpoints are still referred to, and which may go."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tune_durable.journal import records
from tune_durable.journal.moment import GARBAGE, Moment
from tune_durable.transfer.inventory import Inventory
from tune_durable.tune import compat

#: Set while Tune registers a durable trial's checkpoint: it takes over what Tune would delete.
releasing: ContextVar[Callable[[Any, str], None] | None] = ContextVar("releasing", default=None)


def delete_or_release(original: Callable[..., None], fs: Any, fs_path: str) -> None:
    if release := releasing.get():
        release(fs, fs_path)
    else:
        original(fs=fs, fs_path=fs_path)


def pass_stored(trial: Any, inventory: Inventory) -> list[str]:
    """Moves the trial's numbering past all stored checkpoints; returns those passed."""
    counted = trial.storage.current_checkpoint_index
    stored = inventory.checkpoints_of(trial.relative_logdir)
    beyond = [path for path in stored if records.checkpoint_index(path) > counted]
    trial.storage.current_checkpoint_index = max([counted, *map(records.checkpoint_index, beyond)])
    return beyond


class References:
    """Counts references to checkpoints, by their paths from the experiment's folder."""

    def __init__(self, base: Moment | None = None) -> None:
        self._counts: Counter[str] = Counter()
        self._of_scheduler = records.read_scheduler_checkpoints(base) if base else set()
        self._stored = set(base.under(records.RELEASED)) if base else set()
        self._released = set(self._stored)
        self._skipped: set[str] = set()
        self._stored_best = self._best = records.read_best_checkpoint(base) if base else None
        self._goal: tuple[str, str] | None = None

    def keep_best(self, metric: str | None, mode: str | None) -> None:
        """Holds on to the best checkpoint so far, which could come and go between two commits."""
        self._goal = (metric, mode) if metric and mode else None
        self._best = self._best if self._goal else None

    def offer(self, checkpoint: records.CheckpointRecord) -> None:
        if self._goal:
            rivals = filter(None, [self._best, checkpoint])
            self._best = records.best_of(rivals, lambda each: each.metrics, *self._goal)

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

    def sweep(self, trial: Any, path: str) -> None:
        """Releases what may be an uncommitted upload of this trial's."""
        # A trial that reports no checkpoints may sync artifacts under the same names.
        if trial.checkpoint or not trial.storage.sync_config.sync_artifacts:
            self._skipped.add(path)
            self.release(path)

    def skip_numbers(self, trial: Any, count: int) -> None:
        """Gives up a trial's next numbers: a worker that we lost sight of may be using them."""
        storage = trial.storage
        for _ in range(count):
            storage.current_checkpoint_index += 1
            name = compat.StorageContext._make_checkpoint_dir_name(storage.current_checkpoint_index)
            self.sweep(trial, f"{storage.trial_dir_name}/{name}")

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
        if self._best is not self._stored_best:
            self._stored_best = self._best
            changed[records.BEST_CHECKPOINT] = (
                records.dump(vars(self._best)) if self._best else None
            )
        held = self._of_scheduler | ({self._best.path} if self._best else set())
        garbage = {path for path in self._released if path not in self._counts} - held
        self._released -= garbage
        changed.update({GARBAGE + path: b"" for path in garbage})
        changed.update({records.RELEASED + path: None for path in self._stored - self._released})
        changed.update({records.RELEASED + path: b"" for path in self._released - self._stored})
        self._stored = set(self._released)
        return changed

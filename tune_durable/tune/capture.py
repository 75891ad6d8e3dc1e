"""Takes one moment of the experiment on the control loop. Touches no storage."""

import math
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import TRAINING_ITERATION
from ray.tune.schedulers import TrialScheduler

from tune_durable.figures import Meter, PhaseFigures
from tune_durable.journal import layout, records
from tune_durable.journal.moment import Moment
from tune_durable.transfer.batch import Batch
from tune_durable.transfer.staging import Staging
from tune_durable.transfer.upload_marks import UploadMark
from tune_durable.transfer.view import Render
from tune_durable.tune import compat
from tune_durable.tune.checkpoints import References, Standing, superseded
from tune_durable.tune.parts import Parts
from tune_durable.tune.pickling import Binding
from tune_durable.tune.placeholders import KeyPath
from tune_durable.tune.progress import Mark
from tune_durable.tune.rewinding import Rewinder
from tune_durable.tune.state_file import StateFile
from tune_durable.tune.trials import Tracked, TrialBook

#: The share of the loop's time that capturing may take; past it, commits are spaced out.
LOOP_SHARE = 0.02
#: Callbacks and people may still look at the staged files of trials that have just ended.
FINISHED_TRIALS_STAGED = 32
_STATE_FILE_BYTES_PER_SECOND = 1 << 20


def constant(data: bytes) -> Render:
    return lambda: data


class Capture:
    def __init__(
        self, controller: Any, binding: Binding, base: Moment | None, scratch: Path, meter: Meter
    ) -> None:
        self._controller, self._meter = controller, meter
        self.binding = binding
        self.references = References(base)
        self.book = TrialBook(binding, self.references)
        self.parts = Parts(controller, binding, scratch / "searcher", meter)
        self.staging = Staging(Path(binding.storage.experiment_driver_staging_path), base)
        self.rewinder = Rewinder(self.staging, controller._callbacks._callbacks)
        #: By trial folder: the marks of uploads that no commit has named.
        self.strays: dict[str, list[UploadMark]] = {}
        #: What a capture has taken so far. It waits here for the next if that one fails.
        self._taken = Batch()
        #: Ended trials that a resume was asked to "resume" or "restart", waiting for their turn.
        self.waiting: dict[str, str] = {}
        #: Those that have had it. The searcher does not count them against its limit.
        self.revived: set[str] = set()
        #: Constants of the search space that have a new value.
        self.moved_paths: dict[KeyPath, Any] = {}
        self._state_file = StateFile(binding)
        self._outdated_in_view: set[str] = set()
        self._view_is_outdated = False
        self._iteration = 0
        self._ended: deque[str] = deque()
        self._costs: deque[float] = deque([0.0], maxlen=2)
        self.view_cost = 0.0

    @property
    def least_period(self) -> float:
        """Only a cost that lasts stretches the period; a burst of new trials does not."""
        return min(self._costs) / LOOP_SHARE

    @property
    def least_view_period(self) -> float:
        return max(
            2 * self.view_cost / LOOP_SHARE, self._state_file.size / _STATE_FILE_BYTES_PER_SECOND
        )

    def take(self, last: bool = False, view_of: str | None = None) -> Batch:
        """Everything that has changed, or after an error nothing: the next call has it all.

        `last` says that this driver takes no further step. With `view_of`, the name of its
        session, Tune's state files come too.
        """
        batch = self._taken
        with compat.datasets_by_lineage():
            # The first entry sets up Ray's serializers, as Tune's first remote call would.
            started, cpu_started = time.monotonic(), time.thread_time()
            self._take_trials(batch, everywhere=last)
            # Waiting for the GIL or a core is no reason to commit less often.
            trials_cost = time.thread_time() - cpu_started
            parts_started = time.monotonic()
            self._take_parts(batch, last)
        self._costs.append(trials_cost + time.monotonic() - parts_started)
        self._meter.add(PhaseFigures(slowest={"the trials": trials_cost}))
        self._meter.add_round(time.monotonic() - started)
        self._view_is_outdated |= last or bool(batch.change.records)
        if view_of:
            batch.rendered = self._render_view(view_of, last and self._controller.is_finished())
        self._taken, batch.queued_at = Batch(), time.monotonic()
        return batch

    def note_strays(self, marks: Iterable[UploadMark]) -> None:
        """Takes the marks that storage holds, and releases the uploads that are superseded."""
        by_folder = {each.trial.relative_logdir: each for each in self.book.tracked.values()}
        self.strays = {}
        for mark in marks:
            tracked = by_folder.get(folder := mark.checkpoint.partition("/")[0])
            if tracked and records.checkpoint_index(mark.checkpoint) in tracked.progress.given_up:
                self.strays.setdefault(folder, []).append(mark)
        for folder in self.strays:
            self._release_strays(by_folder[folder])

    def _release_strays(self, tracked: Tracked) -> None:
        trial, latest = tracked.trial, tracked.manager._latest_checkpoint_result
        if not (marks := self.strays.get(trial.relative_logdir)):
            return
        if trial.status == Trial.TERMINATED:
            standing = Standing(trial.last_result.get(TRAINING_ITERATION, 0), math.inf)
        else:
            step = latest.metrics.get(TRAINING_ITERATION, 0) if latest else 0
            standing = Standing(step, records.checkpoint_index(self.binding.path_of(latest)))
        for path in superseded(marks, tracked.progress.given_up, standing):
            self.references.release(path)
            marks[:] = [mark for mark in marks if mark.checkpoint != path]

    def take_files(self) -> Batch:
        """What callbacks have written since the last state was taken."""
        return self.staging.take()

    def note_restart_point(self, tracked: Tracked) -> None:
        """If a scheduler has given the trial another checkpoint, as PBT does, no row is lost."""
        progress, latest = tracked.progress, tracked.manager._latest_checkpoint_result
        if latest is not progress.anchor:
            progress.anchor, progress.mark = latest, self.mark(tracked)
            progress.statistics = None
            progress.deliver_all_again()

    def mark(self, tracked: Tracked) -> Mark:
        return Mark(tracked.progress.logged, self.staging.log_sizes(tracked.trial.relative_logdir))

    def pending_decision(self, tracked: Tracked) -> str | None:
        trial = tracked.trial
        if trial.status == Trial.RUNNING and trial.is_saving and not tracked.progress.replaying:
            decisions = self._controller._cached_trial_decisions
            return str(decisions.get(trial.trial_id) or TrialScheduler.CONTINUE)
        return tracked.progress.pending

    def _take_trials(self, batch: Batch, everywhere: bool) -> None:
        book = self.book
        folders = {trial.relative_logdir for trial in self._controller._running_trials}
        for trial_id in book.dirty:
            tracked = book.tracked[trial_id]
            self.note_restart_point(tracked)
            self._release_strays(tracked)
            if tracked.trial.status == Trial.TERMINATED:
                tracked.progress.statistics = None  # Thousands of these would add up.
                tracked.progress.recent.clear()
            book.capture(tracked, self.pending_decision(tracked))
            folders.add(tracked.trial.relative_logdir)
        batch.merge(self.staging.take(None if everywhere else folders))
        batch.change.records.update(book.take_unsent())
        dirty, book.dirty = book.dirty, set()
        self._outdated_in_view |= dirty
        for trial in (book.tracked[trial_id].trial for trial_id in dirty - self.waiting.keys()):
            if trial.is_finished():
                batch.ended_folders.add(trial.relative_logdir)
                self._ended.append(trial.relative_logdir)
        while len(self._ended) > FINISHED_TRIALS_STAGED:
            batch.staged_no_longer += self.staging.forget_logs(self._ended[0])
            self._ended.popleft()

    def _take_parts(self, batch: Batch, last: bool) -> None:
        controller, changed = self._controller, batch.change.records
        # The loop's counter alone is not worth a commit.
        if changed or last:
            self._iteration = controller._iteration
        state = {
            "total_time": controller._total_time,
            "iteration": self._iteration,
            "waiting": self.waiting,
            "revived": sorted(self.revived),
            "moved_paths": self.moved_paths,
            "stopped_cleanly": last,
        }
        self.parts.capture(state, self.book.next_order, into=changed)
        finished = last and controller.is_finished()
        changed.update(
            self.references.changes(() if finished else self.parts.scheduler_checkpoints)
        )

    def _render_view(self, session: str, finished: bool) -> dict[str, Render]:
        """The state files of the moment just taken, if they have changed."""
        controller = self._controller
        if not self._view_is_outdated or not controller.get_trials():
            return {}
        started = time.thread_time()
        with compat.datasets_by_lineage():
            for trial in controller.get_trials():
                if trial.trial_id in self._outdated_in_view or trial not in self._state_file:
                    self._state_file.update(trial)
            self._measure_metrics()
            files = {name: constant(data) for name, data in self.parts.view_files(session).items()}
            runner_data = {
                "_session_str": session,
                "_start_time": controller._start_time,
                "_total_time": controller._total_time,
                "_iteration": self._iteration,
                **self.parts.view_stopper(),
            }
            files[layout.state_file(session)] = self._state_file.render(
                controller.get_trials(), runner_data, lags=not finished
            )
        self._view_is_outdated, self._outdated_in_view = False, set()
        self.view_cost = time.thread_time() - started
        self._meter.add(PhaseFigures(seconds=self.view_cost))
        return files

    def _measure_metrics(self) -> None:
        tracked = self.book.tracked
        results = (
            tracked[i].trial.run_metadata.last_result
            for i in self._outdated_in_view
            if i in tracked
        )
        sample: dict[str, Any] = next(filter(None, results), {})
        sizes = {f"the metric {name!r}": float(len(records.dump(v))) for name, v in sample.items()}
        self._meter.add(PhaseFigures(largest=sizes))

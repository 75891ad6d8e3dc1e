"""Takes one state of the experiment on the control loop. Touches no storage."""

import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.metrics import Meter, PhaseMetrics
from tune_durable.model import history
from tune_durable.session.batch import Batch
from tune_durable.session.committer import LISTS_BULKY
from tune_durable.session.staging import Staging
from tune_durable.tune import compat
from tune_durable.tune.pickling import PickleContext
from tune_durable.tune.rules.references import References
from tune_durable.tune.state.extent import extent_of
from tune_durable.tune.state.parts import Search, SearchParts, load_controller_state
from tune_durable.tune.state.state_file import StateFiles
from tune_durable.tune.state.trials import TrialRegistry

#: The share of the loop's time that capturing may take; past it, commits are spaced out.
LOOP_SHARE = 0.02
#: Callbacks and people may still look at the staged files of trials that have just ended.
FINISHED_TRIALS_STAGED = 32
_STATE_FILE_BYTES_PER_SECOND = 1 << 20


class Loop(NamedTuple):
    """What a capture needs of Tune's controller, at one state."""

    trials: Sequence[Any]
    running: Collection[Any]
    #: By trial id, the decisions that wait for a save.
    decisions: Mapping[str, str]
    total_time: float
    iteration: int
    started_at: float
    is_finished: bool


class Capture:
    def __init__(
        self,
        search: Search,
        pickle_context: PickleContext,
        base: ExperimentState | None,
        scratch: Path,
        meters: Mapping[str, Meter],
    ) -> None:
        self.pickle_context, self.scratch = pickle_context, scratch
        self.config = pickle_context.storage.config
        self.controller_state = load_controller_state(base, pickle_context)
        self.references = References(base)
        self.staging = Staging(Path(pickle_context.storage.experiment_driver_staging_path), base)
        self.registry = TrialRegistry(pickle_context, self.references, self.staging)
        self.parts = SearchParts(
            search, pickle_context, self.controller_state, scratch / "searcher", meters["capture"]
        )
        #: The checkpoints that wait for their upload.
        self.backlog = history.Uploads()
        self._stored_backlog = base and history.read_one(base, history.UPLOADS, history.Uploads)
        self._reused_before = self._stored_backlog.reused_bytes if self._stored_backlog else 0
        self._stored_extent: history.Extent | None = None
        self._recorder = history.HistoryRecorder(pickle_context.storage.driver.epoch)
        self._meter, self._upload_meter = meters["capture"], meters["checkpoint upload"]
        self._state_files = StateFiles(pickle_context)
        #: What a capture has taken so far. It waits here for the next if that one fails.
        self._taken = Batch()
        self.add_records({LISTS_BULKY: b""})
        self._ended: deque[str] = deque()
        self._costs: deque[float] = deque([0.0], maxlen=2)
        self._view_cost = 0.0

    @property
    def least_period(self) -> float:
        """Only a cost that lasts stretches the period; a burst of new trials does not."""
        return min(self._costs) / LOOP_SHARE

    @property
    def least_view_period(self) -> float:
        return max(
            2 * self._view_cost / LOOP_SHARE, self._state_files.size / _STATE_FILE_BYTES_PER_SECOND
        )

    def note(self, news: Any) -> dict[str, bytes]:
        """Adds one of `history`'s records to the next commit."""
        self.add_records(entry := self._recorder.entry(news))
        return entry

    def add_records(self, records: Mapping[str, bytes]) -> None:
        self._taken.change.records.update(records)

    def keep_staged(self, folder: str) -> None:
        """For an ended trial that is to run again."""
        self._ended = deque(each for each in self._ended if each != folder)

    def take(self, loop: Loop, last: bool = False, view_of: str | None = None) -> Batch:
        """Everything that has changed, or after an error nothing: the next call has it all.

        `last` says that this driver takes no further step. With `view_of`, the name of its
        session, Tune's state files come too.
        """
        batch, finished = self._taken, last and loop.is_finished
        with compat.datasets_by_lineage():
            # The first entry sets up Ray's serializers, as Tune's first remote call would.
            started, cpu_started = time.monotonic(), time.thread_time()
            recurring = self._take_trials(batch, loop, everywhere=last)
            # Waiting for the GIL or a core is no reason to commit less often.
            trials_cost = time.thread_time() - cpu_started
            parts_started = time.monotonic()
            # The loop's counter alone is not worth a commit.
            if batch.change.records or last or (view_of and loop.is_finished):
                self.controller_state.iteration = loop.iteration
            self.controller_state.total_time = loop.total_time
            self.controller_state.stopped_cleanly = last
            self.parts.capture(self.registry.next_order, into=batch.change.records)
            reused = self._reused_before + self._upload_meter.read().saved_bytes
            backlog = replace(self.backlog, reused_bytes=reused)
            if backlog != self._stored_backlog and (
                reused or self.pickle_context.storage.background
            ):
                self.note(backlog)
                self._stored_backlog = backlog
            extent = extent_of(self.parts.search, len(self.registry.tracked), self.registry.added)
            if extent != self._stored_extent:
                self.note(extent)
                self._stored_extent = extent
            held = () if finished else self.parts.scheduler_checkpoints
            batch.change.records.update(self.references.changes(held))
            self._costs.append(recurring + time.monotonic() - parts_started)
            self._meter.add(PhaseMetrics(slowest={"the trials": trials_cost}))
            self._meter.add_round(time.monotonic() - started)
            self._state_files.are_outdated |= last or bool(batch.change.records)
            if view_of and loop.trials and self._state_files.are_outdated:
                self._render(batch, loop, view_of)
        self._taken, batch.queued_at = Batch(), time.monotonic()
        return batch

    def _take_trials(self, batch: Batch, loop: Loop, everywhere: bool) -> float:
        """Returns the CPU seconds that fewer captures would save.

        A trial that has ended, and the logs' new bytes, cost the same whenever they are taken. If
        they counted, each longer period would bring more of them, and so a longer period still.
        """
        registry, recurring = self.registry, 0.0
        changed = [registry.tracked[trial_id] for trial_id in registry.dirty]
        for tracked in changed:
            started = time.thread_time()
            registry.capture(tracked, tracked.awaited_decision(loop.decisions))
            recurring += 0 if tracked.trial.is_finished() else time.thread_time() - started
        trials = [*loop.running, *(tracked.trial for tracked in changed)]
        batch.merge(self.staging.take(None if everywhere else {t.relative_logdir for t in trials}))
        batch.change.records.update(registry.take_unsent())
        self._state_files.forget(registry.dirty)
        registry.dirty = set()
        for trial in (tracked.trial for tracked in changed):
            if trial.is_finished() and trial.trial_id not in self.controller_state.waiting:
                batch.ended_folders.add(trial.relative_logdir)
                self._ended.append(trial.relative_logdir)
        while len(self._ended) > FINISHED_TRIALS_STAGED:
            batch.staged_no_longer += self.staging.forget_logs(self._ended[0])
            self._ended.popleft()
        return recurring

    def _render(self, batch: Batch, loop: Loop, session: str) -> None:
        started = time.thread_time()
        sizes = self._state_files.metric_sizes(loop.trials)
        rest = self.parts.for_plain_ray(session, loop.started_at)
        # Tune's own last save thus stores the very bytes that the final flush would.
        batch.rendered = self._state_files.render(loop.trials, rest, lags=not loop.is_finished)
        self._view_cost = time.thread_time() - started
        self._meter.add(PhaseMetrics(seconds=self._view_cost, largest=sizes))

"""The part of the controller that registers checkpoints, and keeps each one's name unique."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import TRAINING_ITERATION

from tune_durable.figures import PhaseFigures
from tune_durable.journal.records import CheckpointRecord, checkpoint_index
from tune_durable.transfer.checkpoints import Manifest
from tune_durable.tune.driver.steps import Steps
from tune_durable.tune.state import logs
from tune_durable.tune.worker.uploads import UPLOAD_REPORT, UPLOADS_IN_FLIGHT

#: Set while Tune registers a durable trial's checkpoint: it takes over what Tune would delete.
releasing: ContextVar[Callable[[Any, str], None] | None] = ContextVar("releasing", default=None)


class Saves(Steps):
    def _schedule_trial_save(self, trial: Any, *arguments: Any, **keywords: Any) -> Any:
        save = super()._schedule_trial_save(trial, *arguments, **keywords)
        if save:
            save.trial, save.result = trial, None
            progress = self._capture.book[trial].progress
            progress.saves_in_flight += 1
            self._mark_trial_to_checkpoint(trial)
            for promised in self._capture.binding.awaited if not progress.replaying else ():
                if promised.trial is trial and promised.future is None:
                    promised.future = save.future
        return save

    def _process_trial_save(self, trial: Any, checkpoint_value: Any) -> None:
        capture = self._capture
        tracked = capture.book[trial]
        progress, before = tracked.progress, tracked.latest
        progress.saves_in_flight = max(progress.saves_in_flight - 1, 0)
        if not progress.saves_in_flight and trial.is_saving:
            progress.step_in_flight = False
        report = (
            vars(checkpoint_value.checkpoint).pop(UPLOAD_REPORT, {})
            if checkpoint_value.checkpoint
            else {}
        )
        if progress.iteration_offset and TRAINING_ITERATION in checkpoint_value.metrics:
            checkpoint_value.metrics[TRAINING_ITERATION] += progress.iteration_offset
        counted = trial.storage.current_checkpoint_index
        token = releasing.set(self._release)
        try:
            super()._process_trial_save(trial, checkpoint_value)
        finally:
            releasing.reset(token)
        self._mark_trial_to_checkpoint(trial)
        if (latest := tracked.latest) is before:
            return
        path = capture.binding.path_of(latest)
        iteration = checkpoint_value.metrics.get(TRAINING_ITERATION)
        progress.anchor = latest
        progress.mark, progress.statistics = progress.noted_at(iteration) or (
            capture.book.mark(tracked),
            tracked.statistics(),
        )
        tracked.fresh[latest] = progress.mark
        if path:
            metrics, files = checkpoint_value.metrics, report.get("files")
            if report:
                capture.book.manifests[path] = Manifest(path, files)
            capture.references.offer(CheckpointRecord(trial.trial_id, path, metrics, files))
        # Tune counts registrations, and PBT can have one checkpoint registered twice.
        if checkpoint_index(path) >= 0:
            trial.storage.current_checkpoint_index = max(counted, checkpoint_index(path))
        if report and path != capture.binding.path_of(before):
            self._checkpoint_manager.meters["checkpoint upload"].add(
                PhaseFigures.from_json(report["figures"])
            )

    def _release(self, filesystem: Any, path: str) -> None:
        """Takes over a checkpoint that Tune would delete now. One from elsewhere is left alone."""
        if inside := self._capture.binding.relative(filesystem, path):
            self._capture.references.release(inside)

    def _process_trial_failure(self, trial: Any, exception: Exception) -> None:
        tracked = self._capture.book[trial]
        tracked.progress.pending = tracked.pending_decision(self._cached_trial_decisions)
        super()._process_trial_failure(trial, exception)
        logs.rewrite_pickled_error(trial, exception, self._capture.binding)
        self._mark_trial_to_checkpoint(trial)

    def _schedule_trial_stop(self, trial: Any, exception: Exception | None = None) -> None:
        progress = self._capture.book[trial].progress
        unseen = progress.saves_in_flight + progress.step_in_flight
        if unseen and trial.status == Trial.RUNNING:
            count = max(unseen, UPLOADS_IN_FLIGHT) if exception else unseen
            self._capture.book[trial].give_up_numbers(count=count)
        progress.saves_in_flight, progress.step_in_flight = 0, False
        trial.storage.has_run |= trial.status == Trial.RUNNING
        super()._schedule_trial_stop(trial, exception=exception)

"""The part of the controller that makes each step count once, and each checkpoint's name unique."""

import sys
from typing import Any

from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial
from ray.tune.result import DONE, RESULT_DUPLICATE, SHOULD_CHECKPOINT, TRAINING_ITERATION
from ray.tune.schedulers import TrialScheduler
from ray.tune.stopper import CombinedStopper, FunctionStopper
from ray.tune.utils import flatten_dict

from tune_durable.figures import PhaseFigures
from tune_durable.journal.records import CheckpointRecord, checkpoint_index
from tune_durable.tune import checkpoints, logs, restart
from tune_durable.tune.context import UPLOAD_REPORT, UPLOADS_IN_FLIGHT
from tune_durable.tune.logs import FILE_LOGGERS
from tune_durable.tune.progress import statistics_of
from tune_durable.tune.trial_queue import TrialQueue
from tune_durable.tune.trials import Tracked


class PatientCallbacks(CallbackList):
    """Holds back a callback's error until the result is fully handled, so that it can be stored."""

    _error: Exception | None = None
    #: The keys that the callbacks added to the last result.
    added_keys: frozenset[str] = frozenset()

    def on_trial_result(self, **info: Any) -> None:
        given = set(info["result"])
        for callback in self._callbacks:
            try:
                callback.on_trial_result(**info)
            except Exception as error:
                if isinstance(callback, FILE_LOGGERS) or self._error:
                    raise
                self._error = error
        self.added_keys = frozenset(info["result"]) - given

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error


class ExactSteps(TrialQueue):
    def _actor_started(self, tracked_actor: Any, *arguments: Any, **keywords: Any) -> None:
        tracked = self._capture.book[self._actor_to_trial[tracked_actor]]
        trial, progress = tracked.trial, tracked.progress
        self._capture.note_restart_point(tracked)
        self._cached_trial_decisions.pop(trial.trial_id, None)
        if progress.logged == progress.mark.steps:  # No row goes, only what a logger ended with.
            self._capture.rewinder.cut(trial, progress.mark.sizes)
        progress.starting, progress.iteration_offset, progress.first_in_line = True, 0, False
        progress.statistics = progress.statistics or statistics_of(trial)
        progress.recent.clear()
        super()._actor_started(tracked_actor, *arguments, **keywords)

    def _process_trial_restore(self, trial: Any) -> None:
        # Tune makes the checkpoint's own metrics the last result, and later writes to that.
        source = trial.temporary_state.restoring_from
        metrics = (
            {**source.metrics, "experiment_tag": trial.experiment_tag}
            if trial.experiment_tag
            else {**source.metrics}
        )
        trial.temporary_state.restoring_from = type(source)(source.checkpoint, metrics)
        super()._process_trial_restore(trial)
        self._mark_trial_to_checkpoint(trial)

    def _schedule_trial_train(self, trial: Any) -> None:
        progress = self._capture.book[trial].progress
        if progress.pending and not progress.replaying:
            decision, progress.pending = sys.intern(progress.pending), None
            self._execute_action(trial, decision, after_save=True)
            return
        progress.step_in_flight = True
        super()._schedule_trial_train(trial)

    def _process_trial_result(self, trial: Any, result: dict[str, Any]) -> Any:
        tracked = self._capture.book[trial]
        progress = tracked.progress
        is_step = RESULT_DUPLICATE not in result
        # A function's checkpoint is in storage by now, and in flight until it is registered.
        progress.step_in_flight = bool(result.get(SHOULD_CHECKPOINT))
        if is_step and progress.starting:
            self._capture.rewinder.rewind(trial, progress, result)
        if is_step and progress.iteration_offset:
            result[TRAINING_ITERATION] += progress.iteration_offset
        to_come = restart.repeats_after(progress.repeats, result) if is_step else None
        is_decided = to_come == [] and progress.pending == TrialScheduler.STOP
        progress.logged += is_step
        if to_come is not None and (is_decided or not _meets_stop(trial, result, self._stopper)):
            progress.expect(to_come)
            decision = self._replay(tracked, result)
        else:
            progress.expect()
            progress.starting, progress.pending = False, None
            decision = super()._process_trial_result(trial, result)
            progress.added_keys += self._callbacks.added_keys.difference(progress.added_keys)
        if is_step and progress.saves_in_flight:
            mark = self._capture.mark(tracked)
            progress.recent.append((result.get(TRAINING_ITERATION), mark, statistics_of(trial)))
        self._mark_trial_to_checkpoint(trial)
        return decision

    def _replay(self, tracked: Tracked, result: dict[str, Any]) -> Any:
        """Logs a step that was delivered before, and repeats what was decided then."""
        trial, progress = tracked.trial, tracked.progress
        pending = None
        if not progress.replaying:
            pending, progress.pending = progress.pending, None
        decision = sys.intern(pending or TrialScheduler.CONTINUE)
        # Callbacks do not see the step again, so what they added to it then is put back.
        result.update(
            progress.added_values.pop(result.get(TRAINING_ITERATION), {}), trial_id=trial.trial_id
        )
        if decision == TrialScheduler.STOP:
            result[DONE] = True
        for callback in self._callbacks._callbacks:
            if isinstance(callback, FILE_LOGGERS):
                callback.on_trial_result(self._iteration, self._trials, trial, result)
        trial.update_last_result(result)
        if decision != TrialScheduler.PAUSE:
            self._checkpoint_trial_if_needed(
                trial, force=bool(pending or result.get(SHOULD_CHECKPOINT))
            )
        if trial.is_saving:
            self._cached_trial_decisions[trial.trial_id] = decision
            return None
        self._queue_decision(trial, decision)
        return decision

    def _schedule_trial_save(self, trial: Any, *arguments: Any, **keywords: Any) -> Any:
        save = super()._schedule_trial_save(trial, *arguments, **keywords)
        if save:
            save.trial, save.result = trial, None
            progress = self._capture.book[trial].progress
            progress.saves_in_flight += 1
            self._mark_trial_to_checkpoint(trial)
            for promised in self._awaited_saves if not progress.replaying else ():
                if promised.trial is trial and promised.future is None:
                    promised.future = save.future
        return save

    def _process_trial_save(self, trial: Any, checkpoint_value: Any) -> None:
        capture = self._capture
        tracked = capture.book[trial]
        progress, before = tracked.progress, tracked.manager._latest_checkpoint_result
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
        token = checkpoints.releasing.set(self._release)
        try:
            super()._process_trial_save(trial, checkpoint_value)
        finally:
            checkpoints.releasing.reset(token)
        self._mark_trial_to_checkpoint(trial)
        if (latest := tracked.manager._latest_checkpoint_result) is before:
            return
        path = capture.binding.path_of(latest)
        iteration = checkpoint_value.metrics.get(TRAINING_ITERATION)
        progress.anchor = latest
        progress.mark, progress.statistics = progress.noted_at(iteration) or (
            capture.mark(tracked),
            statistics_of(trial),
        )
        tracked.fresh[latest] = (progress.mark, report.get("files"))
        if path:
            metrics, files = checkpoint_value.metrics, report.get("files")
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
        tracked.progress.pending = self._capture.pending_decision(tracked)
        super()._process_trial_failure(trial, exception)
        logs.rewrite_pickled_error(trial, exception, self._capture.binding)
        self._mark_trial_to_checkpoint(trial)

    def _schedule_trial_stop(self, trial: Any, exception: Exception | None = None) -> None:
        progress = self._capture.book[trial].progress
        unseen = progress.saves_in_flight + progress.step_in_flight
        if unseen and trial.status == Trial.RUNNING:
            count = max(unseen, UPLOADS_IN_FLIGHT) if exception else unseen
            checkpoints.skip_numbers(trial, progress, count)
        progress.saves_in_flight, progress.step_in_flight = 0, False
        trial.storage.has_run |= trial.status == Trial.RUNNING
        super()._schedule_trial_stop(trial, exception=exception)


def _meets_stop(trial: Any, result: dict[str, Any], stopper: Any) -> bool:
    """Whether a plain `stop`, a dict or a function, ends the trial. They keep no count."""
    stoppers = stopper._stoppers if isinstance(stopper, CombinedStopper) else [stopper]
    functions = [each for each in stoppers if isinstance(each, FunctionStopper)]
    result.update(trial_id=trial.trial_id)
    return trial.should_stop(flatten_dict(result)) or any(
        function(trial.trial_id, result) for function in functions
    )

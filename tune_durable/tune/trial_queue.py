"""The part of the controller that admits trials: new ones, resumed ones and revived ones."""

import itertools
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import SearchGenerator

from tune_durable.tune import compat, placeholders, space
from tune_durable.tune.capture import Capture
from tune_durable.tune.pickling import StoredSave
from tune_durable.tune.resume import undated
from tune_durable.tune.searcher import concurrency_limit
from tune_durable.tune.trials import Tracked


class TrialQueue(compat.TuneController):
    _placeholder_resolvers: Any

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        #: The trials that were running when the stored moment was taken.
        self._first_in_line: list[Any] = []
        #: Those that others must wait for, because the scheduler takes them to be further on.
        self._catching_up: list[Any] = []
        self._awaited_saves: list[StoredSave] = []

    @property
    def _capture(self) -> Capture:
        capture: Capture = self._checkpoint_manager.capture
        return capture

    def _mark_trial_to_checkpoint(self, trial: Any) -> None:
        super()._mark_trial_to_checkpoint(trial)
        self._capture.book.mark_dirty(trial)

    def add_trial(self, trial: Any) -> None:
        # The searcher's own storage context may be plain Ray's, or from before a move.
        index = trial.storage.current_checkpoint_index if trial.storage else -1
        trial.storage = self._storage.for_trial(trial.relative_logdir, index, like=trial.storage)
        tracked = self._capture.book.add(trial)
        self._apply_moved_paths(trial)
        if resumption := self._checkpoint_manager.resumption:
            placeholders.require_resolvable(trial.config, self._placeholder_resolvers or {})
        super().add_trial(trial)
        tracked.progress.initial_resources = trial.placement_group_factory
        if not trial.relative_logdir:
            trial.relative_logdir = trial.storage.trial_dir_name = self._free_folder_name(trial)
        trial.init_local_path()
        self._capture.staging.add_trial(trial.relative_logdir)
        trial.storage.log_files = trial.log_to_file
        if resumption:
            resumption.take_up_folder(tracked)

    def _free_folder_name(self, trial: Any) -> str:
        wanted, taken = trial._generate_dirname(), self._checkpoint_manager.taken_names
        resumption = self._checkpoint_manager.resumption
        begun = resumption.begun_folders.pop(undated(wanted), None) if resumption else None
        trial.storage.has_run = begun is not None
        wanted = begun or wanted
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        staging = self._capture.staging
        return next(name for name in names if name not in taken and not staging.has_trial(name))

    def _apply_moved_paths(self, trial: Any) -> None:
        for path, value in self._capture.moved_paths.items():
            for name in "config", compat.UNRESOLVED_CONFIG:
                setattr(trial, name, space.with_value(getattr(trial, name), path, value))

    def _requeue_trial(self, trial: Any) -> None:
        super()._requeue_trial(trial)
        self._capture.book.move_to_end(trial)

    def enlist(self, tracked: Tracked, keep_paused: bool) -> None:
        """Like `add_trial` for a stored trial, but leaves its config and the scheduler be."""
        trial = tracked.trial
        self._trials.append(trial)
        if trial.status != Trial.TERMINATED:
            self._live_trials.add(trial)
        if trial.is_finished():
            (self._failed_trials if trial.status == Trial.ERROR else self._stopped_trials).add(
                trial
            )
            return
        self._prepare_to_run(tracked)
        stays_paused = keep_paused and trial.status == Trial.PAUSED
        tracked.progress.first_in_line |= trial.status == Trial.RUNNING
        if tracked.progress.first_in_line:
            self._first_in_line.append(trial)
        trial.status = Trial.PAUSED
        self._paused_trials.add(trial)
        if not stays_paused:
            self._set_trial_status(trial, Trial.PENDING)

    def _prepare_to_run(self, tracked: Tracked) -> None:
        trial, progress = tracked.trial, tracked.progress
        self._apply_moved_paths(trial)
        trial.storage.has_run, trial.storage.log_files = True, trial.log_to_file
        trial.run_metadata.error_filename = trial.run_metadata.pickled_error_filename = None
        # As in Ray, the trainable may now ask for other resources; a scheduler's grant stands.
        if progress.initial_resources in (None, trial.placement_group_factory):
            trial.create_placement_group_factory()
            progress.initial_resources = trial.placement_group_factory
        trial.init_local_path()

    def catch_up(self, awaited: list[StoredSave]) -> None:
        self._awaited_saves = awaited
        promised = {save.trial for save in awaited}
        self._catching_up = [
            trial
            for trial in self._first_in_line
            if trial in promised
            or self._capture.book[trial].progress.pending == TrialScheduler.PAUSE
        ]

    def _maybe_add_actors(self) -> None:
        self._catching_up = [trial for trial in self._catching_up if self._is_behind(trial)]
        # The trials that were running get their places back before any other asks for one.
        for trial in self._catching_up or self._first_in_line:
            has_place = trial in self._staged_trials or trial in self._trial_to_actor
            if trial.status == Trial.PENDING and not has_place:
                self._staged_trials.add(trial)
                self._actor_cache.increase_max(trial.placement_group_factory)
                self._schedule_trial_actor(trial)
        if not self._catching_up:
            self._first_in_line = []
            super()._maybe_add_actors()

    def _is_behind(self, trial: Any) -> bool:
        if trial.status not in (Trial.PENDING, Trial.RUNNING):
            return False
        return trial.is_saving or self._capture.book[trial].progress.pending is not None

    def is_finished(self) -> bool:
        return not self._capture.waiting and bool(super().is_finished())

    def _maybe_update_trial_queue(self) -> None:
        self.revive_waiting()
        super()._maybe_update_trial_queue()

    def revive_waiting(self) -> None:
        waiting = self._capture.waiting
        while waiting and self._has_room():
            trial_id = next(iter(waiting))
            self._revive(self._capture.book.tracked[trial_id], waiting.pop(trial_id))

    def _update_trial_queue(self, *arguments: Any, **keywords: Any) -> bool:
        capture = self._capture
        capture.revived = {
            i for i in capture.revived if not capture.book.tracked[i].trial.is_finished()
        }
        if (capture.waiting or capture.revived) and not self._has_room():
            return False
        return bool(super()._update_trial_queue(*arguments, **keywords))

    def _has_room(self) -> bool:
        limit = concurrency_limit(self._search_alg)
        return limit is None or len(self._pending_trials) + len(self._running_trials) < limit

    def _stop_experiment_if_needed(self) -> None:
        was_searching = bool(self._pending_trials or self._running_trials)
        super()._stop_experiment_if_needed()
        if was_searching and not (self._pending_trials or self._running_trials):
            self._capture.waiting = {}  # A stopper has ended the experiment.

    def _revive(self, tracked: Tracked, action: str) -> None:
        trial = tracked.trial
        if action == "resume":
            self._prepare_to_run(tracked)
            tracked.progress.deliver_all_again()
            self._live_trials.add(trial)
            self._set_trial_status(trial, Trial.PENDING)
            self._scheduler_alg.on_trial_add(self._wrapped(), trial)
        else:
            self._trials.remove(trial)
            for group in self._live_trials, self._failed_trials, self._stopped_trials:
                group.discard(trial)
            self._capture.book.remove(trial)
            ended, trial = trial, trial.reset()
            trial.storage.current_checkpoint_index = -1
            if isinstance(self._search_alg, SearchGenerator):
                trial.trial_id = ended.trial_id  # A searcher rejects results of an unknown trial.
            trial.restore_path = None
            # Its config is resolved already, and Tune's resolvers would fail on that.
            resolvers, self._placeholder_resolvers = self._placeholder_resolvers, None
            try:
                self.add_trial(trial)
            finally:
                self._placeholder_resolvers = resolvers
            setattr(trial, compat.UNRESOLVED_CONFIG, getattr(ended, compat.UNRESOLVED_CONFIG))
        self._capture.revived.add(trial.trial_id)

"""Puts a stored moment back into a controller."""

import logging
import re
from typing import Any

from ray.tune import ResumeConfig
from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler

from tune_durable.journal import records
from tune_durable.journal.behind import copy_behind
from tune_durable.journal.moment import Moment
from tune_durable.journal.reader import read_files
from tune_durable.storage.base import Store
from tune_durable.transfer.inventory import Inventory
from tune_durable.transfer.upload_marks import marks_among
from tune_durable.tune import parts, space
from tune_durable.tune.capture import Capture
from tune_durable.tune.checkpoints import pass_stored, skip_numbers
from tune_durable.tune.context import UPLOADS_IN_FLIGHT
from tune_durable.tune.launch import RESOLVERS
from tune_durable.tune.progress import START
from tune_durable.tune.searcher import SEARCHER, catch_up
from tune_durable.tune.trials import Tracked, load_trials

logger = logging.getLogger(__name__)


def fall_back_if_gone(tracked: Tracked, inventory: Inventory, manifests: dict[str, Any]) -> None:
    """Gives a trial whose checkpoint storage lacks its newest surviving one, or none."""
    lost, manager = tracked.latest_path, tracked.manager
    if lost is None or inventory.is_whole(lost, manifests.get(lost)):
        return
    surviving = {
        result: kept
        for result, kept in tracked.kept.items()
        if kept.path and inventory.is_whole(kept.path, manifests.get(kept.path))
    }
    manager._checkpoint_results = [r for r in manager._checkpoint_results if r in surviving]
    newest = max(surviving, key=lambda r: records.checkpoint_index(surviving[r].path), default=None)
    manager._latest_checkpoint_result = tracked.progress.anchor = newest
    tracked.progress.mark = surviving[newest].mark if newest else START
    tracked.progress.statistics = tracked.progress.statistics if newest else ({}, {})
    outcome = f"continues from {surviving[newest].path}" if newest else "starts again"
    logger.warning(
        "The checkpoint %s is missing or incomplete, so trial %s %s.", lost, tracked.trial, outcome
    )


def undated(folder: str) -> str:
    return re.sub(r"_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\Z", "", folder)


class Resumption:
    """The steps that a resume from the journal and the adoption of plain Ray's state share."""

    def __init__(self, controller: Any, capture: Capture, store: Store, request: Any) -> None:
        self.controller, self.capture, self.store = controller, capture, store
        self.listing = store.list("", recursive=True)
        self.inventory = Inventory(self.listing)
        #: Trial folders that no commit names, by their names without the date.
        self.begun_folders: dict[str, str] = {}
        self._request = request
        self._scheduler_restored = False

    def from_journal(self, moment: Moment) -> set[str]:
        """Returns the files that are missing or old in the view."""
        controller, capture = self.controller, self.capture
        binding, stored = capture.binding, moment.records
        for name, problem in moment.dropped.items():
            logger.warning(
                "%s is damaged (%s) and is passed over. The experiment resumes from %s, the last "
                "whole commit.",
                name,
                problem,
                moment.head,
            )
        retries = self._action_for_status(Trial.ERROR) == "resume"
        if error := copy_behind(
            records.read_trials(moment), self.listing, self.store.label, retries
        ):
            raise error
        loaded = load_trials(moment, binding)
        capture.book.add_loaded(loaded)
        state = binding.loads(stored[parts.CONTROLLER])
        controller._total_time, controller._iteration = state["total_time"], state["iteration"]
        capture.waiting, capture.revived = state["waiting"], set(state["revived"])
        capture.moved_paths = {**state["moved_paths"], **capture.moved_paths}
        capture.parts.continue_from(moment, state.get("behind", {}), capture.book.next_order)
        capture.parts.restore_searcher(stored)
        if (first := capture.parts.unpicklable.get(SEARCHER)) is not None:
            known = [each.trial for each in loaded if each.order < first]
            catch_up(controller._search_alg, known, [each.trial for each in loaded[len(known) :]])
        # A scheduler that lags could wait for ever on a trial that has ended.
        if parts.SCHEDULER not in capture.parts.unpicklable:
            self._scheduler_restored = capture.parts.restore_object(parts.SCHEDULER, stored)
        capture.parts.restore_object(parts.STOPPER, stored)
        capture.parts.restore_callbacks(stored)
        capture.parts.load_random(stored)
        resolvers = controller._placeholder_resolvers
        if not resolvers and RESOLVERS in stored:
            resolvers = binding.loads(stored[RESOLVERS])
        # Tune's resolvers fail on finding a value where they expect their placeholder.
        controller._placeholder_resolvers = {
            path: group
            for path, group in (resolvers or {}).items()
            if path not in capture.moved_paths
        }

        manifests = {each.path: each.files for each in records.read_checkpoints(moment).values()}
        for tracked in loaded:
            trial = tracked.trial
            may_be_uploading = trial.status == Trial.RUNNING or not state["stopped_cleanly"]
            passed = pass_stored(trial, self.inventory)
            if not trial.is_finished() and may_be_uploading:
                tracked.progress.given_up += passed
                skip_numbers(trial, tracked.progress, UPLOADS_IN_FLIGHT)
        continuing = self.enlist(loaded, manifests)
        folders = {each.path for each in self.listing if each.is_folder and "/" not in each.path}
        self.begun_folders = {
            undated(name): name for name in sorted(folders) if not capture.staging.has_trial(name)
        }
        capture.note_strays(marks_among(self.listing))
        ended = {each.trial.relative_logdir for each in loaded} - continuing
        is_open = {path: path.partition("/")[0] not in ended for path in moment.file_sizes}
        capture.staging.restore(read_files(self.store, moment, is_open.__getitem__))
        return {
            path
            for path, size in moment.file_sizes.items()
            if is_open[path] or self.inventory.file_sizes.get(path) != size
        }

    def take_up_folder(self, tracked: Tracked) -> None:
        """A driver that died may have begun this same trial after its last commit."""
        if passed := pass_stored(tracked.trial, self.inventory):
            tracked.progress.given_up += passed
            skip_numbers(tracked.trial, tracked.progress, UPLOADS_IN_FLIGHT)

    def enlist(
        self, loaded: list[Tracked], manifests: dict[str, dict[str, int] | None]
    ) -> set[str]:
        """Hands the trials to the controller, and returns the folders of those that go on."""
        controller, capture = self.controller, self.capture
        continuing, skipped = [], []
        for tracked in loaded:
            trial = tracked.trial
            capture.staging.add_trial(trial.relative_logdir)
            action = self._action_for_status(trial.status)
            if trial.is_finished() and action != "skip":
                capture.waiting[trial.trial_id] = action
            elif not trial.is_finished() and action != "resume":
                trial.set_status(Trial.TERMINATED)
                tracked.progress.given_up = []  # It will never supersede them.
                skipped.append(trial)
                if action == "restart":
                    capture.waiting[trial.trial_id] = action
            if not trial.is_finished() or capture.waiting.get(trial.trial_id) == "resume":
                continuing.append(tracked)
                fall_back_if_gone(tracked, self.inventory, manifests)
            if not trial.is_finished() or trial.trial_id in capture.waiting:
                space.refresh_objects(trial, controller._placeholder_resolvers or {})
                capture.book.mark_dirty(trial)
            if not self._scheduler_restored:
                tracked.progress.pending = None
            controller.enlist(tracked, keep_paused=self._scheduler_restored)
        self._tell_scheduler(loaded, skipped)
        controller.catch_up(capture.binding.awaited)
        self._summarize(loaded, continuing)
        return {tracked.trial.relative_logdir for tracked in continuing}

    def _action_for_status(self, status: str) -> str:
        request = self._request or ResumeConfig()
        by_status = {Trial.ERROR: request.errored, Trial.TERMINATED: request.finished}
        return str(by_status.get(status, request.unfinished).value)

    def _tell_scheduler(self, loaded: list[Tracked], skipped: list[Any]) -> None:
        controller = self.controller
        scheduler = controller._scheduler_alg
        inner = getattr(scheduler, "_base_scheduler", scheduler)
        # PBT looks up every trial; HyperBand would wait for ever on one that has ended.
        for tracked in () if self._scheduler_restored else loaded:
            if not (tracked.trial.is_finished() and isinstance(inner, HyperBandScheduler)):
                scheduler.on_trial_add(controller._wrapped(), tracked.trial)
        for trial in skipped:
            controller._search_alg.on_trial_complete(trial.trial_id)
            if not isinstance(inner, HyperBandScheduler):
                scheduler.on_trial_remove(controller._wrapped(), trial)
            elif self._scheduler_restored:  # Its own way would judge the other skipped trials.
                inner._trial_info[trial][0].cleanup_trial(trial)

    def _summarize(self, loaded: list[Tracked], continuing: list[Tracked]) -> None:
        restarts = sum(action == "restart" for action in self.capture.waiting.values())
        begun = [each for each in continuing if each.progress.logged or each.trial.checkpoint]
        with_checkpoint = sum(each.trial.checkpoint is not None for each in begun)
        logger.info(
            "Resuming %s. Trials: %d finished, %d continuing from a checkpoint, %d restarting, "
            "%d yet to start. Steps to be redone: %d.",
            self.store.label,
            len(loaded) - len(continuing) - restarts,
            with_checkpoint,
            len(begun) - with_checkpoint + restarts,
            len(continuing) - len(begun),
            sum(max(each.progress.delivered - each.progress.mark.steps, 0) for each in continuing),
        )

"""Trials as records and back. Each checkpoint is a record of its own, written once."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import DONE

from tune_durable.checkpoints.upload_marks import UploadMark
from tune_durable.journal.checkpoint_paths import checkpoint_number
from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.model import records, requests
from tune_durable.model.train_runs import folders_above
from tune_durable.session.staging import Staging
from tune_durable.tune import trial_events as e
from tune_durable.tune.pickling import PickleContext
from tune_durable.tune.rules.progress import START, LogOffset, Progress
from tune_durable.tune.rules.references import References, superseded
from tune_durable.tune.rules.train_records import TrainRecords
from tune_durable.tune.state import logs
from tune_durable.tune.state.tracked import Kept, Tracked, frozen_windows, live_windows
from tune_durable.tune.trial_lifecycle import TrialLifecycle

_TRIAL_PICKLE = records.PICKLE + records.TRIAL
_CHECKPOINT_PICKLE = records.PICKLE + records.CHECKPOINT
_OF_THIS_PROCESS = {"temporary_state", "run_metadata", "_state_json", "_default_result_or_future"}


class TrialRegistry:
    """The experiment's trials, and which of them have changed since the last capture."""

    def __init__(
        self, pickle_context: PickleContext, references: References, staging: Staging
    ) -> None:
        self._pickle_context, self._references, self._staging = pickle_context, references, staging
        #: By trial folder, the marks of uploads that no commit has named.
        self.orphans: dict[str, list[UploadMark]] = {}
        self.tracked: dict[str, Tracked] = {}
        self.dirty: set[str] = set()
        self._unsent: dict[str, bytes | None] = {}
        self.next_order = 0
        #: How many of them a person has added.
        self.added = 0

    def __getitem__(self, trial: Any) -> Tracked:
        return self.tracked[trial.trial_id]

    def mark_dirty(self, trial: Any) -> None:
        if trial.trial_id in self.tracked:
            self.dirty.add(trial.trial_id)

    def add(self, trial: Any) -> Tracked:
        tracked = self.tracked[trial.trial_id] = Tracked(trial, self._take_order())
        self._pickle_context.trials[trial.trial_id] = trial
        self.added += requests.is_added(trial.trial_id)
        self.mark_dirty(trial)
        return tracked

    def add_loaded(self, loaded: list[Tracked]) -> None:
        for tracked in loaded:
            self.tracked[tracked.trial.trial_id] = tracked
            self.added += requests.is_added(tracked.trial.trial_id)
            for path in [tracked.latest_path, *(kept.path for kept in tracked.kept.values())]:
                self._references.add(path)
            for path in tracked.train.kept:
                self._references.add(path)
        self.next_order = max((each.order for each in loaded), default=-1) + 1

    def _take_order(self) -> int:
        self.next_order += 1
        return self.next_order - 1

    def move_to_end(self, trial: Any) -> None:
        self[trial].order = self._take_order()
        self.mark_dirty(trial)

    def remove(self, trial: Any) -> None:
        """Its files and checkpoints stay where they are."""
        tracked = self.tracked.pop(trial.trial_id)
        del self._pickle_context.trials[trial.trial_id]
        self.dirty.discard(trial.trial_id)
        self.added -= requests.is_added(trial.trial_id)
        self._references.drop(tracked.latest_path)
        for kept in tracked.kept.values():
            self._forget(kept)
        for folder in list(tracked.train.lists):
            tracked.train.forget_run(folder, self._references)
        self._unsent.update(tracked.train.take_unsent())
        for prefix in records.TRIAL, _TRIAL_PICKLE:
            self._unsent[prefix + trial.trial_id] = None
        if tracked.has_unlisted:
            self._unsent[_unlisted_key(trial.trial_id)] = None

    def mark(self, tracked: Tracked) -> LogOffset:
        return LogOffset(
            tracked.progress.logged, self._staging.log_sizes(tracked.trial.relative_logdir)
        )

    def place(self, tracked: Tracked) -> e.Place:
        return e.Place(self.mark(tracked), tracked.statistics())

    def reopen_logs(self, tracked: Tracked) -> None:
        """For an ended trial that goes on. If it must redo its last step, that row goes anyway."""
        # Only while it is empty does Tune put the trial's config in its place.
        if DONE in (last_result := tracked.trial.run_metadata.last_result):
            last_result[DONE] = False
        if (
            kept := tracked.kept.get(tracked.latest)
        ) and kept.mark.steps == tracked.progress.logged:
            logs.reopen_last_row(self._staging, tracked.trial.relative_logdir)
            now = self._staging.log_sizes(tracked.trial.relative_logdir)
            rewritten = {name: now[name] for name in logs.ROW_FILES if name in now}
            mark = LogOffset(kept.mark.steps, kept.mark.sizes | rewritten)
            tracked.kept[tracked.latest] = kept._replace(mark=mark)
            stored = self._pickle_context.dumps((tracked.latest, tuple(mark)))
            self._unsent[_CHECKPOINT_PICKLE + kept.key] = stored
            tracked.handle(e.WentBack(mark))

    def note_restart_point(self, tracked: Tracked) -> None:
        """A scheduler gives a trial another checkpoint without a word, as PBT does."""
        if tracked.latest is not tracked.anchor:
            tracked.use(tracked.latest)
            tracked.handle(e.CheckpointGiven(self.mark(tracked)))

    def starting(self, tracked: Tracked) -> e.Starting:
        self.note_restart_point(tracked)
        self.index_checkpoints(tracked)
        latest = e.RestartPoint(tracked.latest, tracked.latest_path, tracked.progress.mark)
        listed = [e.RestartPoint(key, each.path, each.mark) for key, each in tracked.kept.items()]
        damaged, statistics = self._references.damaged, tracked.statistics()
        return e.Starting(latest if tracked.latest else None, listed, damaged, statistics)

    def note_orphans(self, marks: Iterable[UploadMark]) -> None:
        """Takes the marks that storage holds, and releases the uploads that are superseded."""
        by_folder = {each.trial.relative_logdir: each for each in self.tracked.values()}
        self.orphans = {}
        for mark in marks:
            tracked = by_folder.get(folder := mark.checkpoint.partition("/")[0])
            if tracked and checkpoint_number(mark.checkpoint) in tracked.progress.given_up:
                self.orphans.setdefault(folder, []).append(mark)
        for folder in self.orphans:
            self._release_orphans(by_folder[folder])

    def _release_orphans(self, tracked: Tracked) -> None:
        marks = self.orphans.get(tracked.trial.relative_logdir, [])
        for mark in superseded(marks, tracked.standing) if marks else ():
            self._references.release(mark.checkpoint)
            marks.remove(mark)

    def release_train_orphans(self, marks: Iterable[UploadMark]) -> bool:
        """What Ray Train has uploaded for trials that have ended, and no row has come with.

        Only for when no trial will go on, since Train would do so from there. Says if it found any.
        """
        ended = (each for each in self.tracked.values() if each.trial.status == Trial.TERMINATED)
        runs = {folder: each.train for each in ended for folder in each.train.lists}
        orphans = {
            path
            for path in (mark.checkpoint for mark in marks if runs)
            if (train := next((runs[f] for f in folders_above(path) if f in runs), None))
            if path not in train.kept and path not in train.released
        }
        for path in orphans:
            self._references.release(path)
        return bool(orphans)

    def take_unsent(self) -> dict[str, bytes | None]:
        unsent, self._unsent = self._unsent, {}
        return unsent

    def capture(self, tracked: Tracked, awaited: str | None = None) -> None:
        """Its records wait for `take_unsent`. `awaited` is a decision that waits for a save."""
        trial, manager = tracked.trial, tracked.manager
        self.note_restart_point(tracked)
        self.index_checkpoints(tracked)
        self._release_orphans(tracked)
        if trial.status == Trial.TERMINATED:
            tracked.handle(e.Ended())
        self._describe_unlisted(tracked)
        changed, latest = self._unsent, tracked.latest
        changed.update(tracked.train.take_unsent())
        changed[records.TRIAL + trial.trial_id] = records.dump(
            {
                "id": trial.trial_id,
                "order": tracked.order,
                "status": trial.status,
                "folder": trial.relative_logdir,
                "config": trial.config,
                "last_result": trial.run_metadata.last_result,
                "latest_checkpoint": tracked.restart_path,
                "ended_by": tracked.ended_by,
                "revisions": tracked.progress.revisions,
            }
        )
        metadata = {
            **vars(trial.run_metadata),
            "metric_n_steps": frozen_windows(trial.metric_n_steps),
        }
        changed[_TRIAL_PICKLE + trial.trial_id] = self._pickle_context.dumps_or_text(
            {
                "trial": {k: v for k, v in vars(trial).items() if k not in _OF_THIS_PROCESS},
                "metadata": {
                    k: v
                    for k, v in metadata.items()
                    if k not in ("checkpoint_manager", "_cached_json")
                },
                "checkpoint_config": manager.checkpoint_config,
                "latest": tracked.kept[latest].key if latest in tracked.kept else latest,
                "checkpoint_count": tracked.checkpoint_count,
                "order": tracked.order,
                "patches": tracked.patches,
                "progress": {
                    **tracked.progress.to_stored(tracked.lifecycle.pending_decision(awaited)),
                    "initial_resources": tracked.initial_resources,
                },
            }
        )

    def _describe_unlisted(self, tracked: Tracked) -> None:
        """Tune goes on from a checkpoint that it could not rank, so that needs its checksums."""
        path, key = tracked.latest_path or "", _unlisted_key(tracked.trial.trial_id)
        is_own = path.startswith(f"{tracked.trial.relative_logdir}/")
        is_unlisted = is_own and tracked.latest not in tracked.kept
        if is_unlisted or tracked.has_unlisted:
            self._unsent[key] = self._record(tracked, tracked.latest, path) if is_unlisted else None
        tracked.has_unlisted = is_unlisted

    def _record(self, tracked: Tracked, result: Any, path: str) -> bytes:
        known = self._references.manifest(path)
        record = records.CheckpointRecord(
            tracked.trial.trial_id, path, result.metrics, known.files, known.checksums
        )
        return records.dump(vars(record))

    def index_checkpoints(self, tracked: Tracked) -> None:
        """Brings `kept` and the references up to date with Tune's list."""
        self._references.drop(tracked.latest_path)
        tracked.latest_path = self._pickle_context.path_of(tracked.latest)
        self._references.add(tracked.latest_path)
        listed = tracked.manager._checkpoint_results
        current = set(listed)
        if len(current) != len(tracked.kept) + len(tracked.fresh) or not current.issuperset(
            tracked.fresh
        ):
            for result in tracked.kept.keys() - current:
                self._forget(tracked.kept.pop(result))
            # Whatever reached Tune's list without passing the controller is taken in as well.
            unknown = current - tracked.kept.keys() - tracked.fresh.keys()
            tracked.fresh.update({result: START for result in listed if result in unknown})
        for result, mark in list(tracked.fresh.items()):
            if result in current:
                self._keep(tracked, result, mark)
            del tracked.fresh[result]

    def _keep(self, tracked: Tracked, result: Any, mark: LogOffset) -> None:
        key = f"{tracked.trial.trial_id}/{tracked.checkpoint_count:08d}"
        path = self._pickle_context.path_of(result)
        self._unsent[_CHECKPOINT_PICKLE + key] = self._pickle_context.dumps((result, tuple(mark)))
        if path:
            self._unsent[records.CHECKPOINT + key] = self._record(tracked, result, path)
        tracked.checkpoint_count += 1
        tracked.kept[result] = Kept(key, path, mark)
        self._references.add(path)

    def _forget(self, kept: Kept) -> None:
        self._references.drop(kept.path)
        for prefix in records.CHECKPOINT, _CHECKPOINT_PICKLE:
            self._unsent[prefix + kept.key] = None


def _unlisted_key(trial_id: str) -> str:
    return f"{records.CHECKPOINT}{trial_id}/latest"


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nothing that is loaded is garbage, and Python's searches for some would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def load_trials(
    state: ExperimentState, pickle_context: PickleContext, stub: bool = False
) -> list[Tracked]:
    """The trials of `state` in Tune's order, each with the status that it had."""
    checkpoints: dict[str, dict[str, bytes]] = {}
    for key, data in sorted(state.under(_CHECKPOINT_PICKLE).items()):
        checkpoints.setdefault(key.rpartition("/")[0], {})[key] = data
    loaded = [
        _load_trial(pickle_context.loads(data), checkpoints.get(trial_id, {}), pickle_context, stub)
        for trial_id, data in state.under(_TRIAL_PICKLE).items()
    ]
    under_train = TrainRecords.read_all(state)
    for each in loaded:
        each.has_unlisted = _unlisted_key(each.trial.trial_id) in state.records
        if train := under_train.get(each.trial.trial_id):
            each.train = train
            each.lifecycle.handle(e.TrainReported(train.latest.rows if train.latest else 0))
    pickle_context.trials.update({each.trial.trial_id: each.trial for each in loaded})
    return sorted(loaded, key=lambda each: each.order)


def _load_trial(
    stored: dict[str, Any], checkpoints: dict[str, bytes], pickle_context: PickleContext, stub: bool
) -> Tracked:
    # Built by this Ray first, so that it has any attribute that a newer Ray has added.
    trial = Trial(
        stored["trial"]["trainable_name"],
        checkpoint_config=stored["checkpoint_config"],
        stub=True,  # An edit may have renamed its trainable.
        _setup_default_resource=False,
    )
    vars(trial).update(stored["trial"], stub=stub or stored["trial"]["stub"])
    trial.status = sys.intern(trial.status)  # Tune compares these by identity.
    vars(trial.run_metadata).update(stored["metadata"])
    trial.run_metadata.metric_n_steps = live_windows(trial.metric_n_steps)
    resources = stored["progress"].pop("initial_resources", None)
    lifecycle = TrialLifecycle(Progress.from_stored(stored["progress"]))
    tracked = Tracked(trial, stored["order"], lifecycle, initial_resources=resources)
    tracked.checkpoint_count, tracked.patches = stored["checkpoint_count"], stored.get("patches", 0)
    latest = stored["latest"]
    for key, data in checkpoints.items():
        result, mark = pickle_context.loads(data)
        tracked.kept[result] = Kept(key, pickle_context.path_of(result), LogOffset(*mark))
        if key == stored["latest"]:
            latest = result
    manager = tracked.manager
    manager._checkpoint_results = list(tracked.kept)
    tracked.sort_checkpoints()
    tracked.use(latest)
    tracked.latest_path = pickle_context.path_of(latest)
    return tracked

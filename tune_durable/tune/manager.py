"""`DurableExperimentStateManager`: when to capture, and how a run starts and ends."""

import atexit
import logging
import secrets
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tune_durable.errors import LeaseLostError, TuneDurableError
from tune_durable.figures import Diagnosis, PhaseFigures, diagnose
from tune_durable.journal import layout, records
from tune_durable.journal.moment import Change
from tune_durable.journal.names import ROOT
from tune_durable.threads import parallel_map
from tune_durable.transfer.batch import Batch
from tune_durable.transfer.session import Claimed, new_meters
from tune_durable.transfer.upload_marks import MARKS, marks_among
from tune_durable.tune import compat, config, loading, parts, placeholders, settings, space
from tune_durable.tune.adopt import adopt
from tune_durable.tune.capture import Capture
from tune_durable.tune.followers import goal_of, local_goal, make_followers
from tune_durable.tune.launch import ORIGIN, RESOLVERS, Launch, Origin
from tune_durable.tune.opening import Opening
from tune_durable.tune.pickling import Binding
from tune_durable.tune.resume import Resumption
from tune_durable.tune.searcher import raise_num_samples
from tune_durable.tune.tuner import TUNER, TunerState

logger = logging.getLogger(__name__)

_FIGURES_PERIOD = 10.0
_RELEASE_SECONDS = 12.0
_open_managers: set["DurableExperimentStateManager"] = set()


class DurableExperimentStateManager(compat.ExperimentStateManager):
    """Replaces Tune's manager: captures what changed, and leaves storage to other threads.

    Tune's controller builds it for each experiment that has opted in.
    """

    def __init__(self, *, storage: Any, checkpoint_period: Any, **unused_by_us: Any) -> None:
        super().__init__(storage=storage, checkpoint_period=checkpoint_period)
        self.config: config.DurableSyncConfig = storage.config
        # Whoever has set TUNE_GLOBAL_CHECKPOINT_S gets at least that pace.
        pace = float("inf") if self._auto_checkpoint_enabled else self._checkpoint_period
        self._commit_period = min(self.config.commit_period, pace)
        self._view_period = min(self.config.sync_period, pace)
        self.meters = new_meters()
        self.in_step = False
        self._thread = threading.current_thread()
        self._started = self._sealed = self._finished = self._warned = False
        self._next_capture = self._next_view = self._next_figures = 0.0
        self._failure: Exception | None = None
        self._flush_failure: Exception | None = None

    @property
    def figures(self) -> dict[str, PhaseFigures]:
        """What each phase of syncing has cost so far."""
        return {phase: meter.read() for phase, meter in self.meters.items()}

    def diagnosis(self) -> Diagnosis | None:
        return diagnose(self.figures)

    def open(self, controller: Any, launch: Launch, resume_config: Any) -> bool:
        """Claims the experiment and loads what there is to continue. Says whether there was."""
        storage, location = self._storage, self._storage.location
        self._controller, self._launch = controller, launch
        store, binding = location.open(), Binding(location, storage)
        _close_leftovers(location.path)
        opening = Opening.read(store, binding, launch, resume_config)
        origin = opening.origin if opening.moment else None
        storage._timestamp = origin.timestamp if origin else storage._timestamp
        storage.staging_suffix = f"_{secrets.token_hex(3)}"
        self._scratch = Path(f"{storage.experiment_driver_staging_path}_scratch")
        self._goal = goal_of(controller, launch.mode)
        self._followers = make_followers(
            self.config, location, self._goal, self._scratch, self.meters["mirror"]
        )
        self.claimed = Claimed(store, self._scratch, self.config.lease_timeout, self.meters)
        _open_managers.add(self)
        try:
            if not opening.is_current(store):
                opening = Opening.read(store, binding, launch, resume_config)
            opening.warn_of_earlier_run(store)
            self._opening, storage.driver = opening, self.claimed.lease.driver
            self.capture = Capture(
                controller, binding, opening.moment, self._scratch, self.meters["capture"]
            )
            self.capture.references.keep_best(*local_goal(self._followers))
            storage.on_change = self.capture.book.mark_dirty
            self._load(opening, resume_config)
        except BaseException:
            self.abandon()
            raise
        return opening.continues

    def _load(self, opening: Opening, resume_config: Any) -> None:
        controller, capture, launch = self._controller, self.capture, self._launch
        self._repairs: set[str] = set()
        self.resumption: Resumption | None = None
        given = launch.settings(controller)
        taken = sorted(entry.name for entry in opening.entries)
        self.origin = (opening.moment and opening.origin) or Origin(
            self._storage._timestamp, taken, launch.space, given
        )
        if launch.tuner is not None and launch.tuner._is_restored and not opening.moment:
            self.origin.space = opening.origin.space if opening.origin else launch.space or None
        self.taken_names = {*self.origin.taken_names, ROOT}
        if not opening.continues:
            return
        if spaces := opening.spaces_to_compare(capture.binding, launch):
            earlier = {}
            if moment := opening.moment:
                with loading.explained(moment, capture.binding):
                    earlier = capture.binding.loads(moment.records[parts.CONTROLLER])["moved_paths"]
            capture.moved_paths = space.overrides(*spaces, earlier)
        for experiment in launch.experiments:
            placeholders.answer_to_other_rays(experiment.spec["config"], launch.resolvers)
        self.resumption = Resumption(controller, capture, self.claimed.store, resume_config)
        if opening.moment:
            with loading.explained(opening.moment, capture.binding):
                self._repairs = self.resumption.from_journal(opening.moment)
            capture.binding.stored_python = loading.versions()["python"]
        elif opening.plain_state:
            adopt(self.resumption, opening.plain_state, self._scratch / "adopted")
        restored = launch.tuner is not None and launch.tuner._is_restored
        if not restored and len(launch.experiments) == 1:
            wanted = launch.experiments[0].spec["num_samples"]
            if wanted > 1 or self.config.auto_resume:  # With `resume=` it may just be left out.
                raise_num_samples(controller._search_alg, wanted)
            self._warn_of_ignored(given)
        controller.revive_waiting()

    def _warn_of_ignored(self, given: settings.Settings) -> None:
        stored, launch = dict(self.origin.settings), self._launch
        for trial in self._controller.get_trials()[-1:]:
            checkpointing = trial.run_metadata.checkpoint_manager.checkpoint_config
            stored |= settings.of_trials(
                trial.stopping_criterion, checkpointing, trial.max_failures, trial.log_to_file
            )
        names = settings.changed(stored, given)
        if not self.config.auto_resume and self.origin.space and launch.space:
            names += space.changed_keys(self.origin.space, launch.space)
        if names:
            logger.warning(
                "The script has changed these settings, and the experiment keeps the stored ones: "
                "%s. To run with the new ones, choose another `name`.",
                ", ".join(names),
            )

    def start(self) -> None:
        """Stores the first snapshot. Tune fills the searcher only after building the controller."""
        if self._started:
            return
        opening, capture, store = self._opening, self.capture, self.claimed.store
        moment, location = opening.moment, self._storage.location
        if moment:
            capture.parts.restore_random()
        self._session_name = layout.new_session(
            opening.entries, self.claimed.lease.driver.epoch, time.time()
        )
        self._controller._session_str = self._session_name
        earlier = records.read_run(moment) if moment else None
        self._run = records.RunRecord(
            earlier.id if earlier else uuid.uuid4().hex,
            loading.versions(),
            earlier.started_at if earlier else time.time(),
            *self._goal,
            plain_state_files=layout.plain_state_files(opening.entries),
        )
        first = capture.take()
        first.repairs = self._repairs
        first.change.records[records.RUN] = records.dump(vars(self._run))
        if not moment:
            first.change.records[ORIGIN] = capture.binding.dumps(vars(self.origin))
            first.change.records[RESOLVERS] = self._stored_resolvers()
        if self._launch.tuner is not None and not hasattr(self._launch.tuner, "_durable_state"):
            logger.warning(
                "Plain Ray wrote tuner.pkl before tune_durable was switched on. It is replaced "
                "now, but that write held any key of storage_filesystem, and is not guarded: any "
                "new Tuner of this name overwrites the file. So keep DurableCallback on when you "
                "restore. Use tune_durable.install() or DurableSyncConfig to avoid all this."
            )
        if self._launch.tuner is not None:
            self._tuner: TunerState | None = TunerState.of_tuner(
                self._launch.tuner, location, self.config
            )
        else:
            self._tuner = TunerState.of_moment(moment, location) if moment else None
        files = {compat.STORAGE_MARKER: b""}
        if self._tuner:
            first.change.records[TUNER] = self._tuner.stored
            files[layout.TUNER_FILE] = self._tuner.loader
        self.session = self.claimed.run(opening.run, moment, self._view_period, self._followers)
        self.session.submit(first)
        self._started = True
        try:
            self.session.flush_journal(time.monotonic() + self.config.sync_timeout)
        except Exception as error:
            self.stop_with(error)
            raise
        parallel_map(lambda path: store.put(path, files[path]), files)
        del self._opening

    def _stored_resolvers(self) -> bytes | None:
        """`sample_from` functions and objects of the search space, for a restore without it."""
        if not (resolvers := self._controller._placeholder_resolvers):
            return None
        try:
            with compat.datasets_by_lineage():
                return self.capture.binding.dumps(resolvers)
        except Exception as error:
            logger.warning(
                "The search space cannot be pickled (%r): a restore needs it as param_space.", error
            )
            return None

    def sync_up_experiment_state(
        self, save_fn: Callable[[], None] | None = None, force: bool = False, wait: bool = False
    ) -> None:
        """Tune calls this after each step. Unless told to `wait`, it never waits for storage."""
        self.start()
        now = time.monotonic()
        if not self._sealed and (force or (now >= self._next_capture and not self.session.busy)):
            self._submit(render=force or now >= self._next_view)
            self._next_capture = now + max(self._commit_period, self.capture.least_period)
            self._warn_if_slow()
        if wait:
            deadline = now + self.config.sync_timeout
            try:
                self.session.flush_journal(deadline)
                self.session.flush_view(deadline)
            except Exception as error:
                self._flush_failure = error  # Tune only logs it; `close` raises it.
                raise

    def on_trial_checkpoint(self, trial: Any) -> None:
        """Ray forces a sync here, lest its state name a deleted checkpoint. Ours cannot."""

    def _submit(self, render: bool, last: bool = False) -> None:
        batch = self.capture.take(last, self._session_name if render else None)
        now = time.monotonic()
        if batch.rendered:
            self._next_view = now + max(self._view_period, self.capture.least_view_period)
        if batch.change and now >= self._next_figures:
            batch.change.records[records.FIGURES] = self._stored_figures()
            self._next_figures = now + _FIGURES_PERIOD
        if batch.change or batch.rendered or self.session.writer.garbage_awaits_commit:
            self.session.submit(batch)

    def _stored_figures(self) -> bytes:
        return records.dump({phase: meter.to_json() for phase, meter in self.meters.items()})

    def _warn_if_slow(self) -> None:
        if self._warned:
            return
        figures, limit = self.figures, self._slow_sync_threshold
        uploads = figures["checkpoint upload"].seconds
        slow = {phase for phase, each in figures.items() if each.slowest_round > limit} - {"queue"}
        if self.capture.least_period > max(limit / 3, 2 * self._commit_period):
            slow.add("capture")
        if uploads > max(limit, self._controller._total_time / 4):
            slow.add("checkpoint upload")
        # An outage has had its own warning.
        if slow and not self.claimed.store.health.had_outage:
            self._warned = True
            logger.warning(
                "Syncing is slow. %s", diagnose({phase: figures[phase] for phase in slow})
            )

    def stop_with(self, error: Exception) -> None:
        self._failure = error

    def raise_if_failed(self) -> None:
        if error := self._failure or self.claimed.crew.error:
            raise error

    def flush_journal(self, timeout: float) -> None:
        self.sync_up_experiment_state(force=True)
        self.session.flush_journal(time.monotonic() + timeout)

    def seal(self, consistent: bool = True) -> None:
        """Takes the last moment, before Tune marks whatever still runs as finished.

        In the middle of an event there is no moment to take, and the last commit stands.
        """
        if self._sealed or self not in _open_managers:
            return
        if consistent and not isinstance(self.claimed.crew.error, LeaseLostError):
            self.start()
            self._finished = self._controller.is_finished()
            self._submit(render=True, last=True)
        self._sealed, self._takes_last_files = True, consistent

    def close(self, timeout: float | None = None) -> None:
        """Stores all that is left and lets go of the experiment. Raises if that falls short."""
        if self not in _open_managers:
            return
        if not (self._started and self._sealed):
            self.abandon()
            return
        _open_managers.discard(self)
        in_flight = sys.exc_info()[1]
        try:
            self._flush(timeout)
        except BaseException as error:
            self._release(tell=False)
            if isinstance(error, LeaseLostError):
                if not isinstance(in_flight, LeaseLostError):
                    raise
                return
            rescue = Path(f"{self._storage.experiment_driver_staging_path}_unsent")
            failure = self.session.flush_error(error, rescue)
            if isinstance(error, Exception):
                raise failure from (None if isinstance(error, TuneDurableError) else error)
            logger.error("%s", failure)
            raise
        self._release()

    def _flush(self, timeout: float | None) -> None:
        session = self.session
        deadline = time.monotonic() + (timeout or self.config.sync_timeout)
        if self._takes_last_files:
            session.submit(self.capture.take_files())
        if self._flush_failure:
            raise self._flush_failure
        if self._finished:
            session.flush_journal(deadline)
            self._sweep_uploads(deadline)
        flushed = session.flush(deadline, self.config.sync_artifacts)
        self._warn_if_slow()
        # Only now is it finished: the word promises that Tune's usual files are exact.
        self._run.finished = self._finished
        last = {records.RUN: records.dump(vars(self._run)), records.FIGURES: self._stored_figures()}
        flushed.commit(Change({**last}), deadline)
        if self._finished and self._tuner:
            flushed.publish(layout.TUNER_FILE, self._tuner.finished, deadline)
        if self._followers:
            flushed.flush_followers(deadline if timeout else None)
            # What a follower was reading, or had yet to copy, could not be deleted before.
            deadline = deadline if timeout else time.monotonic() + self.config.sync_timeout
            if self._finished:
                self.capture.references.keep_best(None, None)
                flushed.commit(Change(self.capture.references.changes(None)), deadline)
            session.flush_deletes(deadline)

    def _release(self, tell: bool = True) -> None:
        self.claimed.release(time.monotonic() + _RELEASE_SECONDS, tell)

    def _sweep_uploads(self, deadline: float) -> None:
        """Releases what lost workers have uploaded, and drops the marks that prove nothing more."""
        session, capture = self.session, self.capture
        store = self.claimed.store.with_options(deadline - time.monotonic())
        marks = marks_among(store.list(MARKS, recursive=True))
        capture.note_strays(marks)
        session.submit(Batch(Change(capture.references.changes(None))))
        session.flush_journal(deadline)
        self.claimed.lease.check()
        if needed := {mark for some in capture.strays.values() for mark in some}:
            store.delete([mark.path for mark in marks if mark not in needed])
        elif marks:
            store.delete_folder(MARKS)

    def abandon(self) -> None:
        """Lets go without a last capture."""
        if self in _open_managers:
            _open_managers.discard(self)
            self._release()

    @property
    def is_running(self) -> bool:
        """False if its controller was dropped, or is driven by hand and now stands still."""
        elsewhere = self._thread is not threading.current_thread() and self._thread.is_alive()
        return self.in_step or elsewhere


def _close_leftovers(path: str | None) -> None:
    for each in list(_open_managers):
        if not each.is_running and path in (None, each._storage.experiment_fs_path):
            each.abandon()


def any_running() -> bool:
    _close_leftovers(None)
    return bool(_open_managers)


@atexit.register
def _stop_uploads() -> None:
    # A request cannot be made this late, and one under way would crash the interpreter's exit.
    for each in list(_open_managers):
        each._release(tell=False)

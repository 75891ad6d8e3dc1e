"""What a driver puts into its `WriterSession`. Each stage holds only what exists by then.

claim ─────────▶ Claimed ──start──▶ Running ──seal──▶ Sealed ──flush──▶ all is in storage
reads first,     has the lease;     commits           has its last
and may refuse   trials are loaded                    state
                        └─────start──▶ Resting: it has finished before, and is only read
"""

import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tune_durable.checkpoints.partial_uploads import abort_abandoned, unfinished_uploads
from tune_durable.journal.experiment_state import Change
from tune_durable.metrics import Meter
from tune_durable.model import history, layout, records
from tune_durable.model.multi_experiment import HAS_SIBLINGS, Siblings
from tune_durable.model.multi_experiment_store import open_experiment_store
from tune_durable.model.retention import note_change
from tune_durable.replication import ownership
from tune_durable.session import rescue
from tune_durable.session.batch import Batch
from tune_durable.session.writer_session import CommitPipeline, WriterSession
from tune_durable.storage import local_files
from tune_durable.storage.health import Health
from tune_durable.storage.parts import Upload
from tune_durable.threads import Job, in_background, parallel_map
from tune_durable.tune import compat
from tune_durable.tune.driver import startup
from tune_durable.tune.driver.commit_schedule import CommitSchedule
from tune_durable.tune.driver.followers import Followers, Goal, local_goal, make_followers
from tune_durable.tune.driver.upload_sweep import UploadSweep
from tune_durable.tune.operations import fork
from tune_durable.tune.operations.fork_source import refuse_own_source
from tune_durable.tune.pickling import PickleContext
from tune_durable.tune.resume import continuation, listing, multi_experiment
from tune_durable.tune.resume.journal_lookup import Found, read_results_ahead
from tune_durable.tune.resume.launch import Launch, Origin
from tune_durable.tune.resume.opening import Opening
from tune_durable.tune.resume.resumption import Resumed
from tune_durable.tune.script.describe import Given, describe
from tune_durable.tune.state.capture import Capture, Loop
from tune_durable.tune.state.parts import Search
from tune_durable.tune.state.retention import Retention, of_earlier_runs
from tune_durable.tune.state.tuner import TUNER, TunerState

#: Seconds for which the resume of a large search puts off what its trials do not need.
_SETTLING_IN = 20.0


def claim(
    launch: Launch,
    search: Search,
    goal: Goal,
    storage: Any,
    meters: Mapping[str, Meter],
    should_stop: Callable[[], bool],
) -> "Claimed":
    """All that can refuse comes before the claim, which is the first write."""
    location, config = storage.location, storage.config
    pickle_context, storage.siblings = PickleContext(location, storage), Siblings(location.name)
    store = open_experiment_store(location, storage.siblings)
    if config.fork:
        refuse_own_source(config.fork, location)
    given = launch.experiments, launch.resolvers, search, goal, store.label
    script = describe(Given(*given, launch.trainable))
    opening = Opening.read(store, pickle_context, launch, script, search)
    if opening.continues and not goal[0]:  # Under `resume=`, it may have been left out.
        settings = opening.verdict.script.settings
        goal = settings.get("metric"), settings.get("mode")
    if opening.state and opening.origin:
        storage._timestamp = opening.origin.timestamp
    storage.staging_suffix = f"_{secrets.token_hex(3)}"
    for parent in None, storage.scratch_parent:
        local_files.clear_abandoned(parent)
    with ExitStack() as on_error:
        scratch = local_files.Scratch(storage.scratch_parent)
        on_error.callback(scratch.remove)
        followers = make_followers(config, location, goal, scratch.path, meters["mirror"])
        retention = Retention.asked_for(config.keep_best, *goal)
        source = fork.prepare(opening, launch, search, pickle_context)
        on_error.pop_all()  # From here on, the folder is the session's.
        hold = WriterSession(
            store, config.lease_timeout, scratch, meters, should_stop, opening.survey
        )
        on_error.enter_context(hold)
        if rescue.send(store, opening.state) or not opening.is_current(hold.lease):
            opening = Opening.read(store, pickle_context, launch, script, search)
            source = fork.prepare(opening, launch, search, pickle_context)
        opening.warn_of_earlier_run(store)
        parts_left = in_background(
            "parts", lambda: unfinished_uploads(store) if opening.state else []
        )
        storage.driver = driver = hold.lease.driver
        local_files.make_private_folder(Path(storage.experiment_driver_staging_path))
        capture = Capture(search, pickle_context, opening.state, scratch.path, meters)
        followers, targets = ownership.take_over(followers, location, opening.state, driver)
        goals = note_change(opening.state, *goal) if opening.state else {}
        capture.add_records(targets | goals)
        capture.references.keep_best(*local_goal(followers))
        storage.on_change = capture.registry.mark_dirty
        origin = opening.origin_for(script, storage._timestamp)
        origin.taken_names += multi_experiment.join(store, storage, launch, opening)
        if storage.siblings.names:
            capture.add_records({HAS_SIBLINGS: b""})
        resumed = continuation.load(opening, launch, script, store, capture)
        if retention and resumed:
            spared = of_earlier_runs(store, opening.run, origin.taken_names, resumed.trials)
            retention = replace(retention, spared=spared)
            if opening.state:
                retention = retention.going_on_from(opening.state, resumed.inventory, goals)
        if source:
            resumed = fork.begin(source, launch, opening.run, store, capture)
        on_error.pop_all()
    if opening.state and listing.reaches_beside(opening.state):  # Only now is it known where.
        parts_left = in_background("parts", lambda: unfinished_uploads(store))
    name = layout.new_session(opening.entries, driver.epoch, time.time())
    return Claimed(
        launch,
        opening,
        origin,
        goal,
        followers,
        hold,
        capture,
        resumed,
        name,
        retention,
        parts_left,
    )


@dataclass(frozen=True)
class Claimed:
    launch: Launch
    opening: Opening
    origin: Origin
    goal: Goal
    followers: Followers
    hold: WriterSession
    capture: Capture
    resumed: Resumed | None
    #: What this driver's state files are named after.
    session_name: str
    retention: Retention | None
    #: The uploads that earlier drivers' workers have begun.
    parts_left: Future[Sequence[Upload]]

    def start(self, loop: Loop, schedule: CommitSchedule) -> "Running | Resting":
        """Sends off the first snapshot. Tune fills the searcher only after it has a controller."""
        opening, capture, storage = self.opening, self.capture, self.capture.pickle_context.storage
        if opening.state:
            capture.parts.restore_random(opening.state)
        if opening.state and loop.is_finished and self.launch.experiments:
            startup.say_nothing_runs(opening.state, self.hold.store.label, loop.trials)
        if self._has_nothing_to_store(loop):
            return Resting(self.hold)
        record = startup.run_record(opening, self.goal)
        driver = startup.driver_record(opening, self.hold.lease.driver)
        capture.note(driver)
        first = capture.take(loop)
        first.repairs = self.resumed.repairs if self.resumed else set()
        first.change.records[records.RUN] = records.dump(vars(record))
        first.change.records |= startup.of_script(self.origin, self.launch, capture.pickle_context)
        files = {compat.STORAGE_MARKER: b""}
        if tuner := startup.tuner_state(self.launch, opening, storage):
            first.change.records[TUNER] = tuner.stored
            files[layout.TUNER_FILE] = tuner.unfinished_file()
        threads = CommitPipeline(
            self.hold, opening.run, opening.state, schedule.view_period, self.followers
        )
        threads.submit(first)
        deadline, store = time.monotonic() + storage.config.sync_timeout, self.hold.store
        self.parts_left.exception()  # It must be listed before a worker of ours can add to it.
        if opening.state and not store.parts:
            abort_abandoned(store)

        def begin() -> None:
            threads.flush_journal(deadline)
            if history.FORK in threads.writer.state.records:
                store.delete_folder(layout.FORKING)
            parallel_map(lambda path: store.put(path, files[path]), files)
            if opening.state and store.parts:
                abort_abandoned(store, self.parts_left.result)

        beginning = self.hold.tasks.start("begin", begin, lambda _: None)
        beginning.wake()
        repairing = None
        if self.resumed and self.resumed.unseen:
            repairing = self._repair_later(threads, self.resumed.unseen)
            # Tune's state file describes every trial, and that must not hold up the first steps.
            schedule.next_view = time.monotonic() + min(schedule.view_period, _SETTLING_IN)
        return Running(
            self.hold,
            threads,
            capture,
            schedule,
            record,
            driver,
            tuner,
            self.session_name,
            beginning,
            repairing,
        )

    def _repair_later(self, threads: CommitPipeline, unseen: dict[str, int]) -> Job:
        def repair() -> None:
            if unseen:
                paths = listing.outdated(self.hold.store.with_options(math.inf), unseen)
                threads.submit(
                    Batch(repairs=paths, ended_folders=set(map(layout.top_folder, paths)))
                )
                unseen.clear()

        tasks = self.hold.tasks
        return tasks.start(
            "repairs", repair, tasks.complaint("Checking Tune's files"), _SETTLING_IN
        )

    def _has_nothing_to_store(self, loop: Loop) -> bool:
        """A controller that is driven by hand may yet be given trials."""
        has_work = self.followers or self.capture.registry.dirty or not self.launch.experiments
        if has_work or self.opening.verdict.edits:
            return False
        if not loop.is_finished or not self.resumed or self.resumed.repairs:
            return False
        return self.opening.is_stored_whole(self.hold.store)


@dataclass(frozen=True)
class Running:
    hold: WriterSession
    threads: CommitPipeline
    capture: Capture
    schedule: CommitSchedule
    record: records.RunRecord
    driver: history.DriverRecord
    tuner: TunerState | None
    session_name: str
    #: Stores the first snapshot, and then `tuner.pkl`. No trial starts before it has ended.
    beginning: Job
    #: Compares with the journal those of Tune's files that the resume has not listed.
    repairing: Job | None

    def commit(self, loop: Loop, with_view: bool, last: bool = False) -> None:
        """Hands a capture to the threads, and does not wait for storage."""
        batch = self.capture.take(loop, last, self.session_name if with_view else None)
        self.schedule.note(batch, self.capture)
        if batch.change or batch.rendered or self.threads.writer.garbage_awaits_commit:
            self.threads.submit(batch)

    def seal(self, loop: Loop | None) -> "Sealed":
        """In the middle of an event there is no `loop` to capture, and the last commit stands."""
        self.threads.expect_end()
        sweep = UploadSweep(self.hold) if loop and loop.is_finished else None
        if loop:
            self.capture.note(replace(self.driver, ended_at=time.time(), finished=loop.is_finished))
            self.commit(loop, with_view=True, last=True)
        return Sealed(self.hold, self, sweep, bool(loop))


@dataclass(frozen=True)
class Resting:
    """A finished search that is restored only to be read. No state is written again."""

    hold: WriterSession


@dataclass(frozen=True)
class Sealed:
    """`docs/architecture.md` gives the order of its last requests."""

    hold: WriterSession
    run: Running
    #: Only for a search that has finished.
    sweep: UploadSweep | None
    #: Whether what callbacks write from now on still belongs to the last state.
    takes_files: bool

    @property
    def is_finished(self) -> bool:
        return self.sweep is not None

    def begin_flush(self, deadline: float) -> None:
        """Waits for the last state's commit, and sets off all that can go on beside Tune's end."""
        self.hold.tasks.wait(self.run.beginning, deadline)
        if self.sweep and not self.sweep.has_begun:
            self.run.threads.flush_journal(deadline)
            self.sweep.begin(self.run.threads, self.run.capture, deadline)

    def flush(self, deadline: float) -> None:
        run, threads, capture = self.run, self.run.threads, self.run.capture
        if self.takes_files:
            threads.submit(capture.staging.take())
        self.begin_flush(deadline)
        if run.repairing and self.is_finished:
            self.hold.tasks.run(run.repairing, deadline)
        threads.flush(deadline, capture.config.sync_artifacts)
        files = {}
        if self.sweep:
            self.sweep.end(deadline)
            files = {layout.TUNER_FILE: run.tuner.finished_file()} if run.tuner else {}
            # The session's store gives up once the lease is released.
            store = replace(self.hold.store, health=Health())
            found = Found(
                capture.pickle_context.storage.location, store, threads.writer.state.copy()
            )
            read_results_ahead(self.hold.lease.driver, found, capture.staging.root)
        # Only now is it finished: the word promises that Tune's usual files are exact.
        record = records.dump(vars(replace(run.record, finished=self.is_finished)))
        change = Change({records.RUN: record, records.FIGURES: run.schedule.figures()})
        threads.commit(change, deadline, files)

    def await_followers(self) -> None:
        """Each has its own timeout."""
        threads, capture = self.run.threads, self.run.capture
        threads.flush_followers()
        # What a follower was reading, or had yet to copy, could not be deleted before.
        if self.is_finished:
            capture.references.keep_best(None, None)
        later = time.monotonic() + capture.config.sync_timeout
        threads.commit(Change(capture.references.changes(None)), later)

"""A writer's life, the same for a driver, a prune and an export in place.

    WriterSession ─────────▶ CommitPipeline ──flush──▶ storage has all, ──release──▶ the lease
    has the lease,           commit ──▶ view           and Tune's usual               is free
    and only then reads         ├─────▶ delete         files are exact
                                └─────▶ follow

Each arrow under the pipeline is a thread of its own, so that none of them delays a commit.
Deadlines are times of `time.monotonic()`.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from tune_durable.checkpoints.train_deletes import unlist
from tune_durable.errors import LeaseLostError, StorageError, TuneDurableError
from tune_durable.journal.experiment_state import Change, ExperimentState
from tune_durable.journal.lease import BEATS_PER_TIMEOUT, Lease, Survey
from tune_durable.journal.writer import JournalWriter
from tune_durable.metrics import PHASES, Meter
from tune_durable.model import path_collisions, records
from tune_durable.session import rescue
from tune_durable.session.background_tasks import BackgroundTasks
from tune_durable.session.batch import Batch
from tune_durable.session.committer import Committer
from tune_durable.session.materialized_view import Render, View
from tune_durable.storage import local_files
from tune_durable.storage.credentials import redact
from tune_durable.storage.retry import BRIEF_RETRY_TIMEOUT, RetryingStore
from tune_durable.threads import Job, in_background

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 2.0
_RELEASE_SECONDS = 10.0
_FOLLOWER_FINAL_TRIES = 2
#: Seconds for which a check of the lease that went beside a commit serves the view after it.
_CHECK_STAYS_FRESH = 1.0
#: At most these follow `settle`: one of what callbacks write at the end, one that says "finished".
_LAST_COMMITS = 2
_REFRESHING = "Refreshing Tune's files"
_PRUNING = "Deleting old journal files"


class Follower(Protocol):
    """Something that copies from committed states: a mirror, or local checkpoints."""

    label: str
    timeout: float

    def follow(self, source: RetryingStore, state: ExperimentState) -> None: ...

    def expect_end(self) -> None:
        """From now on, a round looks at everything, and not only at what changed."""

    def cancel(self) -> None: ...


def new_meters() -> dict[str, Meter]:
    return {phase: Meter() for phase in PHASES}


class WriterSession:
    """Claims the experiment. Heartbeats start at once, since a resume can take a while.

    It removes `scratch` when it ends. `should_stop` breaks off each of its waits and its
    pipeline's, with a `StorageError`.
    """

    def __init__(
        self,
        store: RetryingStore,
        lease_timeout: float,
        scratch: local_files.Scratch | None = None,
        meters: Mapping[str, Meter] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        survey: Survey | None = None,
    ) -> None:
        self.store, self.meters = store, meters or new_meters()
        self._scratch = scratch or local_files.Scratch()
        self.scratch = self._scratch.path
        self.tasks = tasks = BackgroundTasks(store, should_stop)
        try:
            self.lease = tasks.call(
                "claim", lambda: Lease.acquire(store, lease_timeout, survey=survey), math.inf
            )
        except BaseException:
            # It must not claim later.
            store.health.abandoned |= any(job.busy for job in tasks.jobs)
            self._scratch.remove()
            raise
        #: For background tasks alone: it waits out any outage.
        self.patient_lease = Lease(store.with_options(math.inf), self.lease.driver)
        tasks.start("lease", self.patient_lease.beat, tasks.fail, lease_timeout / BEATS_PER_TIMEOUT)
        self.followers: dict[Job, Follower] = {}

    def __enter__(self) -> "WriterSession":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self, tell: bool = True) -> None:
        """Stops all threads. With `tell`, the next driver need not wait out the lease."""
        tasks, deadline = self.tasks, time.monotonic() + _RELEASE_SECONDS
        writers = [job for job in tasks.jobs if job not in self.followers]
        quiet = tasks.drain(writers, min(deadline, time.monotonic() + _DRAIN_SECONDS * tell))
        if tell and quiet and not isinstance(tasks.error, LeaseLostError):
            try:
                tasks.call("release", self.lease.release, deadline)
            except StorageError as error:
                logger.warning("The next driver must wait out this one's lease. %s", error)
        self.store.health.abandoned = True
        for follower in self.followers.values():
            follower.cancel()
        # An upload that outlives the interpreter may crash its exit.
        if tasks.drain(tasks.jobs, min(deadline, time.monotonic() + _DRAIN_SECONDS)):
            self._scratch.remove()


class CommitPipeline:
    """One for a session. It writes nothing by itself: the first batch is the first snapshot."""

    def __init__(
        self,
        session: WriterSession,
        run: int,
        base: ExperimentState | None,
        sync_period: float,
        followers: Sequence[Follower] = (),
    ) -> None:
        self._session = session
        self._tasks = tasks = session.tasks
        self.writer = JournalWriter(self._patient("commit"), session.patient_lease, run, base)
        self.view = View(
            session.scratch / "view", self._patient("view"), session.patient_lease.check
        )
        self._rounds = Committer(self.writer, self.view, session.meters)
        self._sync_period, self._view_refreshed = sync_period, -math.inf
        self._view_must_be_exact = threading.Event()
        self._is_ending = self._may_settle = False
        #: The last check that went beside a commit, and when it began.
        self._early_check: deque[tuple[float, Future[None]]] = deque(maxlen=1)
        period = max(sync_period, 0.1)
        self._committer = tasks.start("commit", self._commit, self._on_commit_error)
        self._publisher = tasks.start("view", self._publish, tasks.complaint(_REFRESHING), period)
        self._janitor = tasks.start(
            "delete", self._delete, tasks.complaint("Deleting old checkpoints")
        )
        self._pruner = tasks.start("prune", self._prune, tasks.complaint(_PRUNING))
        for each in followers:
            job = tasks.start("follow", self._following(each), tasks.complaint(each.label), period)
            session.followers[job] = each

    @property
    def busy(self) -> bool:
        """While it is, the loop captures nothing: changes pile up in staging, not in memory."""
        return self._committer.busy

    def submit(self, batch: Batch) -> None:
        self._rounds.submit(batch)
        self._committer.wake()

    def expect_end(self) -> None:
        """From now on someone waits, so all that can follows each commit at once."""
        self._is_ending = True

    def settle(self, change: Change) -> None:
        """Submits `change`, and then makes the journal quick to read, for a finished search."""
        self._may_settle = True
        self.submit(Batch(change))

    def flush_journal(self, deadline: float) -> None:
        self._tasks.run(self._committer, deadline)

    def flush_view(self, deadline: float) -> None:
        self._view_must_be_exact.set()
        try:
            self._tasks.run(self._publisher, deadline)
        finally:
            self._view_must_be_exact.clear()

    def flush_deletes(self, deadline: float) -> None:
        if self.writer.garbage_awaits_commit:
            self.submit(Batch())
            self.flush_journal(deadline)
        try:
            self._tasks.run(self._janitor, deadline)
        except StorageError as error:
            logger.warning("Some released checkpoints remain; a resume deletes them. %s", error)

    def flush(self, deadline: float, with_artifacts: bool = False) -> None:
        """For when no trial will start any more. `with_artifacts`: workers have synced theirs."""
        self._flush_all(deadline)
        state, store = self.writer.state.copy(), self._patient("view")
        if with_artifacts or any(
            map(path_collisions.collides_with_checkpoint, [*state.file_sizes, *self.view.bulky])
        ):
            try:  # The last commit needs some of the time too.
                self._tasks.call(
                    "namesakes",
                    lambda: path_collisions.bring_home(
                        store, state, self._session.patient_lease.check
                    ),
                    (time.monotonic() + deadline) / 2,
                )
            except StorageError as error:
                logger.warning("Trials' files may remain in %s/. %s", path_collisions.ASIDE, error)

    def commit(self, change: Change, deadline: float, files: Mapping[str, bytes] = {}) -> None:
        """Waits for the commit, and for all that follows from it. `files` are stored after it."""
        published: dict[str, Render] = {path: partial(bytes, files[path]) for path in files}
        self.submit(Batch(change, published=published))
        self._flush_all(deadline)
        self._tasks.wait(self._pruner, deadline)

    def flush_followers(self) -> None:
        """Each has its own timeout. One that fails is reported, and fails no run."""
        tasks, followers = self._tasks, self._session.followers
        for job, follower in followers.items():
            follower.expect_end()
            job.wake()
        for job, follower in followers.items():
            for attempt in range(1, _FOLLOWER_FINAL_TRIES + 1):
                # A round may be under way, and the last one comes after it.
                limit = time.monotonic() + 2 * follower.timeout + _DRAIN_SECONDS
                try:
                    (tasks.wait if attempt == 1 else tasks.run)(job, limit)
                    break
                except Exception as error:
                    if attempt == _FOLLOWER_FINAL_TRIES:
                        logger.error(
                            "%s FAILED at the end of the run and is out of date: %s. Mend the "
                            "cause, and resume %s to try again.",
                            follower.label,
                            redact(str(error)).rstrip("."),
                            self._session.store.label,
                        )

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Around the last flushes. The session is released, whatever becomes of them.

        Raises:
            FlushError: They fell short. What storage has not acknowledged is on the local disk.
        """
        session = self._session
        try:
            yield
        except BaseException as error:
            session.release(tell=False)
            if isinstance(error, LeaseLostError):
                raise
            folder = rescue.folder_for(session.store, session.lease.driver)
            failure = self._rounds.rescue(error, folder, bool(session.followers))
            if isinstance(error, Exception):
                raise failure from (None if isinstance(error, TuneDurableError) else error)
            logger.error("%s", failure)
            raise
        session.release()

    def _flush_all(self, deadline: float) -> None:
        self.flush_journal(deadline)
        self.flush_deletes(deadline)
        self.flush_view(deadline)

    def _patient(self, phase: str) -> RetryingStore:
        return self._session.store.with_options(math.inf, self._session.meters[phase])

    def _commit(self) -> None:
        if isinstance(self._tasks.error, LeaseLostError):
            raise self._tasks.error
        if self._is_ending and self._rounds.has_queued:
            check = self._session.patient_lease.check
            self._early_check.append((time.monotonic(), in_background("check", check)))
        if (batch := self._rounds.commit_next()) is None:
            return
        # At the end the next commit follows at once, and its round would queue behind this one.
        if not (self._is_ending and self.writer.garbage_awaits_commit):
            self._janitor.wake()
        is_urgent = self._is_ending or batch.ended_folders or batch.rendered or batch.bulky
        if is_urgent or records.RUN in batch.change.records:
            self._publisher.wake()
        if any(k.startswith(records.CHECKPOINT) and v for k, v in batch.change.records.items()):
            for job in self._session.followers:
                job.wake()
        may_settle, self._may_settle = self._may_settle, False
        if records.RUN in batch.change.records and records.read_run(self.writer.state).finished:
            self.writer.compact_if_due(at_rest=True)
        else:
            self.writer.compact_if_due(may_settle, _LAST_COMMITS)
        self._pruner.wake() if self._is_ending else self._prune()

    def _prune(self) -> None:
        try:
            self.writer.prune()
        except StorageError as error:
            self._tasks.complaint(_PRUNING)(error)

    def _check_for_view(self) -> None:
        """No check can close the gap before a write, and one beside the commit leaves the same."""
        if self._early_check:
            began, check = self._early_check.pop()
            check.result()
            if time.monotonic() - began < _CHECK_STAYS_FRESH:
                return
        self._session.patient_lease.check()

    def _on_commit_error(self, error: Exception) -> None:
        """Only the view needs the local disk, and the run can go on without the view."""
        (self._tasks.complaint(_REFRESHING) if isinstance(error, OSError) else self._tasks.fail)(
            error
        )

    def _publish(self) -> None:
        periodic = time.monotonic() - self._view_refreshed >= self._sync_period
        if periodic:
            self._view_refreshed = time.monotonic()
        with self._session.meters["view"].round():
            is_exact = self._is_ending or self._view_must_be_exact.is_set()
            self.view.publish(periodic, is_exact, self._check_for_view)

    def _delete(self) -> None:
        started, store, writer = time.monotonic(), self._patient("delete"), self.writer
        if writer.collect_garbage(store, lambda due: unlist(store, writer.state.records, due)):
            self._session.meters["delete"].add_round(time.monotonic() - started)

    def _following(self, follower: Follower) -> Callable[[], None]:
        source = self._session.store.with_options(
            BRIEF_RETRY_TIMEOUT, self._session.meters["mirror"]
        )

        def follow() -> None:
            with self.writer.hold(follower.timeout) as state:
                self._session.patient_lease.check()
                follower.follow(source, state)
            self._tasks.withdraw_complaint(follower.label)

        return follow

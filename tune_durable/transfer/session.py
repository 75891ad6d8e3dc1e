"""One driver's hold on an experiment: its lease, and all the work behind the control loop.

    commit ──▶ view
       ├─────▶ delete released checkpoints
       └─────▶ mirrors and local copies

Each arrow is a thread of its own, so that none of them delays a commit.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tune_durable.errors import FlushError, LeaseLostError, StorageError, TuneDurableError
from tune_durable.figures import PHASES, Meter
from tune_durable.journal import records
from tune_durable.journal.lease import BEATS_PER_TIMEOUT, Lease
from tune_durable.journal.moment import Change, Edit, Moment
from tune_durable.journal.reader import read_files
from tune_durable.journal.writer import JournalWriter
from tune_durable.storage import local_files
from tune_durable.storage.credentials import redact
from tune_durable.storage.retry import BRIEF_PATIENCE, RetryingStore
from tune_durable.threads import Job
from tune_durable.transfer.batch import Batch
from tune_durable.transfer.view import View

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 2.0
_FOLLOWER_FINAL_TRIES = 2


class Follower(Protocol):
    """Something that copies from committed moments: a mirror, or local checkpoints."""

    label: str
    timeout: float

    def follow(self, source: RetryingStore, moment: Moment) -> None: ...

    def cancel(self) -> None: ...


def new_meters() -> dict[str, Meter]:
    return {phase: Meter() for phase in PHASES}


class Session:
    def __init__(
        self, store: RetryingStore, scratch: Path, lease_timeout: float, meters: Mapping[str, Meter]
    ) -> None:
        """Claims the experiment. Heartbeats start at once, since a resume can take a while."""
        self.store, self.meters, self._scratch = store, meters, scratch
        #: Set by a background thread when the run cannot go on.
        self.error: Exception | None = None
        self.lease = Lease(store.with_options(math.inf), Lease.acquire(store, lease_timeout).driver)
        self._lock = threading.Lock()
        self._queued: Batch | None = None
        self._complaints: set[str] = set()
        self._followers: dict[Job, Follower] = {}
        self._heartbeat = Job(
            "lease", self.lease.beat, self._fail, lease_timeout / BEATS_PER_TIMEOUT
        )
        self._jobs = [self._heartbeat]

    def begin(
        self,
        run: int,
        base: Moment | None,
        first: Batch,
        sync_period: float,
        followers: Sequence[Follower],
    ) -> None:
        """Stores the first snapshot before it returns, then starts the background work."""
        self.writer = JournalWriter(self.store, self.lease, run, base)
        self._view = View(self._scratch / "view", self._patient("view"), self.lease.check)
        self._sync_period, self._view_refreshed = sync_period, -math.inf
        self._view_must_be_exact = False
        self.writer.commit(first.change)
        self.writer.store = self._patient("commit")
        self._committer = Job("commit", self._commit, self._fail)
        period = max(sync_period, 0.1)
        self._publisher = Job(
            "view", self._publish, self._complaint("Refreshing Tune's files"), period
        )
        self._janitor = Job("delete", self._delete, self._complaint("Deleting old checkpoints"))
        self._jobs += [self._committer, self._publisher, self._janitor]
        for follower in followers:
            job = Job("follow", self._following(follower), self._complaint(follower.label), period)
            self._followers[job] = follower
        self._jobs += self._followers
        # Marked as repairs, the first edits reach the view by way of the writer's thread.
        first.repairs |= first.change.edits.keys()
        first.change = Change()
        self.submit(first)

    @property
    def busy(self) -> bool:
        """While it is, the loop captures nothing: changes pile up in staging, not in memory."""
        return self._committer.busy

    def submit(self, batch: Batch) -> None:
        with self._lock:
            if self._queued:
                self._queued.merge(batch)
            else:
                self._queued = batch
        self._committer.wake()

    def flush_journal(self, deadline: float) -> None:
        self._committer.wake()
        self._await(self._committer, deadline)

    def flush_view(self, deadline: float) -> None:
        self._view_must_be_exact = True
        try:
            self._publisher.wake()
            self._await(self._publisher, deadline)
        finally:
            self._view_must_be_exact = False

    def publish(self, path: str, data: bytes, deadline: float) -> None:
        self._view.render({path: lambda: data})
        self.flush_view(deadline)

    def flush_deletes(self, deadline: float) -> None:
        if self.writer.garbage_awaits_commit:
            self.submit(Batch())
            self.flush_journal(deadline)
        self._janitor.wake()
        try:
            self._await(self._janitor, deadline)
        except StorageError as error:
            logger.warning("Some released checkpoints remain; a resume deletes them. %s", error)

    def flush_followers(self, deadline: float | None) -> None:
        """A follower that fails here is reported, and never fails the run."""
        for job in self._followers:
            job.wake()
        for job, follower in self._followers.items():
            for tries_left in reversed(range(_FOLLOWER_FINAL_TRIES)):
                # A round may be under way, and the last one comes after it.
                limit = deadline or time.monotonic() + 2 * follower.timeout + _DRAIN_SECONDS
                try:
                    self._await(job, limit)
                    break
                except Exception as error:
                    if tries_left:
                        job.wake()
                        continue
                    logger.error(
                        "%s FAILED at the end of the run and is out of date: %s. The experiment "
                        "itself is whole at %s; mend the cause and resume it to try again.",
                        follower.label,
                        redact(str(error)).rstrip("."),
                        self.store.label,
                    )

    def close(self, release: bool = True) -> None:
        """Stops all threads. No upload may outlive this: it would crash the interpreter's exit."""
        for job in self._jobs:
            job.stop()
        self._heartbeat.stop(_DRAIN_SECONDS)
        quiet = not any(job.busy for job in self._jobs if job not in self._followers)
        if release and quiet and not isinstance(self.error, LeaseLostError):
            try:
                Lease(self.store, self.lease.driver).release()
            except StorageError as error:
                logger.warning("The next driver must wait out this one's lease. %s", error)
        self.store.health.abandoned = True
        for follower in self._followers.values():
            follower.cancel()
        deadline = time.monotonic() + _DRAIN_SECONDS
        for job in self._jobs:
            job.stop(deadline - time.monotonic())
        if not any(job.busy for job in self._jobs):
            local_files.remove_folder(self._scratch)

    def flush_error(self, cause: BaseException, rescue_folder: Path) -> FlushError:
        """Call after `close`. Keeps on the local disk what storage has not acknowledged."""
        problem = f"The end of this run did not reach {self.store.label}. {redact(str(cause))}"
        try:
            if batch := self._take():
                self.writer.stage(batch.change)
            unsent = list(self.writer.unsent)
            for name, data in unsent:
                local_files.write_file(rescue_folder / name.path, data)
        except (OSError, TuneDurableError) as error:
            return FlushError(f"{problem} No local copy could be kept ({error}); resume it.")
        if self._followers:
            problem += " Mirrors and local checkpoints are out of date too."
        if not unsent:
            return FlushError(
                f"{problem} Nothing is lost, as the journal is complete: resume the experiment, or "
                "run `tune-durable export` on it, to bring Tune's usual files up to date."
            )
        return FlushError(
            f"{problem} The missing commits are in {rescue_folder}. To finish, copy that folder's "
            "content into the experiment's folder (with `cp -r` or `aws s3 cp --recursive`), then "
            "resume the experiment. Without them, a resume goes on from the last stored commit."
        )

    def _patient(self, phase: str) -> RetryingStore:
        return self.store.with_options(math.inf, self.meters[phase])

    def _take(self) -> Batch | None:
        with self._lock:
            batch, self._queued = self._queued, None
        return batch

    def _await(self, job: Job, deadline: float) -> None:
        while not job.wait(min(deadline - time.monotonic(), 0.5)):
            if isinstance(self.error, LeaseLostError):
                raise self.error
            if time.monotonic() >= deadline:
                problem = self.store.health.last_problem or "it is too slow"
                raise StorageError(f"Time ran out while waiting for storage ({problem}).")

    def _commit(self) -> None:
        if isinstance(self.error, LeaseLostError):
            raise self.error
        self.writer.send()  # What a failed round has left.
        if not (batch := self._take()):
            return
        self.meters["queue"].add_round(time.monotonic() - batch.queued_at)
        if batch.change or self.writer.garbage_awaits_commit:
            with self.meters["commit"].round():
                self.writer.commit(batch.change)
            self._janitor.wake()
        sizes = self.writer.moment.file_sizes
        # An edit past the end of the view's copy makes it read the whole file from the journal.
        repairs = {path: Edit(sizes[path] + 1, b"") for path in batch.repairs & sizes.keys()}
        self._view.apply({**batch.change.edits, **repairs}, self._read_files)
        self._view.take_as_they_are(batch.bulky)
        self._view.end_trials(batch.ended_folders)
        self._view.render(batch.rendered)
        if batch.ended_folders or batch.rendered:
            self._publisher.wake()
        if any(k.startswith(records.CHECKPOINT) and v for k, v in batch.change.records.items()):
            for job in self._followers:
                job.wake()
        for path in batch.staged_no_longer:
            local_files.remove_scratch_file(path)
        self.writer.compact_if_due()
        try:
            self.writer.prune()
        except StorageError as error:
            self._complaint("Deleting old journal files")(error)

    def _read_files(self, paths: Collection[str]) -> Mapping[str, bytes]:
        return read_files(self.writer.store, self.writer.moment, paths.__contains__)

    def _publish(self) -> None:
        periodic = time.monotonic() - self._view_refreshed >= self._sync_period
        if periodic:
            self._view_refreshed = time.monotonic()
        with self.meters["view"].round():
            self._view.publish(periodic, self._view_must_be_exact)

    def _delete(self) -> None:
        started = time.monotonic()
        if self.writer.collect_garbage(self._patient("delete")):
            self.meters["delete"].add_round(time.monotonic() - started)

    def _following(self, follower: Follower) -> Callable[[], None]:
        source = self.store.with_options(BRIEF_PATIENCE, self.meters["mirror"])

        def follow() -> None:
            with self.writer.hold(follower.timeout) as moment:
                self.lease.check()
                follower.follow(source, moment)
            if follower.label in self._complaints:
                self._complaints.discard(follower.label)
                logger.warning("%s works again.", follower.label)

        return follow

    def _fail(self, error: Exception) -> None:
        if not isinstance(self.error, LeaseLostError):
            self.error = error

    def _complaint(self, subject: str) -> Callable[[Exception], None]:
        """For work that the run can go on without: one warning, and it is tried again later."""

        def complain(error: Exception) -> None:
            if isinstance(error, LeaseLostError):
                self._fail(error)
            elif subject not in self._complaints and not self.store.health.is_away:
                self._complaints.add(subject)
                problem = redact(str(error)).rstrip(".")
                logger.warning("%s failed, and will be tried again: %s.", subject, problem)

        return complain

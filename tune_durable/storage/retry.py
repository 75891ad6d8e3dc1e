"""One wrapper that retries, meters and explains the requests of any store."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tune_durable.clock import SYSTEM_CLOCK, Clock
from tune_durable.errors import StorageError, StorageFullError, TuneDurableError
from tune_durable.metrics import Meter, PhaseMetrics
from tune_durable.storage.base import Entry, Store, join
from tune_durable.storage.copies import Content, CopySource
from tune_durable.storage.credentials import redact
from tune_durable.storage.faults import Fault, blames_the_key, classify
from tune_durable.storage.health import OUTAGE_AFTER, Health
from tune_durable.storage.parts import Parts, Upload
from tune_durable.storage.streams import BULK_BYTES, ReplacedError, ResumableRead

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

#: Seconds of retries while someone waits for an answer, as at start-up.
BRIEF_RETRY_TIMEOUT = 8.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
# A key that has worked and is now denied may be in the middle of its renewal.
_RENEWAL_GRACE = 10.0
_S3_RIGHTS = {
    "read": ". This takes s3:GetObject, and s3:ListBucket to learn that a file does not exist",
    "list": ". This takes s3:ListBucket",
    "write": ". This takes s3:PutObject",
    "delete": ". This takes s3:DeleteObject",
    "abort the upload of": ". This takes s3:AbortMultipartUpload",
    "list unfinished uploads in": ". This takes s3:ListBucketMultipartUploads",
}


@dataclass
class RetryingStore(Store):
    """Retries passing errors for `retry_timeout` seconds; raises all others as `StorageError`.

    For a transfer, timeout counts from its last progress.
    """

    inner: Store
    retry_timeout: float = BRIEF_RETRY_TIMEOUT
    clock: Clock = SYSTEM_CLOCK
    # Never the global generator: Tune samples from that one.
    jitter: random.Random = field(default_factory=random.Random)
    meter: Meter = field(default_factory=Meter)
    health: Health = field(default_factory=Health)

    def __post_init__(self) -> None:
        self.label = self.inner.label
        self.parts = self.inner.parts and _RetryingParts(self, self.inner.parts)
        self.reads_ranges = self.inner.reads_ranges

    def with_options(self, retry_timeout: float, meter: Meter | None = None) -> "RetryingStore":
        return replace(self, retry_timeout=retry_timeout, meter=meter or self.meter)

    def label_of(self, path: str) -> str:
        return self.inner.label_of(path)

    def get(self, path: str) -> bytes:
        if self.reads_ranges:  # There it costs nothing to be able to go on after a break.
            pieces: list[bytes] = []
            with suppress(ReplacedError):
                self.read(path, ResumableRead(pieces.append))
                return b"".join(pieces)
        return self._try("read", path, lambda: self.inner.get(path), len)

    def get_range(self, path: str, start: int, size: int) -> bytes:
        return self._try("read", path, lambda: self.inner.get_range(path, start, size), len)

    def get_many(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        started = self.clock.monotonic()
        try:
            found = {} if self.health.abandoned else self.inner.get_many(sizes)
        except Exception as error:  # Reading them one by one retries it, or explains it.
            logger.debug("Small files are read one by one: %s", redact(repr(error)))
            return {}
        if found:
            seconds, size = self.clock.monotonic() - started, sum(map(len, found.values()))
            self.meter.add(PhaseMetrics(requests=len(found), request_seconds=seconds, bytes=size))
        return found

    def put(self, path: str, data: bytes) -> None:
        self._try_sending(path, lambda: self.inner.put(path, data), len(data))

    def create(self, path: str, data: bytes) -> bool:
        created = self._try("write", path, lambda: self.inner.create(path, data), is_quick=True)
        # After a lost reply, the file that stops the retry is our own.
        return created or self.get(path) == data

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        return self._try(
            "list", folder, lambda: self.inner.list(folder, recursive), is_quick=not recursive
        )

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self._try("delete", paths[0], lambda: self.inner.delete(paths))

    def delete_folder(self, folder: str) -> None:
        self._try("delete", folder, lambda: self.inner.delete_folder(folder))

    def plan_folder_delete(self, folder: str) -> Callable[[], None]:
        if not self.parts:  # Such a store lists nothing, and the metrics count no request.
            return super().plan_folder_delete(folder)
        delete = self._try("list", folder, lambda: self.inner.plan_folder_delete(folder))
        return lambda: self._try("delete", folder, delete)

    def make_folder(self, folder: str) -> None:
        self._try("create", folder, lambda: self.inner.make_folder(folder))

    def read(self, path: str, cursor: ResumableRead) -> None:
        start = cursor.position

        def moved(_: object = None) -> int:
            return cursor.position - start

        self._try("read", path, lambda: self.inner.read(path, cursor), moved, moved)

    def write(self, path: str, chunks: Callable[[], Iterable[bytes]], like: str = "") -> None:
        moved = 0

        def counted() -> Iterator[bytes]:
            nonlocal moved
            moved = 0
            for chunk in chunks():
                yield chunk
                moved += len(chunk)

        self._try(
            "write",
            path,
            lambda: self.inner.write(path, counted, like),
            lambda _: moved,
            lambda: moved,
        )

    @property
    def can_copy_files(self) -> bool:
        return self.inner.can_copy_files

    def copy_file(self, path: str, content: Content, source: CopySource) -> str | None:
        return self._copy(lambda: self.inner.copy_file(path, content, source), content.size)

    def clear_temporary_files(self, folder: str, spare: str) -> None:
        if not self.parts:  # A store with parts has none, and the metrics count no request.
            self._try("delete", folder, lambda: self.inner.clear_temporary_files(folder, spare))

    def check_root(self) -> None:
        self._try("list", "", self.inner.check_root)

    def _copy(self, copy: Callable[[], str | None], size: int) -> str | None:
        """A copy is not retried: sending its bytes is the surer second attempt."""
        if self.health.abandoned:
            return None
        started = self.clock.monotonic()
        tag = copy()
        self.meter.add_request(self.clock.monotonic() - started, "", 0, copied=size if tag else 0)
        return tag

    def _try_sending(self, path: str, request: Callable[[], Result], size: int) -> Result:
        is_bulk = size > BULK_BYTES
        # A large write shows no progress, so the time until it first fails is not held against it.
        return self._try("write", path, request, lambda _: size, lambda: is_bulk, not is_bulk)

    def _try(
        self,
        verb: str,
        path: str,
        request: Callable[[], Result],
        size_of: Callable[[Result], int] = lambda _: 0,
        progress: Callable[[], int] = lambda: 0,
        is_quick: bool = False,
    ) -> Result:
        first_try, furthest = self.clock.monotonic(), 0
        is_watched = (
            is_quick and self.retry_timeout > BRIEF_RETRY_TIMEOUT and self.clock is SYSTEM_CLOCK
        )
        pause = _FIRST_PAUSE
        in_outage = False
        first_seen: dict[Fault, float] = {}
        try:
            while True:
                if self.health.abandoned:
                    raise StorageError(f"Gave up on {self._name(path)}: the run has ended.")
                started = self.clock.monotonic()
                try:
                    with self.health.expecting_answer(self.label) if is_watched else nullcontext():
                        result = request()
                except TuneDurableError:
                    raise
                except Exception as error:
                    if progress() > furthest:
                        first_try = started = self.clock.monotonic()
                        furthest, pause, first_seen = progress(), _FIRST_PAUSE, {}
                    self._raise_unless_passing(error, verb, path, first_try, first_seen)
                else:
                    break
                wait = pause * self.jitter.uniform(0.5, 1)
                if not in_outage and self.retry_timeout > BRIEF_RETRY_TIMEOUT:
                    until_outage = first_try + OUTAGE_AFTER - self.clock.monotonic()
                    if until_outage <= 0:
                        in_outage = True
                        self.health.begin_outage(self.label, first_try)
                    else:  # A long pause must not carry a whole outage past its warning.
                        wait = min(wait, until_outage + _FIRST_PAUSE)
                self.clock.sleep(wait)
                pause = min(pause * 2, _LONGEST_PAUSE)
                lost = self.clock.monotonic() - started
                self.meter.add(PhaseMetrics(retries=1, retry_seconds=lost))
        finally:
            if in_outage:
                self.health.stop_waiting()
        now = self.clock.monotonic()
        self.health.note_success(self.label, now)
        self.meter.add_request(now - started, path, size_of(result))
        return result

    def _raise_unless_passing(
        self, error: Exception, verb: str, path: str, since: float, first_seen: dict[Fault, float]
    ) -> None:
        fault, now = classify(error), self.clock.monotonic()
        if isinstance(error, FileNotFoundError) and verb == "read" and fault is Fault.PERMANENT:
            raise FileNotFoundError(f"No such file: {self._name(path)}") from None
        retry_timeout = self.retry_timeout if fault is Fault.PASSING else 0.0
        # A worker that starts in the middle of a run has never seen its token work.
        awaits_renewal = fault is Fault.EXPIRED and self.retry_timeout > BRIEF_RETRY_TIMEOUT
        if awaits_renewal or (fault in (Fault.EXPIRED, Fault.DENIED) and self.health.has_worked):
            self.inner.reconnect()
            retry_timeout = self.retry_timeout if fault is Fault.EXPIRED else _RENEWAL_GRACE
        problem = redact(" ".join(str(error).split()).rstrip(".") or type(error).__name__)
        self.health.last_problem = problem
        # Each kind of fault has its own wait: a long outage must not use up a renewal's grace.
        if (
            now - first_seen.setdefault(fault, now) >= retry_timeout
            or now - since >= self.retry_timeout
        ):
            kind = StorageFullError if fault is Fault.FULL else StorageError
            if (
                fault is Fault.DENIED
                and self.label.startswith("s3://")
                and not blames_the_key(error)
            ):
                problem += _S3_RIGHTS.get(verb, "")
            # The client's own error may quote a signed URL, so it stays out of the traceback.
            raise kind(f"Could not {verb} {self._name(path)}: {problem}. {fault.value}") from None

    def _name(self, path: str) -> str:
        return join(self.label, path)


class _RetryingParts(Parts):
    def __init__(self, store: RetryingStore, inner: Parts) -> None:
        self._store, self._inner = store, inner

    @property
    def can_copy(self) -> bool:
        return self._inner.can_copy

    @property
    def wants_equal_parts(self) -> bool:
        return self._inner.wants_equal_parts

    @property
    def is_only_for_copies(self) -> bool:
        return self._inner.is_only_for_copies

    def begin(self, path: str) -> Upload | None:
        return self._store._try("write", path, lambda: self._inner.begin(path), is_quick=True)

    def send(self, upload: Upload, number: int, data: bytes) -> str:
        return self._store._try_sending(
            upload.path, lambda: self._inner.send(upload, number, data), len(data)
        )

    def copy(self, upload: Upload, number: int, data: bytes, source: CopySource) -> str | None:
        return self._store._copy(lambda: self._inner.copy(upload, number, data, source), len(data))

    def finish(self, upload: Upload, tags: Sequence[str], size: int = 0) -> str | None:
        self._store.meter.add(PhaseMetrics(largest={upload.path: size}))
        return self._store._try("write", upload.path, lambda: self._inner.finish(upload, tags))

    def abort(self, upload: Upload) -> None:
        # Tidying up must not wait out the very outage that made the upload fail.
        brief = self._store.with_options(min(self._store.retry_timeout, BRIEF_RETRY_TIMEOUT))
        brief._try("abort the upload of", upload.path, lambda: self._inner.abort(upload))

    def unfinished(self) -> Sequence[Upload]:
        return self._store._try("list unfinished uploads in", "", self._inner.unfinished)

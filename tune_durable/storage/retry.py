"""One wrapper that retries, meters and explains the requests of any store."""

import logging
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from tune_durable.clock import SYSTEM_CLOCK, Clock
from tune_durable.errors import StorageError, StorageFullError, TuneDurableError
from tune_durable.figures import Meter, PhaseFigures
from tune_durable.storage.base import Entry, Store, join
from tune_durable.storage.credentials import redact
from tune_durable.storage.faults import Fault, classify

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

#: Seconds of retries while someone waits for an answer, as at start-up.
BRIEF_PATIENCE = 8.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_OUTAGE_AFTER = 5.0
# A key that has worked and is now denied may be in the middle of its renewal.
_RENEWAL_GRACE = 10.0


class Health:
    """What all users of one store know about it, so that an outage is reported once."""

    def __init__(self) -> None:
        self.has_worked = False
        #: Set to make every waiting request give up.
        self.abandoned = False
        self.last_problem = ""
        self.had_outage = False
        self._lock = threading.Lock()
        self._waiting = 0
        self._away_since: float | None = None

    @property
    def is_away(self) -> bool:
        return self._away_since is not None

    def begin_outage(self, label: str, since: float) -> None:
        with self._lock:
            self._waiting += 1
            if self._away_since is not None:
                return
            self._away_since, self.had_outage = since, True
        logger.warning(
            "Storage at %s is not answering (%s). The work goes on, and is stored once it is back.",
            label,
            self.last_problem,
        )

    def stop_waiting(self) -> None:
        with self._lock:
            self._waiting -= 1

    def note_success(self, label: str, now: float) -> None:
        """Only a success ends an outage, and only once no request is still kept waiting."""
        with self._lock:
            self.has_worked = True
            if self._waiting or self._away_since is None:
                return
            seconds, self._away_since = now - self._away_since, None
        logger.warning("Storage at %s is back after %.0f s.", label, seconds)


@dataclass
class RetryingStore(Store):
    """Retries passing errors for `patience` seconds; raises all others as `StorageError`."""

    inner: Store
    patience: float = BRIEF_PATIENCE
    clock: Clock = SYSTEM_CLOCK
    # Never the global generator: Tune samples from that one.
    jitter: random.Random = field(default_factory=random.Random)
    meter: Meter = field(default_factory=Meter)
    health: Health = field(default_factory=Health)

    def __post_init__(self) -> None:
        self.label = self.inner.label

    def with_options(self, patience: float, meter: Meter | None = None) -> "RetryingStore":
        return replace(self, patience=patience, meter=meter or self.meter)

    def get(self, path: str) -> bytes:
        return self._try("read", path, lambda: self.inner.get(path), len)

    def put(self, path: str, data: bytes) -> None:
        self._try("write", path, lambda: self.inner.put(path, data), lambda _: len(data))

    def create(self, path: str, data: bytes) -> bool:
        created = self._try("write", path, lambda: self.inner.create(path, data))
        # After a lost reply, the file that stops the retry is our own.
        return created or self.get(path) == data

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        return self._try("list", folder, lambda: self.inner.list(folder, recursive))

    def delete(self, paths: Sequence[str]) -> None:
        if paths:
            self._try("delete", paths[0], lambda: self.inner.delete(paths))

    def delete_folder(self, folder: str) -> None:
        self._try("delete", folder, lambda: self.inner.delete_folder(folder))

    def make_folder(self, folder: str) -> None:
        self._try("create", folder, lambda: self.inner.make_folder(folder))

    def upload(self, source: Path, path: str) -> None:
        size = source.stat().st_size
        self._try("write", path, lambda: self.inner.upload(source, path), lambda _: size)

    def download(self, path: str, target: Path) -> None:
        self._try(
            "read", path, lambda: self.inner.download(path, target), lambda _: target.stat().st_size
        )

    def check_root(self) -> None:
        self._try("list", "", self.inner.check_root)

    def _try(
        self,
        verb: str,
        path: str,
        request: Callable[[], Result],
        size_of: Callable[[Result], int] = lambda _: 0,
    ) -> Result:
        first_try = self.clock.monotonic()
        pause = _FIRST_PAUSE
        in_outage = False
        first_seen: dict[Fault, float] = {}
        try:
            while True:
                if self.health.abandoned:
                    raise StorageError(f"Gave up on {self._name(path)}: the run has ended.")
                started = self.clock.monotonic()
                try:
                    result = request()
                except TuneDurableError:
                    raise
                except Exception as error:
                    self._raise_unless_passing(error, verb, path, first_try, first_seen)
                else:
                    break
                wait = pause * self.jitter.uniform(0.5, 1)
                if not in_outage and self.patience > BRIEF_PATIENCE:
                    until_outage = first_try + _OUTAGE_AFTER - self.clock.monotonic()
                    if until_outage <= 0:
                        in_outage = True
                        self.health.begin_outage(self.label, first_try)
                    else:  # A long pause must not carry a whole outage past its warning.
                        wait = min(wait, until_outage + _FIRST_PAUSE)
                self.clock.sleep(wait)
                pause = min(pause * 2, _LONGEST_PAUSE)
                lost = self.clock.monotonic() - started
                self.meter.add(PhaseFigures(retries=1, retry_seconds=lost))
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
        patience = self.patience if fault is Fault.PASSING else 0.0
        # A worker that starts in the middle of a run has never seen its token work.
        awaits_renewal = fault is Fault.EXPIRED and self.patience > BRIEF_PATIENCE
        if awaits_renewal or (fault in (Fault.EXPIRED, Fault.DENIED) and self.health.has_worked):
            self.inner.reconnect()
            patience = self.patience if fault is Fault.EXPIRED else _RENEWAL_GRACE
        problem = redact(" ".join(str(error).split()).rstrip(".") or type(error).__name__)
        self.health.last_problem = problem
        # Each kind of fault has its own wait: a long outage must not use up a renewal's grace.
        if now - first_seen.setdefault(fault, now) >= patience or now - since >= self.patience:
            kind = StorageFullError if fault is Fault.FULL else StorageError
            # The client's own error may quote a signed URL, so it stays out of the traceback.
            raise kind(f"Could not {verb} {self._name(path)}: {problem}. {fault.value}") from None

    def _name(self, path: str) -> str:
        return join(self.label, path)

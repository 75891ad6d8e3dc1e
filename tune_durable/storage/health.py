"""What all users of one store know about it, so that an outage is reported once."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

OUTAGE_AFTER = 5.0
_LOOK_EVERY = 0.25


class Health:
    def __init__(self) -> None:
        self.has_worked = False
        self.last_problem = ""
        self.had_outage = False
        self._lock = threading.Lock()
        self._abandoned = threading.Event()
        self._waiting = 0
        self._away_since: float | None = None
        self._last_success = -math.inf
        #: When each request that should be answered at once was made.
        self._unanswered: dict[object, float] = {}
        self._watcher: threading.Thread | None = None

    @property
    def is_away(self) -> bool:
        return self._away_since is not None

    @property
    def abandoned(self) -> bool:
        """Set to make every waiting request give up."""
        return self._abandoned.is_set()

    @abandoned.setter
    def abandoned(self, value: bool) -> None:
        if value:
            self._abandoned.set()
            if watcher := self._watcher:
                watcher.join(_LOOK_EVERY)

    def begin_outage(self, label: str, since: float) -> None:
        with self._lock:
            self._waiting += 1
        self._warn(label, since)

    def stop_waiting(self) -> None:
        with self._lock:
            self._waiting -= 1

    def note_success(self, label: str, now: float) -> None:
        """Only a success ends an outage, and only once no request is still kept waiting."""
        with self._lock:
            self.has_worked, self._last_success = True, now
            if self._waiting or self._away_since is None:
                return
            seconds, self._away_since = now - self._away_since, None
        logger.warning("Storage at %s is back after %.0f s.", label, seconds)

    @contextmanager
    def expecting_answer(self, label: str) -> Iterator[None]:
        """Reports a store that says nothing at all, long before the request's timeout would."""
        request = object()
        with self._lock:
            self._unanswered[request] = time.monotonic()
            if not self._watcher:
                watcher = threading.Thread(
                    target=self._watch, args=(label,), name="tune-durable-watch", daemon=True
                )
                watcher.start()
                self._watcher = watcher
        try:
            yield
        finally:
            with self._lock:
                del self._unanswered[request]

    def _watch(self, label: str) -> None:
        # Counted in looks, so that a process which was itself frozen does not blame the store.
        silent_looks, silent_since = 0, 0.0
        while not self._abandoned.wait(_LOOK_EVERY):
            with self._lock:
                if not self._unanswered:
                    self._watcher = None
                    return
                since = max(min(self._unanswered.values()), self._last_success)
            silent_looks, silent_since = silent_looks + 1 if since == silent_since else 1, since
            if silent_looks * _LOOK_EVERY >= OUTAGE_AFTER and not self.is_away:
                self.last_problem = f"no reply for {OUTAGE_AFTER:.0f} s"
                self._warn(label, since)

    def _warn(self, label: str, since: float) -> None:
        with self._lock:
            if self._away_since is not None:
                return
            self._away_since, self.had_outage = since, True
        logger.warning(
            "Storage at %s is not answering (%s). The work goes on, and is stored once it is back.",
            label,
            self.last_problem,
        )

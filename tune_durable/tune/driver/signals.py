"""Lets a run store its state before SIGTERM or SIGINT take their usual course."""

import inspect
import os
import signal
import threading
from types import FrameType
from typing import Any

from tune_durable.tune import compat

#: If the control loop is stuck for this long, the signal goes on without a flush.
_LOOP_PATIENCE = 5.0


def _is_rays_interrupt_handler(handler: Any) -> bool:
    return getattr(handler, "__globals__", None) is vars(compat.tune_module)


class Signals:
    """A handler can run in the middle of anything, so ours only note that they did."""

    def __init__(self) -> None:
        self.termination_requested = False
        self._interrupted = False
        self._previous: dict[int, Any] = {}
        self._before_ray: Any = None
        self._watchdog: threading.Timer | None = None

    def catch(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
            self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_termination)
        # Tune has replaced the user's handler by one that ends the loop, and never puts it back.
        if _is_rays_interrupt_handler(rays := signal.getsignal(signal.SIGINT)):
            self._before_ray = inspect.getclosurevars(rays).nonlocals.get("original_handler", rays)  # type: ignore[arg-type]
            self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_interrupt)

    @property
    def termination_is_fatal(self) -> bool:
        """Whether passing it on ends the process on the spot, with no chance to clean up."""
        return bool(self._previous.get(signal.SIGTERM) == signal.SIG_DFL)

    def pass_on_termination(self, frame: FrameType | None = None) -> None:
        self.termination_requested = False
        if self._watchdog:
            self._watchdog.cancel()
        previous = self._previous[signal.SIGTERM]
        if callable(previous):
            previous(signal.SIGTERM, frame)
        else:
            signal.signal(signal.SIGTERM, previous)
            signal.raise_signal(signal.SIGTERM)

    def begin_flush(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()

    def put_back(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._on_termination:
            signal.signal(signal.SIGTERM, self._previous[signal.SIGTERM])
        if signal.getsignal(signal.SIGINT) == self._on_interrupt:
            signal.signal(signal.SIGINT, self._before_ray)

    def pass_on_rest(self) -> None:
        """After the last flush: gives the user's handlers the signals that they have not seen."""
        interrupted, self._interrupted = self._interrupted, False
        theirs = self._before_ray
        is_users = theirs is not signal.default_int_handler and not _is_rays_interrupt_handler(
            theirs
        )
        if interrupted and callable(theirs) and is_users:
            theirs(signal.SIGINT, None)
        if self.termination_requested:
            self.pass_on_termination()

    def _on_termination(self, number: int, frame: FrameType | None) -> None:
        if self.termination_requested:
            self.pass_on_termination(frame)
            return
        self.termination_requested = True
        self._watchdog = threading.Timer(_LOOP_PATIENCE, os.kill, (os.getpid(), signal.SIGTERM))
        self._watchdog.daemon = True
        self._watchdog.start()

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True
        self._previous[signal.SIGINT](number, frame)

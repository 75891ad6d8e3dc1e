"""The state beside the trials: searcher, scheduler, stopper, callbacks and random generators."""

import hashlib
import logging
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
from ray.tune.callback import CallbackList

from tune_durable.figures import Meter, PhaseFigures
from tune_durable.journal import records
from tune_durable.journal.moment import Moment
from tune_durable.tune.pickling import Binding
from tune_durable.tune.searcher import SEARCHER, SearcherState

logger = logging.getLogger(__name__)

SCHEDULER, STOPPER, CALLBACKS, RANDOM, CONTROLLER = (
    records.PICKLE + name for name in ("scheduler", "stopper", "callbacks", "random", "controller")
)
_CONSEQUENCES = {
    SEARCHER: "a resume finishes the trials that exist and suggests no more",
    SCHEDULER: "a resume starts it blank, as plain Ray does",
    STOPPER: "a resume starts it blank",
    CALLBACKS: "a resume starts them blank",
}


def _get_state(thing: Any) -> Any:
    return thing.__getstate__() if hasattr(thing, "__getstate__") else vars(thing)


def _set_state(thing: Any, state: Any) -> None:
    """In place, so that the script's own reference, and its current code, stay in use."""
    if state and hasattr(thing, "__setstate__"):
        thing.__setstate__(state)
    elif state:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in {**(attributes or {}), **slots}.items():
            object.__setattr__(thing, name, value)


def callback_files(state: Any, binding: Binding, session: str) -> dict[str, bytes]:
    name = CallbackList.CKPT_FILE_TMPL.format(session)
    return {name: binding.dumps(state, for_view=True)} if state else {}


def stored_stopper(stored: Mapping[str, bytes], binding: Binding) -> dict[str, Any]:
    """Like `Parts.view_stopper`, from records alone."""
    if STOPPER not in stored:
        return {}
    binding.named["stopper"] = None
    stopper = object.__new__(binding.loads(binding.loads(stored[STOPPER])[2]))
    binding.named["stopper"] = stopper
    _set_state(stopper, binding.loads(stored[STOPPER])[1])
    return {"_stopper": stopper}


class Parts:
    def __init__(self, controller: Any, binding: Binding, scratch: Path, meter: Meter) -> None:
        self._controller, self._binding, self._meter = controller, binding, meter
        self.searcher = SearcherState(controller._search_alg, binding, scratch)
        #: The checkpoints that the scheduler referred to at the last capture.
        self.scheduler_checkpoints: set[str] = set()
        #: The parts whose last capture failed, each with the order of the first trial that its
        #: stored record, if it has one, does not know.
        self.unpicklable: dict[str, int] = {}
        self._next_order = 0
        self._warned: set[str] = set()
        self._digests: dict[str, bytes] = {}
        self._classes: dict[str, bytes] = {}
        self.track(controller)

    def track(self, controller: Any) -> None:
        self._objects = {SCHEDULER: controller._scheduler_alg, STOPPER: controller._stopper}
        self._binding.named.update(scheduler=controller._scheduler_alg, stopper=controller._stopper)

    def capture(
        self, controller_state: dict[str, Any], next_order: int, into: dict[str, bytes | None]
    ) -> None:
        """Adds the records that differ from the last capture's. One that fails keeps its last."""
        dumps = self._binding.dumps
        captures: dict[str, Callable[[], Mapping[str, bytes]]] = {
            SEARCHER: self.searcher.capture,
            SCHEDULER: self._capture_scheduler,
            STOPPER: lambda: self._capture_object(STOPPER),
            CALLBACKS: lambda: {CALLBACKS: dumps(self._controller._callbacks.get_state())},
            RANDOM: lambda: {RANDOM: dumps((random.getstate(), numpy.random.get_state()))},
            CONTROLLER: lambda: {
                CONTROLLER: dumps({**controller_state, "behind": self.unpicklable})
            },
        }
        for part, capture in captures.items():
            started = time.monotonic()
            try:
                stored = capture()
            except Exception as error:
                if part not in _CONSEQUENCES:
                    raise
                self._give_up(part, error)
                continue
            self.unpicklable.pop(part, None)
            name = f"the {part.removeprefix(records.PICKLE)}{' state' if part == RANDOM else ''}"
            size = sum(map(len, stored.values()))
            self._meter.add(
                PhaseFigures(largest={name: size}, slowest={name: time.monotonic() - started})
            )
            for key, data in stored.items():
                digest = hashlib.sha256(data).digest()
                if self._digests.get(key) != digest:
                    self._digests[key], into[key] = digest, data
        self._next_order = next_order

    def _capture_scheduler(self) -> dict[str, bytes]:
        self._binding.checkpoints = set()
        stored = self._capture_object(SCHEDULER)
        self.scheduler_checkpoints, self._binding.checkpoints = self._binding.checkpoints, set()
        return stored

    def _capture_object(self, part: str) -> dict[str, bytes]:
        thing = self._objects[part]
        # The class is for `export` alone, so it is pickled apart and a resume does not load it.
        if part not in self._classes:
            self._classes[part] = self._binding.dumps(type(thing)) if part == STOPPER else b""
        stored = (type(thing).__name__, _get_state(thing), self._classes[part])
        return {part: self._binding.dumps(stored)}

    def _give_up(self, part: str, error: Exception) -> None:
        self.unpicklable.setdefault(part, self._next_order)
        if part not in self._warned:
            self._warned.add(part)
            logger.warning(
                "The %s cannot be pickled (%s: %s). The run goes on, but for as long as that "
                "lasts, %s. To keep that state, leave the offending attribute out in __getstate__.",
                part.removeprefix(records.PICKLE),
                type(error).__name__,
                error,
                "a resume finds its last good state"
                if part in self._digests and part != SCHEDULER
                else _CONSEQUENCES[part],
            )

    def view_files(self, session: str) -> dict[str, bytes]:
        """The searcher's and the callbacks' state, in the files that plain Ray looks for."""
        files = {}
        try:
            if SEARCHER not in self.unpicklable:
                files = self.searcher.view_files(session)
        except Exception as error:
            self._give_up(SEARCHER, error)
        if CALLBACKS not in self.unpicklable:
            files |= callback_files(self._controller._callbacks.get_state(), self._binding, session)
        return files

    def view_stopper(self) -> dict[str, Any]:
        return {} if STOPPER in self.unpicklable else {"_stopper": self._objects[STOPPER]}

    def continue_from(self, moment: Moment, behind: dict[str, int], next_order: int) -> None:
        """What is stored stays as it is until a capture has something newer."""
        self.scheduler_checkpoints = records.read_scheduler_checkpoints(moment)
        self.unpicklable, self._next_order = dict(behind), next_order
        for part in _CONSEQUENCES.keys() & moment.records.keys():
            self._digests[part] = hashlib.sha256(moment.records[part]).digest()

    def restore_searcher(self, stored: Mapping[str, bytes]) -> None:
        if SEARCHER in stored:
            self.searcher.restore(stored)
        else:
            logger.warning("The searcher was not stored, so %s.", _CONSEQUENCES[SEARCHER])
            self._controller._search_alg.set_finished()

    def restore_object(self, part: str, stored: Mapping[str, bytes]) -> bool:
        """Whether the scheduler or the stopper now has its stored state."""
        if part not in stored:
            return False
        thing = self._objects[part]
        kind, state, _ = self._binding.loads(stored[part])
        if kind != type(thing).__name__:
            logger.warning(
                "The experiment ran with a %s; the %s that it is now given starts blank.",
                kind,
                type(thing).__name__,
            )
            return False
        _set_state(thing, state)
        return True

    def restore_callbacks(self, stored: Mapping[str, bytes]) -> None:
        if CALLBACKS in stored and (state := self._binding.loads(stored[CALLBACKS])):
            self._controller._callbacks.set_state(state)

    def load_random(self, stored: Mapping[str, bytes]) -> None:
        self._stored_random = self._binding.loads(stored[RANDOM])

    def restore_random(self) -> None:
        of_python, of_numpy = self._stored_random
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)

"""Carries an edit of `stop` or `time_budget_s` into the search's stopper."""

import copy
from collections.abc import Callable
from typing import Any

from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.model import history
from tune_durable.tune.rules import script as s
from tune_durable.tune.rules.edits import Verdict
from tune_durable.tune.state import replay, stoppers
from tune_durable.tune.state.parts import SearchParts


class StopperEdits:
    """Make it before the stored state is loaded, which overwrites the script's stopper."""

    def __init__(self, parts: SearchParts, verdict: Verdict, base: ExperimentState | None) -> None:
        self._parts, self._verdict, self._base = parts, verdict, base
        self._given = parts.search.stopper
        self._given_attributes = dict(vars(self._given))

    def apply(self, rows: Callable[[], replay.Rows]) -> tuple[set[Any], bool]:
        """Returns the trials that a new stopper ends, and whether the whole search is over."""
        settings = self._verdict.settings
        if settings & {s.STOPPER, s.TIME_BUDGET}:
            self._parts.use_stopper(self._edited())
        stop, timeout = stoppers.split(self._parts.search.stopper)
        is_replayed = stop and s.STOPPER in settings
        stopped = replay.to_stopper(stop, rows()) if is_replayed else set()
        is_over = (timeout and timeout._budget <= 0) or (is_replayed and stop.stop_all())
        return stopped, bool(is_over and self._verdict.edits)

    def _edited(self) -> Any:
        """The half that is edited is the script's, and the other stays as it was stored."""
        stop, timeout = stoppers.split(copy.copy(self._parts.search.stopper))
        vars(self._given).clear()
        vars(self._given).update(self._given_attributes)
        new_stop, new_timeout = stoppers.split(self._given)
        if s.TIME_BUDGET in self._verdict.settings:
            if new_timeout:
                new_timeout._budget = new_timeout._timeout_seconds - self._time_used(timeout)
            timeout = new_timeout
        return stoppers.join(new_stop if s.STOPPER in self._verdict.settings else stop, timeout)

    def _time_used(self, timeout: Any) -> float:
        if timeout:
            return float(timeout._timeout_seconds - timeout._budget)
        return history.seconds_with_a_driver(self._base) if self._base else 0.0

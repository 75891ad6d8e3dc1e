"""Renders `experiment_state-*.json` as plain Ray reads it: Ray's classes only, and no keys."""

import io
import json
import pickle
from collections import deque
from collections.abc import Iterable
from typing import Any

from ray import cloudpickle
from ray.tune.experiment import Trial

from tune_durable.journal import frame, layout
from tune_durable.transfer.view import Render
from tune_durable.tune import compat
from tune_durable.tune.pickling import Binding


class StateFile:
    """Keeps each trial's part, compressed, so that a refresh encodes only those that changed."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._parts: dict[str, tuple[int, bytes]] = {}
        self._encoder = json.JSONEncoder(default=self._pickled)

    def __contains__(self, trial: Any) -> bool:
        return trial.trial_id in self._parts

    @property
    def size(self) -> int:
        return sum(size for size, _ in self._parts.values())

    def update(self, trial: Any) -> None:
        # `Trial.__getstate__` would pickle some fields with a pickler that keeps credentials.
        state = {**vars(trial), "_state_json": None, "_default_result_or_future": None}
        del state["temporary_state"], state["run_metadata"]
        for name in Trial._nonjson_fields:
            state[name] = self._pickled(state.get(name))["value"]
        metadata = {k: v for k, v in vars(trial.run_metadata).items() if k != "_cached_json"}
        metadata["metric_n_steps"] = _pickled_windows(trial.metric_n_steps)
        part = json.dumps([self._encoder.encode(state), self._encoder.encode(metadata)]).encode()
        self._parts[trial.trial_id] = (len(part), frame.compress(part))

    def render(
        self, trials: Iterable[Any], runner_data: dict[str, Any], lags: bool = False
    ) -> Render:
        """The joining is left for the thread that uploads it. One that `lags` says so."""
        parts = [self._parts[trial.trial_id] for trial in trials]
        rest = {"runner_data": runner_data, "stats": {"start_time": runner_data["_start_time"]}}
        ending = self._encoder.encode(rest).encode().removeprefix(b"{")
        opening = layout.UNFINISHED_STATE if lags else b"{"

        def join() -> bytes:
            joined = b", ".join(frame.decompress(packed, size) for size, packed in parts)
            return b'%b"trial_data": [%b], %b' % (opening, joined, ending)

        return join

    def _pickled(self, value: Any) -> dict[str, str]:
        if value is None:
            return _fallback(pickle.dumps(None))
        return _fallback(self._binding.dumps_or_text(value, for_view=True))


def _pickled_windows(windows: dict[str, Any]) -> dict[str, str]:
    """One pickle for all of a trial's deques; Ray makes one for each, and reads both alike."""
    buffer = io.BytesIO()
    _WindowPickler(buffer, protocol=4).dump(windows)
    return _fallback(buffer.getvalue())


class _WindowPickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        # A deque's own reduction searches its class for slots each time.
        if type(value) is deque:
            return deque, (tuple(value), value.maxlen)
        return super().reducer_override(value)


def _fallback(data: bytes) -> dict[str, str]:
    return {"_type": compat.PICKLE_FALLBACK, "value": data.hex()}

"""Compares the settings of a script that is run again with those that its experiment keeps."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

#: By a name that the user knows, a text that changes when the setting does.
Settings = dict[str, str]

_CHECKPOINTING = (
    "num_to_keep",
    "checkpoint_score_attribute",
    "checkpoint_score_order",
    "checkpoint_frequency",
    "checkpoint_at_end",
)
_DEEPEST = 5


def changed(stored: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """A setting that only one side knows was not recorded, and proves no change."""
    return [name for name in given if stored.get(name, given[name]) != given[name]]


def of_trials(stop: Any, checkpointing: Any, max_failures: int, log_to_file: Any) -> Settings:
    """Those that each trial carries with it."""
    values = {name: getattr(checkpointing, name) or None for name in _CHECKPOINTING}
    values.update(stop=stop or {}, max_failures=max_failures, log_to_file=list(log_to_file or ()))
    return of_values(values)


def of_object(role: str, thing: Any) -> Settings:
    """The attributes of a scheduler, searcher or stopper that its constructor has names for."""
    kind = type(thing)
    given = {"fn"}.union(*(_parameters(each.__init__) for each in kind.__mro__[:-1]))  # type: ignore[misc]
    return {
        f"the {role}'s {name.strip('_')}": repr(_outline(value, kind.__module__))
        for name, value in getattr(thing, "__dict__", {}).items()
        if name.strip("_") in given
    }


def of_values(values: Mapping[str, Any]) -> Settings:
    return {name: repr(_outline(value, "")) for name, value in values.items()}


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _outline(value: Any, module: str, levels: int = _DEEPEST) -> Any:
    """Plain data, the same in every process. Objects from outside `module` count by their kind."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, types.FunctionType):
        return value.__name__, _outline(value.__code__.co_consts, module, levels)
    if levels and isinstance(value, list | tuple):
        return [_outline(each, module, levels - 1) for each in value]
    if levels and isinstance(value, Mapping):
        return sorted((str(k), repr(_outline(v, module, levels - 1))) for k, v in value.items())
    if levels and type(value).__module__.startswith((module or "ray.tune", "ray.tune")):
        return _outline(getattr(value, "__dict__", None), module, levels - 1)
    return str(value) if type(value).__module__ == "datetime" else type(value).__name__

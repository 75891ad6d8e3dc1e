"""Compares the search space of a script with the one that its experiment began with."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ray.tune.search.sample import Domain

from tune_durable.errors import ResumeError
from tune_durable.storage.credentials import redact
from tune_durable.tune import compat

logger = logging.getLogger(__name__)

KeyPath = tuple[Any, ...]
#: For each key: "grid", "distribution", "object" or "constant", and what tells two of them apart.
Space = dict[KeyPath, tuple[str, Any]]

_PATH = re.compile(r"/|~|\.\.?[/\\]|\\\\|[A-Za-z]:[/\\]|[A-Za-z][A-Za-z0-9+.-]+://")
_PLACEHOLDERS = (compat.RefResolver.TOKEN, compat.FunctionResolver.TOKEN)


def describe(config: Any) -> Space:
    """`config` is as Tune holds it, with placeholders for all but primitive values."""
    return dict(_leaves(config, ()))


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, tuple[str, Any]]]:
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        yield path, ("grid", _outline(list(value["grid_search"])))
    elif isinstance(value, Domain):
        yield path, ("distribution", _outline(value))
    elif isinstance(value, tuple) and len(value) == 2 and value[0] in _PLACEHOLDERS:
        yield path, ("object" if value[0] == _PLACEHOLDERS[0] else "distribution", value[0])
    elif isinstance(value, Mapping) and (value or not path):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list | tuple):
        inner = dict(pair for i, each in enumerate(value) for pair in _leaves(each, (*path, i)))
        if all(kind == "constant" for kind, _ in inner.values()):
            yield path, ("constant", value)
        else:
            yield from inner.items()
    else:
        yield path, ("constant", value)


def _outline(value: Any) -> Any:
    """A domain or a sampler as plain data."""
    if isinstance(value, Mapping):
        return {key: _outline(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(inner) for inner in value]
    if type(value).__module__ == Domain.__module__:
        return {type(value).__name__.strip("_"): _outline(vars(value))}
    return value.item() if hasattr(value, "item") else value


def _is_path(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_path, value))
    return isinstance(value, str) and bool(
        _PATH.match(value) or (os.sep in value and os.path.exists(value))
    )


def _name(path: KeyPath) -> str:
    return repr("/".join(map(str, path)))


def _differs(old: Any, new: Any) -> bool:
    return bool(old != new) and repr(old) != repr(new)  # NaN is not equal to itself.


def check_unchanged(stored: Space, given: Space, label: str) -> None:
    problems = [f"{_name(path)} was removed" for path in stored if path not in given]
    for path, (kind, value) in given.items():
        if path not in stored:
            problems.append(f"{_name(path)} is new")
        elif kind != stored[path][0] and {kind, stored[path][0]} - {"constant", "object"}:
            problems.append(f"{_name(path)} was a {stored[path][0]} and is now a {kind}")
        elif kind in ("grid", "distribution") and _differs(stored[path][1], value):
            problems.append(f"the {kind} of {_name(path)} has changed")
    if problems:
        raise ResumeError(
            f"The search space is not that of the experiment at {label}: {'; '.join(problems)}. "
            "Change it back to continue that experiment, or choose another `name` for a new one."
        )


def moved_paths(stored: Space, given: Space) -> dict[KeyPath, Any]:
    """The constants that take their new value. Warns of each changed constant."""
    moved = {}
    for path, (kind, new) in given.items():
        old_kind, old = stored[path]
        if kind != "constant" or old_kind != "constant" or not _differs(old, new):
            continue
        if _is_path(new) and (_is_path(old) or isinstance(old, str)):
            moved[path], outcome = new, "It is a path, so trials use the new value."
        else:
            outcome = "The experiment keeps the stored value; choose another `name` to change it."
        logger.warning(
            redact(f"The constant {_name(path)} changed from {old!r} to {new!r}. {outcome}")
        )
    return moved


def value_at(config: Any, path: KeyPath) -> Any:
    for key in path:
        config = config[key]
    return config


def with_value(config: Any, path: KeyPath, value: Any) -> Any:
    """A copy of `config` with one value replaced, if it has that key."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(config, dict) and key in config:
        return {**config, key: with_value(config[key], rest, value)}
    if isinstance(config, list | tuple) and isinstance(key, int) and key < len(config):
        return type(config)(
            [*config[:key], with_value(config[key], rest, value), *config[key + 1 :]]
        )
    return config


def refresh_objects(trial: Any, resolvers: Mapping[KeyPath, list[Any]]) -> None:
    """Gives a resumed trial this process's datasets and object references.

    Ray rebuilds the whole config instead, which redraws `sample_from` and undoes PBT's changes.
    """
    by_hash = {each.hash: each for group in resolvers.values() for each in group}
    perturbed = "@perturbed" in trial.experiment_tag
    unresolved = getattr(trial, compat.UNRESOLVED_CONFIG)
    for path, (kind, _) in describe(unresolved).items():
        resolver = by_hash.get(value_at(unresolved, path)[1]) if kind == "object" else None
        if resolver and not (perturbed and len(resolvers.get(path, ())) > 1):
            trial.config = with_value(trial.config, path, resolver.resolve())

"""Compares the search space of a script with the one that its experiment began with."""

import enum
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
from ray.tune.search.sample import Domain

from tune_durable.errors import ResumeError
from tune_durable.storage.credentials import redact
from tune_durable.tune import compat
from tune_durable.tune.placeholders import (
    KeyPath,
    Resolvers,
    count_options,
    is_placeholder,
    name_of,
)

logger = logging.getLogger(__name__)

#: For each key, its kind (grid, distribution, object, value, constant) and what it is compared by.
Space = dict[KeyPath, tuple[str, Any]]

_PATH = re.compile(r"/|~|\.\.?[/\\]|\\\\|[A-Za-z]:[/\\]|[A-Za-z][A-Za-z0-9+.-]+://")
_INTERCHANGEABLE = ({"constant", "value"}, {"object", "value"})
# What decides a distribution. Its other attributes come and go with Ray's versions.
_PARAMETERS = ("lower", "upper", "categories", "func", "sampler", "q", "mean", "sd")


def describe(config: Any, resolvers: Resolvers | None = None) -> Space:
    """`config` is as Tune holds it, with placeholders for all but primitive values."""
    groups = (resolvers or {}).values()
    objects = {
        r.hash: r.resolve() for rs in groups for r in rs if isinstance(r, compat.RefResolver)
    }
    return dict(_leaves(config, (), objects))


def _is_value(thing: Any) -> bool:
    """Tune takes these for objects, though to a user they are hyperparameters like any other."""
    return isinstance(thing, numpy.generic | enum.Enum)


def _leaves(
    value: Any, path: KeyPath, objects: Mapping[str, Any]
) -> Iterator[tuple[KeyPath, tuple[str, Any]]]:
    if isinstance(value, Mapping) and list(value) == ["grid_search"]:
        yield path, ("grid", _outline(list(value["grid_search"]), objects))
    elif isinstance(value, Domain):
        yield path, ("distribution", _outline(value, objects))
    elif is_placeholder(value) and _is_value(objects.get(value[1])):
        yield path, ("value", objects[value[1]])
    elif is_placeholder(value):
        yield path, ("object" if value[0] == compat.RefResolver.TOKEN else "distribution", value[0])
    elif isinstance(value, Mapping) and (value or not path):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key), objects)
    elif isinstance(value, list | tuple):
        inner = dict(
            pair for i, each in enumerate(value) for pair in _leaves(each, (*path, i), objects)
        )
        if all(kind == "constant" for kind, _ in inner.values()):
            yield path, ("constant", value)
        else:
            yield from inner.items()
    else:
        yield path, ("constant", value)


def _outline(value: Any, objects: Mapping[str, Any]) -> Any:
    """A domain or a sampler as plain data. Of an object, only its kind or name can be compared."""
    if is_placeholder(value):
        value = objects.get(value[1])
        if not isinstance(value, numpy.generic):
            return (
                str(value) if _is_value(value) else getattr(value, "__name__", type(value).__name__)
            )
    if isinstance(value, Mapping):
        return {key: _outline(inner, objects) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(inner, objects) for inner in value]
    if type(value).__module__ == Domain.__module__:
        parameters = {name: vars(value)[name] for name in _PARAMETERS if name in vars(value)}
        return {type(value).__name__.strip("_"): _outline(parameters, objects)}
    return value.item() if hasattr(value, "item") else value


def _is_path(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_path, value))
    return isinstance(value, str) and bool(
        _PATH.match(value) or (os.sep in value and os.path.exists(value))
    )


def _a(kind: str) -> str:
    return "an object" if kind == "object" else f"a {kind}"


def _differs(old: Any, new: Any) -> bool:
    return bool(old != new) and repr(old) != repr(new)  # NaN is not equal to itself.


def check_unchanged(stored: Space, given: Space, label: str) -> None:
    problems = [f"{name_of(path)} was removed" for path in stored if path not in given]
    for path, (kind, value) in given.items():
        if path not in stored:
            problems.append(f"{name_of(path)} is new")
        elif kind != stored[path][0] and {kind, stored[path][0]} not in _INTERCHANGEABLE:
            problems.append(f"{name_of(path)} was {_a(stored[path][0])} and is now {_a(kind)}")
        elif kind in ("grid", "distribution") and _differs(stored[path][1], value):
            problems.append(f"the {kind} of {name_of(path)} has changed")
    if problems:
        raise ResumeError(
            f"The search space is not that of the experiment at {label}: {'; '.join(problems)}. "
            "Change it back to continue that experiment, or choose another `name` for a new one."
        )


def changed_keys(stored: Space, given: Space) -> list[str]:
    paths = [*given, *(path for path in stored if path not in given)]
    return [name_of(path) for path in paths if _differs(stored.get(path), given.get(path))]


def overrides(stored: Space, given: Space, earlier: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """What trials must be given in place of what Tune would give. Warns of changed constants."""
    found = dict(earlier)
    for path, (kind, new) in given.items():
        old_kind, old = stored[path][0], earlier.get(path, stored[path][1])
        if {kind, old_kind} == {"constant", "value"}:
            found[path] = old  # Only one of the two has a placeholder.
        if {kind, old_kind} - {"constant", "value"} or not _differs(old, new):
            continue
        if _is_path(new) and (_is_path(old) or isinstance(old, str)):
            found[path], outcome = new, "It is a path, so trials use the new value."
        else:
            outcome = "The experiment keeps the stored value; choose another `name` to change it."
            if old_kind == "value":  # Tune would fetch it from the new search space.
                found[path] = old
        logger.warning(
            redact(f"The constant {name_of(path)} changed from {old!r} to {new!r}. {outcome}")
        )
    return found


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


def refresh_objects(trial: Any, resolvers: Resolvers) -> None:
    """Gives a resumed trial this process's datasets and object references.

    Ray rebuilds the whole config instead, which redraws `sample_from` and undoes PBT's changes.
    """
    by_hash = {each.hash: each for group in resolvers.values() for each in group}
    perturbed = "@perturbed" in trial.experiment_tag
    unresolved = getattr(trial, compat.UNRESOLVED_CONFIG)
    for path, (kind, _) in describe(unresolved, resolvers).items():
        resolver = by_hash.get(value_at(unresolved, path)[1]) if kind == "object" else None
        if isinstance(resolver, compat.RefResolver) and not (
            perturbed and count_options(resolvers, path) > 1
        ):
            trial.config = with_value(trial.config, path, resolver.resolve())

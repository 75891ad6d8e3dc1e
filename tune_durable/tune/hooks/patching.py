"""Replaces attributes of Ray, and puts them back."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

#: From the attribute that is there to the one that takes its place.
Replace = Callable[[Any], Any]
#: Each is an owner, the name of its attribute, and what becomes of that.
Hooks = Iterator[tuple[Any, str, Replace]]

lock = threading.RLock()
_ABSENT = object()
_applied: set[Callable[[], Hooks]] = set()
_originals: list[tuple[Any, str, Any]] = []


def around(hook: Callable[..., Any]) -> Replace:
    """Replaces a function by one that calls `hook(original, ...)`."""

    def replace(original: Any) -> Any:
        is_wrapped = isinstance(original, classmethod | staticmethod)
        function = original.__func__ if is_wrapped else original

        @functools.wraps(function)
        def hooked(*arguments: Any, **keywords: Any) -> Any:
            return hook(function, *arguments, **keywords)

        return type(original)(hooked) if is_wrapped else hooked

    return replace


def apply(hooks: Callable[[], Hooks]) -> None:
    """Applying the same list again does nothing."""
    with lock:
        if hooks in _applied:
            return
        _applied.add(hooks)
        for owner, name, replace in hooks():
            _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, replace(inspect.getattr_static(owner, name, None)))


def undo_all() -> None:
    with lock:
        _applied.clear()
        while _originals:
            owner, name, original = _originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

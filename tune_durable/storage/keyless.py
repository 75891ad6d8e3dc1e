"""Pickles a filesystem without its credentials. What it writes names nothing of this package."""

from collections.abc import Callable
from typing import Any

import fsspec
import pyarrow.fs

from tune_durable.storage import filesystems


def is_filesystem(kind: Any) -> bool:
    return issubclass(kind, pyarrow.fs.FileSystem | fsspec.AbstractFileSystem)


class Keyless:
    """Stands in for a filesystem, under any pickler."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def __reduce__(self) -> Any:
        build, arguments = filesystems.keyless(self._filesystem)
        if build is pyarrow.fs.PyFileSystem:
            wrapped = Keyless(filesystems.fsspec_inside(self._filesystem))
            return build, (_Call(pyarrow.fs.FSSpecHandler, wrapped),)
        return build, tuple(Keyless(a) if is_filesystem(type(a)) else a for a in arguments)


class _Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = (function, arguments)

    def __reduce__(self) -> Any:
        return self._recipe

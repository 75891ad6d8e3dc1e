"""Copies that share their blocks on disk until one of them is written to: XFS, Btrfs, ZFS."""

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from tune_durable.storage import local_files

if sys.platform == "linux":
    import fcntl

_FICLONE = 0x40049409


def _clone(source: Path, target: IO[bytes]) -> bool:
    """Whatever the reason for a failure, writing the bytes is the remedy, or will name it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), local_files.open_file(source) as original:
            fcntl.ioctl(target, _FICLONE, original.fileno())
            return True
    return False


def clone_or_copy(source: Path, target: Path) -> None:
    with local_files.open_file(target, "wb") as file:
        if _clone(source, file):
            return
    local_files.copy_file(source, target)


def write_like(target: Path, chunks: Iterable[bytes], like: Path | None) -> None:
    """Writes a new file, which shares with `like` each chunk that is seen to be equal there."""
    with local_files.open_file(target, "wb") as file:
        if not like or not _clone(like, file):
            file.writelines(chunks)
            return
        with local_files.open_file(target) as clone:
            size = 0
            for chunk in chunks:
                clone.seek(size)
                if clone.read(len(chunk)) != chunk:
                    file.seek(size)
                    file.write(chunk)
                size += len(chunk)
        file.truncate(size)

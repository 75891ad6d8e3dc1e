"""A checkpoint copied aside on the local disk, where it waits for its upload."""

import contextlib
import errno
import secrets
import shutil
import socket
import zlib
from pathlib import Path

import filelock

from tune_durable.storage import local_files
from tune_durable.storage.reflinks import clone_or_copy
from tune_durable.transfer.folders import scan_local


def _prefix() -> str:
    # A lock on a shared mount proves nothing about another host.
    return f"tune_durable-aside-{zlib.crc32(socket.gethostname().encode()):08x}-"


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{folder}.lock", timeout=0, thread_local=False)


class CopyAside:
    """Reflinks or copies, never hard links: trainables rewrite their files in place.

    A lock beside the folder is held while its process lives. Raises OSError if there is no room.
    """

    def __init__(self, source: Path, scratch: Path) -> None:
        entries = list(scan_local(source))
        local_files.make_folder(scratch)
        free = local_files.patiently(lambda: shutil.disk_usage(scratch)).free
        # The trainable needs as much again for its next checkpoint.
        if free < 2 * sum(entry.size for entry in entries):
            raise OSError(errno.ENOSPC, "too little space is left")
        self.path = scratch / (_prefix() + secrets.token_hex(8))
        self._lock = _lock_of(self.path)
        self._lock.acquire()
        try:
            local_files.make_folder(self.path)
            for entry in entries:
                if entry.is_folder:
                    local_files.make_folder(self.path / entry.path)
                else:
                    clone_or_copy(source / entry.path, self.path / entry.path)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        _remove(self.path, self._lock)


def remove_orphans(scratch: Path) -> None:
    """Removes the copies of processes that were killed."""
    for entry in local_files.list_folder(scratch) if local_files.exists(scratch) else ():
        if entry.name.startswith(_prefix()) and not entry.name.endswith(".lock"):
            lock = _lock_of(Path(entry.path))
            with contextlib.suppress(OSError):  # Its process lives, or is another user's.
                lock.acquire()
                _remove(Path(entry.path), lock)


def _remove(folder: Path, lock: filelock.BaseFileLock) -> None:
    try:
        local_files.remove_folder(folder)
    finally:
        lock.release()
    local_files.remove_scratch_file(Path(lock.lock_file))

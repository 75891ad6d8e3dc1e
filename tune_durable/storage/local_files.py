"""Local writes that are atomic, guarded by a lock, and outlast a passing `PermissionError`."""

import errno
import logging
import os
import secrets
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import filelock

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

TEMPORARY_PREFIX = ".tune_durable-tmp-"
#: How long a virus scanner, an indexer or a viewer may hold a file before we report it.
DENIAL_PATIENCE = 10.0
_LOCK_PATIENCE = 1.0
_LOCK_STRIPES = 256
_CANNOT_RENAME = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV}
_CANNOT_SYNC = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EACCES, errno.EBADF}


def patiently(action: Callable[[], Result]) -> Result:
    """Retries on `PermissionError`: Windows and some mounts report a file in use so."""
    deadline = time.monotonic() + DENIAL_PATIENCE
    pause = 0.005
    while True:
        try:
            return action()
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 2, 0.25)


@contextmanager
def guarded(path: Path) -> Iterator[None]:
    """Keeps this machine's threads and processes from colliding on `path`.

    The locks lie in the temporary folder, since shared mounts do not honour them. Safety rests on
    atomic writes, so a lock that cannot be had (its holder may be frozen) is not waited for.
    """
    user = os.getuid() if hasattr(os, "getuid") else "user"
    folder = Path(tempfile.gettempdir(), f"tune_durable-locks-{user}")
    stripe = zlib.crc32(os.fsencode(os.path.normcase(os.path.abspath(path)))) % _LOCK_STRIPES
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            lock = filelock.FileLock(folder / f"{stripe}.lock")
            stack.enter_context(lock.acquire(_LOCK_PATIENCE, poll_interval=0.002))
        except (OSError, NotImplementedError) as error:
            logger.debug("Going on without the lock for %s: %s", path, error)
        yield


def _under_lock(path: Path, action: Callable[[], Result]) -> Result:
    def attempt() -> Result:
        with guarded(path):
            return action()

    return patiently(attempt)


def read_file(path: Path) -> bytes:
    return _under_lock(path, path.read_bytes)


def remove_file(path: Path) -> None:
    _under_lock(path, lambda: path.unlink(missing_ok=True))


def remove_folder(path: Path) -> None:
    def attempt() -> None:
        try:
            if path.is_symlink():  # What it points to is not ours to delete.
                path.unlink()
            else:
                shutil.rmtree(path)
        except FileNotFoundError:
            if path.exists():  # Someone else removed a file in it under our hands.
                shutil.rmtree(path)

    patiently(attempt)


def write_file(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_tail(path: Path, offset: int, data: bytes) -> None:
    """Cuts a scratch file at `offset` and appends `data`. It has one owner, so needs no lock."""

    def attempt() -> None:
        with open(path, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)
            file.truncate()

    path.parent.mkdir(parents=True, exist_ok=True)
    patiently(attempt)


def remove_scratch_file(path: Path) -> None:
    patiently(lambda: path.unlink(missing_ok=True))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to fill, which then takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(6))
    try:
        yield temporary
        patiently(lambda: _sync(temporary, os.O_RDWR))
        _under_lock(path, lambda: _replace(temporary, path))
    except BaseException:
        patiently(lambda: temporary.unlink(missing_ok=True))
        raise
    if os.name == "posix":
        _sync(path.parent, os.O_RDONLY)


def _replace(temporary: Path, path: Path) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        # Some mounts cannot rename. Writing over the old bytes at least never leaves it empty.
        with temporary.open("rb") as source, path.open("r+b" if path.exists() else "wb") as target:
            shutil.copyfileobj(source, target)
            target.truncate()
        _sync(path, os.O_RDWR)
        temporary.unlink()


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)

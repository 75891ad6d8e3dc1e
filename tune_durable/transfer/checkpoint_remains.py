"""What a killed write leaves: parts in a bucket, a temporary file in a folder. Both take room."""

import logging
import os
import re
import secrets
import zlib
from collections.abc import Sequence
from pathlib import Path

import psutil

from tune_durable.errors import StorageError
from tune_durable.journal.holder import THIS_MACHINE
from tune_durable.journal.names import ROOT
from tune_durable.storage import local_files
from tune_durable.storage.base import Store
from tune_durable.storage.parts import Upload
from tune_durable.threads import parallel_map

logger = logging.getLogger(__name__)


def unfinished_uploads(store: Store) -> Sequence[Upload]:
    """Those under the store's root, a live writer's included. None on a store without parts."""
    return store.parts.unfinished() if store.parts else []


def abort_uploads(store: Store, uploads: Sequence[Upload]) -> None:
    """For the holder of the lease, with a list taken before its own workers began to upload."""
    if parts := store.parts:
        parallel_map(parts.abort, uploads)


def abort_abandoned(store: Store) -> None:
    """For the holder of the lease, while none of its own workers uploads. It ends no run."""
    try:
        abort_uploads(store, unfinished_uploads(store))
        store.clear_temporary_files("", spare=ROOT)
    except StorageError as error:
        logger.warning("Parts of interrupted uploads may remain in storage. %s", error)


def transit_folder(parent: Path) -> Path:
    """A new name for a checkpoint on its way into `parent`. It tells which process uses it."""
    return parent / f"{_transit_prefix()}{os.getpid()}-{secrets.token_hex(4)}"


def remove_abandoned_transit(parent: Path) -> None:
    """Other drivers may share `parent`, so only what provably dead processes left is removed."""
    for entry in local_files.list_folder(parent):
        found = re.fullmatch(rf"{re.escape(_transit_prefix())}(\d{{1,9}})-\w+", entry.name)
        if found and not psutil.pid_exists(int(found[1])):
            local_files.remove_folder(Path(entry.path))


def _transit_prefix() -> str:
    return f"{local_files.TEMPORARY_PREFIX}{zlib.crc32(THIS_MACHINE.process_table().encode()):x}-"

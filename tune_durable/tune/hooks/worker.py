"""The hooks that a worker needs. A driver has them too.

Every actor imports this before its first step, so it imports nothing of the driver's.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tune_durable.checkpoints.transfer import Manifest, check_checkpoint
from tune_durable.storage import local_files
from tune_durable.storage.location import Location
from tune_durable.tune import compat, pickling
from tune_durable.tune.hooks import patching
from tune_durable.tune.hooks.patching import Hooks, around
from tune_durable.tune.worker.context import DurableStorage, owner_of, rebuild
from tune_durable.tune.worker.reports import MESSAGE, Ticket


def hooks() -> Hooks:
    # Credentials are kept out of pickles.
    yield compat.StorageContext, "__reduce_ex__", around(reduce_storage)
    # Workers check what they restore, and wait for absent storage and for their own uploads.
    for name in "as_directory", "get_metadata", "set_metadata":
        yield compat.Checkpoint, name, around(once_stored)
    yield compat.checkpoint_module, "_download_from_fs_path", around(download_checkpoint)
    yield compat.trainable_module, "_exists_at_fs_path", around(checkpoint_exists)
    # A trial finds its files on a reused actor too.
    yield compat.TrainSession, "reset", around(keep_trial_dir)
    # Our messages appear with Tune's, at its level.
    yield logging.getLogger("tune_durable"), "parent", lambda _: logging.getLogger("ray.tune")


def receive(plain_class: Any, state: dict[str, Any], driver: tuple[int, str] | None) -> Any:
    """What a storage context unpickles to in another process."""
    if driver:
        patching.apply(hooks)
    return rebuild(plain_class, state, driver)


def reduce_storage(original: Callable[..., Any], storage: Any, protocol: int) -> Any:
    return pickling.reduce_for_storage(storage) or original(storage, protocol)


def keep_trial_dir(original: Callable[..., None], session: Any, *given: Any, **named: Any) -> None:
    """On a reused actor, Ray's `get_trial_dir()` would be a folder that the driver never stores."""
    original(session, *given, **named)
    storage, info = session.storage, session.trial_info
    is_durable = isinstance(storage, DurableStorage) and storage.trial_dir_name and info
    is_elsewhere = is_durable and info.logdir == storage.trial_working_directory
    if is_elsewhere and local_files.exists(storage.trial_driver_staging_path):
        info.logdir = storage.trial_driver_staging_path


def download_checkpoint(
    original: Callable[..., None], fs: Any, fs_path: str, local_path: str, **options: Any
) -> None:
    if owner := owner_of(fs, fs_path):
        storage, folder = owner
        storage.uploader.download(folder, Path(local_path))
    else:
        original(fs=fs, fs_path=fs_path, local_path=local_path, **options)


def checkpoint_exists(original: Callable[..., bool], fs: Any, fs_path: str) -> bool:
    """Ray asks this as a trial is restored, which makes it the place to refuse a damaged one."""
    restore = compat.calling_frame("restore", compat.trainable_module)
    sent = restore and getattr(restore.f_locals["checkpoint"], MESSAGE, None)
    if not restore or not (owner := owner_of(fs, fs_path)):
        if isinstance(sent, tuple):  # PBT has brought it from another experiment of this run.
            place = Location(fs, fs_path)
            check_checkpoint(place.parent.open(), Manifest(place.name, *sent))
        return original(fs, fs_path)
    uploader, folder = owner[0].uploader, owner[1]
    uploader.await_uploads()
    try:
        uploader.check(Manifest(folder, *sent) if isinstance(sent, tuple) else Manifest(folder))
    except FileNotFoundError:
        return False
    return True


def once_stored(original: Callable[..., Any], checkpoint: Any, *given: Any, **named: Any) -> Any:
    """For a trainable that reads a checkpoint which it has only just reported."""
    is_uploading = isinstance(getattr(checkpoint, MESSAGE, None), Ticket)
    if is_uploading and (owner := owner_of(checkpoint.filesystem, checkpoint.path)):
        owner[0].uploader.await_uploads()
    return original(checkpoint, *given, **named)

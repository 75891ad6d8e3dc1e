"""The storage context of a durable experiment, on the driver and on its workers."""

import contextlib
import copy
import functools
import math
import os
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, SupportsIndex

from ray import cloudpickle
from ray.tune import Trainable
from ray.tune.trainable import FunctionTrainable

from tune_durable.errors import UnsafePathError
from tune_durable.figures import Meter
from tune_durable.journal.lease import Lease
from tune_durable.journal.names import Driver
from tune_durable.journal.records import checkpoint_index
from tune_durable.storage import local_files
from tune_durable.storage.location import Location, locate
from tune_durable.threads import parallel_map
from tune_durable.transfer.upload_marks import UploadMark
from tune_durable.tune import compat, pickling
from tune_durable.tune.config import DurableSyncConfig, plain_config
from tune_durable.tune.syncer import DurableSyncer

#: A worker checks the lease while it uploads, so a replaced one can store this many more.
UPLOADS_IN_FLIGHT = 2
#: The attribute by which a worker tells the driver a checkpoint's files and what they cost.
UPLOAD_REPORT = "_durable_upload"
_CHECK_STAYS_FRESH = 5.0
_OUR_FIELDS = ("config", "driver", "on_change", "staging_suffix", "has_run", "log_files")

#: When this process last found each driver's claim to be the newest.
_checked_at: dict[Driver | None, float] = {}
#: The contexts of the trials that run in this process.
_on_this_worker: "weakref.WeakSet[DurableStorage]" = weakref.WeakSet()


class DurableStorage(compat.StorageContext):
    """Writes nothing until a driver holds the lease."""

    plain_class: Any = compat.StorageContext
    config: DurableSyncConfig | None = None
    driver: Driver | None = None
    #: Called with a trial whenever Tune changes it.
    on_change: Callable[[Any], None] | None = None
    #: Two drivers on one cluster must not share a staging folder.
    staging_suffix = ""
    #: Whether an earlier worker may have stored files of this trial.
    has_run = False
    #: Where in its working directory the trial's output goes, under `log_to_file`.
    log_files: tuple[str | None, ...] = ()

    @staticmethod
    def create(
        plain_class: Any,
        config: DurableSyncConfig,
        storage_path: Any,
        experiment_dir_name: str,
        storage_filesystem: Any = None,
        **_: Any,
    ) -> "DurableStorage":
        root = locate(storage_path, storage_filesystem)
        storage = _durable_class(plain_class)(
            storage_path=root.path,
            experiment_dir_name=experiment_dir_name,
            sync_config=plain_config(config),
            storage_filesystem=root.filesystem,
        )
        storage.custom_fs_provided = storage_filesystem is not None
        return DurableStorage.of(storage, config)

    @staticmethod
    def at(location: Location, config: DurableSyncConfig) -> "DurableStorage":
        parent = location.parent
        return DurableStorage.create(
            compat.StorageContext, config, parent.path or "/", location.name, parent.filesystem
        )

    @staticmethod
    def of(storage: Any, config: DurableSyncConfig) -> "DurableStorage":
        """A durable copy of any storage context."""
        durable = _with_state(getattr(storage, "plain_class", type(storage)), vars(storage))
        durable.config, durable.sync_config = config, plain_config(config)
        durable.syncer = DurableSyncer(
            storage.storage_filesystem, config.sync_period, config.sync_timeout
        )
        return durable

    @property
    def location(self) -> Location:
        return Location(self.storage_filesystem, self.experiment_fs_path)

    @property
    def experiment_driver_staging_path(self) -> str:
        return f"{super().experiment_driver_staging_path}{self.staging_suffix}"

    def for_trial(
        self, folder: str | None, checkpoint_index: int, like: Any = None
    ) -> "DurableStorage":
        """`like` is the trial's own context, whose class may be a user's."""
        own = getattr(like, "plain_class", type(like))
        storage = _with_state(
            own if issubclass(own, self.plain_class) else self.plain_class, self.__dict__
        )
        storage.trial_dir_name, storage.current_checkpoint_index = folder, checkpoint_index
        return storage

    def plain_form(self, filesystem: Any) -> tuple[Any, dict[str, Any]]:
        """The class and the state of the context that plain Ray would have here."""
        state = {name: value for name, value in vars(self).items() if name not in _OUR_FIELDS}
        state["storage_filesystem"] = filesystem
        state["syncer"] = compat.FilesystemSyncer(
            storage_filesystem=filesystem,
            sync_period=self.sync_config.sync_period,
            sync_timeout=self.sync_config.sync_timeout,
        )
        return self.plain_class, state

    def __copy__(self) -> "DurableStorage":
        return _with_state(self.plain_class, self.__dict__)

    def __deepcopy__(self, memo: object) -> "DurableStorage":
        return copy.copy(self)  # Tune copies its spec for each trial; a client need not follow.

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if recipe := pickling.reduce_for_storage(self):
            return recipe
        driver = self.driver and tuple(self.driver)
        plain_class, state = self.plain_form(self.storage_filesystem)
        # A function's `get_trial_dir()` is its folder in the driver's staging.
        state.update(
            staging_suffix=self.staging_suffix, has_run=self.has_run, log_files=self.log_files
        )
        return _Arrival(), (plain_class, state, driver)

    def _create_validation_file(self) -> None:
        """The driver's claim serves instead."""

    def _check_validation_file(self) -> None:
        if self.driver:
            Lease(self.syncer.store(self.experiment_fs_path), self.driver).check()
            _checked_at[self.driver] = time.monotonic()

    def _update_checkpoint_index(self, metrics: dict[str, Any]) -> None:
        # The driver does not hear of the checkpoints that a class Trainable saves by itself.
        if self.has_run and self in _on_this_worker and calling_methods()[0]:
            self.has_run = False
            stored = self.syncer.store(self.experiment_fs_path).list(self.trial_dir_name)
            numbers = [checkpoint_index(entry.path) for entry in stored]
            self.current_checkpoint_index: int = max([self.current_checkpoint_index, *numbers])
        super()._update_checkpoint_index(metrics)

    def continue_log_files(self) -> None:
        """On another machine they would begin anew, and then replace the stored ones."""
        store = self.syncer.store(self.experiment_fs_path)
        for name in {name for name in self.log_files if name and not os.path.isabs(name)}:
            path = Path(self.trial_working_directory, name)
            with contextlib.suppress(FileNotFoundError, UnsafePathError):
                stored = store.get(f"{self.trial_dir_name}/{Path(name).as_posix()}")
                local = local_files.read_scratch_file(path) if local_files.exists(path) else b""
                if not local.startswith(stored):
                    lines = zip(local.splitlines(True), stored.splitlines(True), strict=False)
                    shared = sum(len(a) for a, _ in takewhile(lambda two: two[0] == two[1], lines))
                    local_files.write_tail(path, 0, stored + local[shared:])

    def persist_current_checkpoint(self, checkpoint: Any) -> Any:
        if checkpoint.filesystem.type_name == "local" and not os.path.isdir(checkpoint.path):
            raise FileNotFoundError(f"The checkpoint {checkpoint.path} is not a folder.")
        folder = f"{self.trial_dir_name}/{self.checkpoint_dir_name}"
        meter = Meter()
        with meter.round(), checkpoint.as_directory() as source:
            step = step_saved_for_tune()
            store = self.syncer.store(self.experiment_fs_path)
            steps: list[Callable[[], Any]] = [
                self._check_validation_file,
                lambda: step is None or store.put(UploadMark(folder, step).path, b""),
                lambda: self.syncer.upload_checkpoint(
                    source, self.experiment_fs_path, folder, meter
                ),
            ]
            # Soon after the last check, neither this one nor the mark holds the trial up.
            overlap = (
                time.monotonic() - _checked_at.get(self.driver, -math.inf) < _CHECK_STAYS_FRESH
            )
            overlap &= self.storage_filesystem.type_name != "local"
            *_, files = parallel_map(lambda each: each(), steps, width=3 if overlap else 1)
        stored = type(checkpoint)(filesystem=self.storage_filesystem, path=self.checkpoint_fs_path)
        setattr(stored, UPLOAD_REPORT, {"files": files, "figures": meter.to_json()})
        return stored


def calling_methods() -> tuple[list[str], Any]:
    """The running methods of a class Trainable, outermost first, and any running trainable."""
    methods: list[str] = []
    trainable = None
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainable):
            trainable = frame.f_locals["self"]
            if hasattr(trainable, code.co_name) and not isinstance(trainable, FunctionTrainable):
                methods.insert(0, code.co_name)
    return methods, trainable


def step_saved_for_tune() -> int | None:
    """The step whose checkpoint is being saved, or None if the trainable saves it for itself."""
    methods, trainable = calling_methods()
    if not methods:  # A function, which is reporting its next step.
        return int(trainable.iteration) + 1 if trainable else 0
    is_tunes_call = methods[0] == "save" and threading.current_thread() is threading.main_thread()
    return int(trainable.iteration) if is_tunes_call else None


@functools.cache
def _durable_class(plain_class: Any) -> Any:
    """Keeps a user's own subclass of the storage context in effect."""
    if plain_class is compat.StorageContext:
        return DurableStorage
    return type(plain_class.__name__, (DurableStorage, plain_class), {"plain_class": plain_class})


def _with_state(plain_class: Any, state: dict[str, Any]) -> DurableStorage:
    storage: DurableStorage = object.__new__(_durable_class(plain_class))
    storage.__dict__.update(state)
    return storage


# Connections outlive a trial, since actors are reused.
_stores_by_driver: dict[Driver, dict[str, Any]] = {}


def arrive(plain_class: Any, state: dict[str, Any], driver: tuple[int, str] | None) -> Any:
    """Rebuilds a context in another process."""
    from tune_durable.tune import hooks

    storage = _with_state(plain_class, state)
    settings = storage.sync_config
    storage.syncer = DurableSyncer(
        storage.storage_filesystem, settings.sync_period, settings.sync_timeout
    )
    if driver:
        storage.driver = Driver(*driver)
        storage.syncer._stores = _stores_by_driver.setdefault(storage.driver, {})
        storage.syncer.trial_dir = storage.trial_dir_name and storage.trial_fs_path
        _on_this_worker.add(storage)
        hooks.arm()
        if storage.trial_dir_name and storage.storage_filesystem.type_name == "local":
            # Callbacks expect `trial.path` by the first result, long before the view makes it.
            # If it cannot be made, the first checkpoint says why.
            with contextlib.suppress(OSError):
                local_files.patiently(Path(storage.trial_fs_path).mkdir)
        if storage.has_run and settings.sync_artifacts:
            storage.continue_log_files()
    return storage


@functools.cache
def _arrival_by_value() -> bytes:
    def arrive_if_installed(plain_class: Any, state: dict[str, Any], driver: Any) -> Any:
        import importlib.util
        import logging

        if importlib.util.find_spec("tune_durable"):
            context = importlib.import_module("tune_durable.tune.context")
            return context.arrive(plain_class, state, driver)
        logging.getLogger("ray.tune").warning(
            "tune_durable is not installed on this worker, so its checkpoints are uploaded as "
            "plain Ray does: slowly, without retry and unfenced. Install it on every node, or add "
            "it to the job's runtime_env."
        )

        def staging_path(self: Any) -> str:
            return f"{plain_class.experiment_driver_staging_path.fget(self)}{self.staging_suffix}"

        members = {"experiment_driver_staging_path": property(staging_path)}
        storage: Any = object.__new__(type(plain_class.__name__, (plain_class,), members))
        vars(storage).update(state)
        return storage

    return bytes(cloudpickle.dumps(arrive_if_installed))


class _Arrival:
    """Pickles as a function that needs no import of ours, for workers without the package."""

    def __call__(self, *arguments: Any) -> Any:
        return arrive(*arguments)

    def __reduce__(self) -> Any:
        return pickle.loads, (_arrival_by_value(),)


def _owner_of(filesystem: Any, path: str) -> tuple[DurableStorage, str] | None:
    for storage in list(_on_this_worker):
        if folder := pickling.Binding(storage.location).relative(filesystem, path):
            return storage, folder
    return None


def download_checkpoint(
    original: Callable[..., None], fs: Any, fs_path: str, local_path: str, **options: Any
) -> None:
    if owner := _owner_of(fs, fs_path):
        storage, folder = owner
        storage.syncer.download_checkpoint(storage.experiment_fs_path, folder, local_path)
    else:
        original(fs=fs, fs_path=fs_path, local_path=local_path, **options)


def checkpoint_exists(original: Callable[..., bool], fs: Any, fs_path: str) -> bool:
    """Waits out an outage, where Ray's own check would fail the trial."""
    owner = _owner_of(fs, fs_path)
    if owner and owner[0].syncer.store(owner[0].experiment_fs_path).list(owner[1]):
        return True
    return original(fs, fs_path)

"""The storage context of a durable experiment, on the driver and on its workers."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, SupportsIndex

import ray

from tune_durable.journal.checkpoint_paths import checkpoint_number
from tune_durable.journal.names import Driver
from tune_durable.model.multi_experiment import Siblings
from tune_durable.model.multi_experiment_store import MultiExperimentStore
from tune_durable.storage import local_files
from tune_durable.storage.location import Location, locate
from tune_durable.storage.retry import RetryingStore
from tune_durable.tune import compat, pickling
from tune_durable.tune.config import Config, plain_config
from tune_durable.tune.pickling import PickleContext
from tune_durable.tune.rules.train_records import TrainRecords
from tune_durable.tune.worker import waits
from tune_durable.tune.worker.context_transport import Arrival
from tune_durable.tune.worker.reports import MESSAGE
from tune_durable.tune.worker.saver import current_saver
from tune_durable.tune.worker.syncer import DurableSyncer
from tune_durable.tune.worker.uploader import CheckpointUploader

#: Of our attributes, those that a worker gets. `get_trial_dir()` lies in the driver's staging.
_FOR_WORKERS = (
    "staging_suffix",
    "has_run",
    "background",
    "first_name",
    "stall_timeout",
    "actor_id",
    "train_records",
)
_OUR_FIELDS = ("config", "driver", "on_change", "uploader", "siblings", *_FOR_WORKERS)
#: Ray Train builds the callbacks that this variable names, for each trainer that starts.
_TRAIN_CALLBACKS = "RAY_TRAIN_CALLBACKS"
_TRAIN_CALLBACK = "tune_durable.tune.integrations.ray_train.entry.DurableTrain"

#: The contexts of the trials that run in this process, in the order in which they came.
_on_this_worker: "weakref.WeakKeyDictionary[DurableStorage, None]" = weakref.WeakKeyDictionary()


class DurableStorage(compat.StorageContext):
    """Writes nothing until a driver holds the lease."""

    plain_class: Any = compat.StorageContext
    config: Config | None = None
    driver: Driver | None = None
    #: Called with a trial whenever Tune changes it.
    on_change: Callable[[Any], None] | None = None
    #: Two drivers on one cluster must not share a staging folder.
    staging_suffix = ""
    #: Whether an earlier worker may have stored files of this trial.
    has_run = False
    background = False
    stall_timeout: float | None = None
    #: Of its trial's actor, once it has arrived there. Set only under `stall_timeout`.
    actor_id: str | None = None
    siblings: Siblings | None = None
    train_records: TrainRecords | None = None
    #: For a trial that lies in a sibling, the name of the experiment that holds the journal.
    first_name: str | None = None

    @staticmethod
    def create(
        plain_class: Any,
        config: Config,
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
    def of(storage: Any, config: Config) -> "DurableStorage":
        """A durable copy of any storage context."""
        durable = _with_state(getattr(storage, "plain_class", type(storage)), vars(storage))
        durable.config, durable.sync_config = config, plain_config(config)
        durable.background, durable.stall_timeout = config.background_uploads, config.stall_timeout
        durable.syncer = DurableSyncer(
            storage.storage_filesystem, config.sync_period, config.sync_timeout
        )
        return durable

    @property
    def location(self) -> Location:
        """Of the folder that holds the journal."""
        return Location(self.storage_filesystem, self._of_first().experiment_fs_path)

    @property
    def store(self) -> RetryingStore:
        store: RetryingStore = self.syncer.store(self.location.path)
        if not (self.first_name and self.siblings):
            return store
        own = self.syncer.store(self.experiment_fs_path).inner
        return replace(
            store, inner=MultiExperimentStore(store.inner, lambda _: own, self.siblings, False)
        )

    @functools.cached_property
    def uploader(self) -> CheckpointUploader:
        return CheckpointUploader(self.store, self.driver, self.scratch_parent)

    @property
    def scratch_parent(self) -> Path:
        """On the disk of staging, and above Ray's session, so that a new cluster finds it too."""
        own = Path(self._get_session_path())
        sessions = (each.parent for each in own.parents if each.name == "artifacts")
        return next((each.parent for each in sessions if os.access(each.parent, os.W_OK)), own)

    @property
    def experiment_driver_staging_path(self) -> str:
        plain = super(DurableStorage, self._of_first()).experiment_driver_staging_path
        return f"{plain}{self.staging_suffix}"

    def _of_first(self) -> "DurableStorage":
        if not self.first_name:
            return self
        (first := copy.copy(self)).lie_in(None)
        return first

    def sibling_of(self, other: Any) -> str | None:
        """The sibling that another context, of any kind, has been made for."""
        name = other and PurePosixPath(other.experiment_dir_name).name
        return name if self.siblings and name in self.siblings.names else None

    def lie_in(self, sibling: str | None) -> None:
        self.experiment_dir_name: str = self.first_name or self.experiment_dir_name
        self.first_name = self.experiment_dir_name if sibling else None
        if sibling:
            self.experiment_dir_name = str(
                PurePosixPath(self.experiment_dir_name).with_name(sibling)
            )

    def take_folder(self, folder: str | None) -> None:
        self.trial_dir_name: Any = folder
        if folder and self.first_name and self.siblings:
            self.siblings.place(folder, PurePosixPath(self.experiment_dir_name).name)

    def for_trial(
        self,
        folder: str | None,
        checkpoint_number: int,
        like: Any = None,
        sibling: str | None = None,
    ) -> "DurableStorage":
        """`like` is the trial's own context, whose class may be a user's.

        `sibling` counts for a trial that has no folder yet.
        """
        own = getattr(like, "plain_class", type(like))
        storage = _with_state(
            own if issubclass(own, self.plain_class) else self.plain_class, self.__dict__
        )
        storage.trial_dir_name, storage.current_checkpoint_index = folder, checkpoint_number
        if siblings := self.siblings:
            wanted = sibling if sibling in siblings.names else None
            storage.lie_in(siblings.places.get(folder) if folder else wanted)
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
        state.update({name: getattr(self, name) for name in _FOR_WORKERS})
        return Arrival(), (plain_class, state, driver)

    def _create_validation_file(self) -> None:
        """The driver's claim serves instead."""

    def _check_validation_file(self) -> None:
        """Each upload looks for that claim."""

    def _update_checkpoint_index(self, metrics: dict[str, Any]) -> None:
        # The driver does not hear of the checkpoints that a class Trainable saves by itself.
        if self.has_run and self in _on_this_worker and current_saver().is_class:
            self.has_run = False
            with waits.waiting():
                stored = self.store.list(self.trial_dir_name)
            numbers = [checkpoint_number(entry.path) for entry in stored]
            self.current_checkpoint_index: int = max([self.current_checkpoint_index, *numbers])
        super()._update_checkpoint_index(metrics)

    @waits.waiting()
    def persist_current_checkpoint(self, checkpoint: Any) -> Any:
        if checkpoint.filesystem.type_name == "local" and not Path(checkpoint.path).is_dir():
            raise FileNotFoundError(f"The checkpoint {checkpoint.path} is not a folder.")
        folder = f"{self.trial_dir_name}/{self.checkpoint_dir_name}"
        saver = current_saver()
        # A trainable that saves for itself may read the path at once.
        may_lag = self.background and saver.is_for_tune and saver.step
        send = self.uploader.upload_later if may_lag else self.uploader.upload
        with checkpoint.as_directory() as source:
            message = send(Path(source), folder, saver)
        stored = type(checkpoint)(filesystem=self.storage_filesystem, path=self.checkpoint_fs_path)
        if saver.is_for_tune:
            setattr(stored, MESSAGE, message)
        return stored


def pickle_context_at(location: Location) -> PickleContext:
    """For loading an experiment's pickles without running it."""
    root = location.parent
    storage = DurableStorage.create(
        compat.StorageContext, Config(), root.path or "/", location.name, root.filesystem
    )
    return PickleContext(location, storage)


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


def rebuild(plain_class: Any, state: dict[str, Any], driver: tuple[int, str] | None) -> Any:
    """A context that has come from another process."""
    storage = _with_state(plain_class, state)
    settings = storage.sync_config
    storage.syncer = DurableSyncer(
        storage.storage_filesystem, settings.sync_period, settings.sync_timeout
    )
    if driver:
        storage.driver = Driver(*driver)
        storage.syncer._stores = _stores_by_driver.setdefault(storage.driver, {})
        storage.syncer.trial_dir = storage.trial_dir_name and storage.trial_fs_path
        _on_this_worker[storage] = None
        if _TRAIN_CALLBACK not in (others := os.environ.get(_TRAIN_CALLBACKS, "")):
            os.environ[_TRAIN_CALLBACKS] = f"{_TRAIN_CALLBACK},{others}"
        if storage.stall_timeout and storage.trial_dir_name:
            storage.actor_id = storage.actor_id or ray.get_runtime_context().get_actor_id()
            if storage.actor_id:
                waits.announce_as(storage.actor_id, storage.driver, storage.stall_timeout)
        if storage.first_name:  # Its first checkpoint may come before the driver's next commit.
            storage.siblings = Siblings(storage.location.name)
            storage.take_folder(storage.trial_dir_name)
        if storage.trial_dir_name and storage.storage_filesystem.type_name == "local":
            # Callbacks expect `trial.path` by the first result, long before the view makes it.
            # If it cannot be made, the first checkpoint says why.
            with contextlib.suppress(OSError):
                local_files.retry_denied(Path(storage.trial_fs_path).mkdir)
        if storage.has_run and settings.sync_artifacts:
            local_files.make_private_folder(Path(storage._get_session_path()))
            storage.syncer.fetch_artifacts(storage.trial_working_directory)
    return storage


def owner_of(filesystem: Any, path: str) -> tuple[DurableStorage, str] | None:
    """A reused actor may still hold its earlier trials' contexts, so the newest comes first."""
    for storage in reversed(list(_on_this_worker)):
        if folder := PickleContext(storage.location, storage).relative(filesystem, path):
            return storage, folder
    return None

"""Every change that we make to Ray, in one list.

Each hook asks first whether its experiment has opted in, and otherwise calls Ray's own code with
the same arguments. Building a `DurableSyncConfig` arms them; `uninstall` removes them.
"""

import copy
import functools
import inspect
import logging
import random
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from ray.tune import ExperimentAnalysis, Tuner
from ray.tune.experiment import Experiment, Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, LoggerCallback, TBXLoggerCallback

from tune_durable.errors import OptionError
from tune_durable.storage import local_files
from tune_durable.tune import (
    analysis,
    checkpoints,
    compat,
    config,
    context,
    controller,
    logs,
    manager,
    pickling,
    tuner,
)
from tune_durable.tune.config import DurableSyncConfig

Replace = Callable[[Any], Any]
_ABSENT = object()
_lock = threading.RLock()
_originals: list[tuple[Any, str, Any]] = []


def _around(hook: Callable[..., Any]) -> Replace:
    """Replaces a function by one that calls `hook(original, ...)`."""

    def replace(original: Any) -> Any:
        function = original.__func__ if isinstance(original, classmethod) else original

        @functools.wraps(function)
        def hooked(*arguments: Any, **keywords: Any) -> Any:
            return hook(function, *arguments, **keywords)

        return classmethod(hooked) if isinstance(original, classmethod) else hooked

    return replace


def _hooks() -> Iterator[tuple[Any, str, Replace]]:
    # The controller brings the state manager, and the storage context the syncer.
    if compat.HAS_PLUGIN_POINT:
        plugin = SimpleNamespace(controller_class=controller.class_for, storage=_storage_for)
        yield compat.TuneController, "plugin", lambda _: plugin
    else:
        yield compat.TuneController, "__init__", _around(_initialize_controller)
        yield Experiment, "__init__", _around(_initialize_experiment)
    # Tuner: `tuner.pkl` is written under the lease, and a restore reads the journal.
    yield compat.tuner_internal_module, "StorageContext", tuner.StorageForTuner
    yield compat.tuner_internal_module, "run", _around(tuner.run_for_tuner)
    yield compat.TunerInternal, "_restore_from_path_or_uri", _around(tuner.restore)
    yield Tuner, "can_restore", _around(tuner.can_restore)
    yield ExperimentAnalysis, "__init__", _around(analysis.initialize)
    # Capture: changes are noticed, deletes deferred, and credentials kept out of pickles.
    yield Trial, "invalidate_json_state", _around(_note_change)
    yield (
        compat.checkpoint_manager_module,
        "_delete_fs_path",
        _around(checkpoints.delete_or_release),
    )
    yield compat.StorageContext, "__reduce_ex__", _around(_reduce_storage)
    yield compat.actor_manager_module, "random", _Shuffler
    # Logs only ever grow, and are never fetched from storage.
    yield LoggerCallback, "_restore_from_remote", _around(logs.restore_from_remote)
    yield CSVLoggerCallback, "_setup_trial", _around(logs.set_up_csv)
    yield JsonLoggerCallback, "update_config", _around(logs.write_params)
    yield TBXLoggerCallback, "log_trial_start", _around(logs.start_tensorboard)
    # Ray's own local writes outlast a passing PermissionError.
    yield Trial, "init_local_path", _around(logs.patiently)
    yield JsonLoggerCallback, "log_trial_start", _around(logs.patiently)
    yield compat.trial_module, "open", lambda _: _open
    yield compat.pbt_module, "open", lambda _: _open
    # Workers restore in parallel, and wait for absent storage.
    yield compat.checkpoint_module, "_download_from_fs_path", _around(context.download_checkpoint)
    yield compat.trainable_module, "_exists_at_fs_path", _around(context.checkpoint_exists)
    # Ray Client: the installed config travels to the remote driver.
    yield compat.tune_module, "_force_on_current_node", _around(_carry_installed_config)
    yield compat.tuner_module, "_force_on_current_node", _around(_carry_installed_config)
    # Our messages appear with Tune's, at its level.
    yield logging.getLogger("tune_durable"), "parent", lambda _: logging.getLogger("ray.tune")


def arm() -> None:
    with _lock:
        if _originals:
            return
        for owner, name, replace in _hooks():
            _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, replace(inspect.getattr_static(owner, name, None)))


def install(sync_config: DurableSyncConfig | None = None) -> None:
    """Makes every Tune experiment in this process durable. Calling it again is harmless.

    Args:
        sync_config: The options for experiments that are not given a `DurableSyncConfig`.
    """
    if sync_config is not None and not isinstance(sync_config, DurableSyncConfig):
        raise OptionError(
            f"install() takes a DurableSyncConfig, not a {type(sync_config).__name__}."
        )
    with _lock:
        arm()
        config.installation.active = True
        config.installation.config = sync_config or config.installation.config


def uninstall() -> None:
    """Undoes `install`, and leaves Ray exactly as it was."""
    with _lock:
        if manager.any_running():
            raise OptionError(
                "A durable experiment is running. Call uninstall() after it has ended."
            )
        config.installation.active, config.installation.config = False, None
        while _originals:
            owner, name, original = _originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _initialize_controller(original: Callable[..., None], self: Any, **arguments: Any) -> None:
    durable = (
        None
        if isinstance(self, controller.DurableController)
        else controller.class_for(type(self), arguments)
    )
    if durable:
        self.__class__ = durable
        controller.DurableController.__init__(self, **arguments)
    else:
        original(self, **arguments)


def _storage_for(plain_class: Any, **arguments: Any) -> Any:
    if settings := config.applicable(arguments.get("sync_config")):
        return context.DurableStorage.create(plain_class, settings, **arguments)
    return plain_class(**arguments)


def _initialize_experiment(
    original: Callable[..., None], self: Any, *given: Any, **named: Any
) -> None:
    self._storage_context_cls = functools.partial(_storage_for, self._storage_context_cls)
    try:
        original(self, *given, **named)
    finally:
        del self._storage_context_cls


def _note_change(original: Callable[[Any], None], trial: Any) -> None:
    original(trial)
    if on_change := getattr(trial.storage, "on_change", None):
        on_change(trial)


def _reduce_storage(original: Callable[..., Any], storage: Any, protocol: int) -> Any:
    return pickling.reduce_for_storage(storage) or original(storage, protocol)


def _open(path: Any, mode: str = "r", **options: Any) -> Any:
    opener: Any = local_files.open_file if controller.stepping.get() else open
    return opener(path, mode, **options)


class _Shuffler:
    """Ray shuffles its futures with the global generator, so timing would steer Tune's sampling."""

    def __init__(self, module: Any) -> None:
        self._module, self._private = module, random.Random()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._private if controller.stepping.get() else self._module, name)


def _carry_installed_config(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    remote = original(*given, **named)
    if not config.installation.active:
        return remote

    def call(**arguments: Any) -> Any:
        if "sync_config" in arguments:
            arguments["sync_config"] = config.applicable(arguments["sync_config"])
        elif "restore_path" in arguments:
            arguments["resume_config"] = copy.copy(arguments["resume_config"])
            setattr(arguments["resume_config"], tuner.CARRIED_CONFIG, config.applicable(None))
        else:
            run_config = arguments["run_config"] = copy.copy(
                arguments["run_config"] or compat.RunConfig()
            )
            run_config.sync_config = config.applicable(run_config.sync_config)
        return remote.remote(**arguments)

    # `run_experiments` passes its arguments by position, and has no place for a config.
    return SimpleNamespace(
        remote=lambda *args, **kw: remote.remote(*args, **kw) if args else call(**kw)
    )

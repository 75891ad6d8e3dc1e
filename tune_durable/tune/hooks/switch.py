"""Every change that we make to Ray: those of a driver are listed here, a worker's in `worker`.

Each hook asks first whether its experiment has opted in, and otherwise calls Ray's own code with
the same arguments. Building a `DurableSyncConfig` arms them; `uninstall` removes them.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, SupportsIndex

import ray
from ray.tune import ExperimentAnalysis, Tuner
from ray.tune.experiment import Experiment, Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, LoggerCallback, TBXLoggerCallback

from tune_durable.errors import OptionError
from tune_durable.launcher import naming, notes
from tune_durable.tune import compat, config, head, pickling
from tune_durable.tune.controller import DurableController
from tune_durable.tune.driver import manager
from tune_durable.tune.hooks import analysis, calls, patching, tuner, worker
from tune_durable.tune.hooks.patching import Hooks, around
from tune_durable.tune.resume import multi_experiment, placement
from tune_durable.tune.resume.launch import Launch
from tune_durable.tune.worker import context


def _hooks() -> Hooks:
    # The controller brings the state manager, and the storage context the syncer.
    if compat.HAS_PLUGIN_POINT:
        plugin = SimpleNamespace(controller_class=_controller_class_for, storage=_storage_for)
        yield compat.TuneController, "plugin", lambda _: plugin
    else:
        yield compat.TuneController, "__init__", around(_initialize_controller)
        yield Experiment, "__init__", around(_initialize_experiment)
    yield compat.StorageContext, "get_experiment_dir_name", around(tuner.generate_name)
    # Tuner: `tuner.pkl` is written under the lease, and a restore reads the journal.
    yield compat.tuner_internal_module, "StorageContext", tuner.StorageForTuner
    yield compat.tuner_internal_module, "run", around(tuner.run_for_tuner)
    yield compat.TunerInternal, "_restore_from_path_or_uri", around(_restore_tuner)
    yield Tuner, "can_restore", around(tuner.can_restore)
    yield ExperimentAnalysis, "__init__", around(analysis.initialize)
    # Capture: changes are noticed, and deletes deferred.
    yield Trial, "invalidate_json_state", around(calls.note_change)
    yield (
        compat.checkpoint_manager_module,
        "_delete_fs_path",
        around(calls.delete_or_release),
    )
    yield compat.actor_manager_module, "random", calls.Shuffler
    # Logs only ever grow, and are never fetched from storage.
    yield LoggerCallback, "_restore_from_remote", around(calls.restore_from_remote)
    yield CSVLoggerCallback, "_setup_trial", around(calls.set_up_csv)
    yield JsonLoggerCallback, "update_config", around(calls.write_params)
    yield TBXLoggerCallback, "log_trial_start", around(calls.start_tensorboard)
    # Ray's own local writes outlast a passing PermissionError.
    yield Trial, "init_local_path", around(calls.retry_denied)
    yield JsonLoggerCallback, "log_trial_start", around(calls.retry_denied)
    yield compat.trial_module, "open", lambda _: calls.open_file
    yield compat.pbt_module, "open", lambda _: calls.open_file
    # Our threads let go of Ray before the script does.
    yield ray, "shutdown", around(head.before_ray_shutdown)
    # Ray Client: the installed config travels to the remote driver.
    yield compat.tune_module, "_force_on_current_node", around(_carry_installed_config)
    yield compat.tuner_module, "_force_on_current_node", around(_carry_installed_config)


def arm() -> None:
    patching.apply(worker.hooks)
    patching.apply(_hooks)


class DurableSyncConfig(config.Config):
    """Makes the experiment that is given it durable.

    Args:
        sync_period: Seconds between refreshes of Tune's usual files, artifacts and mirrors.
        sync_timeout: Seconds that a worker, or the end of the run, waits for absent storage.
        sync_artifacts, sync_artifacts_on_checkpoint: As in Ray's `SyncConfig`.
        commit_period: Seconds between commits while something changes.
        lease_timeout: Seconds of silence after which another driver may take over.
        auto_resume: Whether running the script again, with the same `name`, continues the run.
        on_change: Under `auto_resume`, what follows if the code, a constant or the data has
            changed: "refuse", "continue", "extend" or "new_run".
        mirrors: Further places that follow the experiment.
        local_checkpoints: Checkpoints to keep on the driver's machine.
        background_uploads: Whether `report` returns once a checkpoint is copied aside.
        keep_best: Of the finished trials, only this many keep their best and latest checkpoint.
        fork: The trials of another experiment that this one starts from.
        preemption_grace: Seconds from a SIGTERM until the trials have saved and the driver is done.
        stall_timeout: Seconds without a result, after which a trial is killed and counts as failed.
    """

    def _made(self) -> None:
        arm()  # Also when unpickled: under Ray Client, the remote driver has heard of nothing else.

    def __bool__(self) -> bool:
        # Ray tests a sync config's truth before it uses one. That is how a config made before
        # `uninstall()` still takes effect.
        arm()
        return True

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return pickling.reduce_for_storage(self) or (DurableSyncConfig, (), vars(self))


def install(sync_config: DurableSyncConfig | None = None, *, name: str | None = None) -> None:
    """Makes every Tune experiment in this process durable. Calling it again is harmless.

    Args:
        sync_config: The options for experiments that are not given a `DurableSyncConfig`.
        name: Gives the experiments from here on names that are the same at each start, as
            `auto_resume` needs: `name`, `name_2` and so on.
    """
    if sync_config is not None and not isinstance(sync_config, DurableSyncConfig):
        raise OptionError(
            f"install() takes a DurableSyncConfig, not a {type(sync_config).__name__}."
        )
    with patching.lock:
        if name is not None:
            placement.name_job(naming.checked("name", name))
        arm()
        config.installation.active = True
        config.installation.config = sync_config or config.installation.config


def uninstall() -> None:
    """Undoes `install`, and leaves Ray exactly as it was."""
    with patching.lock:
        if manager.any_running():
            raise OptionError(
                "A durable experiment is running. Call uninstall() after it has ended."
            )
        config.installation.active, config.installation.config = False, None
        config.installation.overrides, placement.current = {}, None
        patching.undo_all()


@notes.of_errors()
def _controller_class_for(plain_class: Any, arguments: dict[str, Any]) -> Any:
    """None if a controller with these arguments has not opted in."""
    settings = config.for_controller(arguments)
    launch = Launch.find(arguments.get("storage"), arguments.get("resume_config"), None)
    multi_experiment.require_one_journal(launch, settings)
    return _durable_class(plain_class) if settings else None


@functools.cache
def _durable_class(plain: Any) -> Any:
    """Keeps a user's own subclass of the controller in effect."""
    if issubclass(plain, DurableController):
        return plain
    is_rays = plain is compat.TuneController
    return DurableController if is_rays else type(plain.__name__, (plain, DurableController), {})


def _initialize_controller(original: Callable[..., None], self: Any, **arguments: Any) -> None:
    durable = (
        None
        if isinstance(self, DurableController)
        else _controller_class_for(type(self), arguments)
    )
    if durable:
        self.__class__ = durable
        DurableController.__init__(self, **arguments)
    else:
        original(self, **arguments)


def _storage_for(plain_class: Any, **arguments: Any) -> Any:
    if settings := config.applicable(arguments.get("sync_config")):
        return context.DurableStorage.create(plain_class, settings, **tuner.placed(arguments))
    return plain_class(**arguments)


def _initialize_experiment(
    original: Callable[..., None], self: Any, *given: Any, **named: Any
) -> None:
    self._storage_context_cls = functools.partial(_storage_for, self._storage_context_cls)
    try:
        original(self, *given, **named)
    finally:
        del self._storage_context_cls


def _restore_tuner(original: Callable[..., None], self: Any, **arguments: Any) -> None:
    tuner.restore(original, self, **arguments)
    if isinstance(stored := self._run_config.sync_config, config.Config):
        self._run_config.sync_config = DurableSyncConfig.like(stored)


def _carry_installed_config(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    remote = original(*given, **named)
    if not config.installation.active:
        return remote

    def chosen(given: Any) -> Any:
        return DurableSyncConfig.like(config.applicable(given) or given)

    def call(**arguments: Any) -> Any:
        if "sync_config" in arguments:
            arguments["sync_config"] = chosen(arguments["sync_config"])
            tuner.place_on_cluster(arguments)
        elif "restore_path" in arguments:
            arguments["resume_config"] = copy.copy(arguments["resume_config"])
            setattr(arguments["resume_config"], tuner.CARRIED_CONFIG, chosen(None))
        else:
            run_config = arguments["run_config"] = copy.copy(
                arguments["run_config"] or compat.RunConfig()
            )
            run_config.sync_config = chosen(run_config.sync_config)
            tuner.place_on_cluster(vars(run_config))
        return remote.remote(**arguments)

    # `run_experiments` passes its arguments by position, and has no place for a config.
    return SimpleNamespace(
        remote=lambda *args, **kw: remote.remote(*args, **kw) if args else call(**kw)
    )

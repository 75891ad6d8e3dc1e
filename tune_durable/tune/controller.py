"""Tune's controller with a durable manager: the life of a run, from its claim to its last flush."""

import functools
import logging
from contextvars import ContextVar
from typing import Any

from tune_durable.errors import LeaseLostError, StorageFullError, TuneDurableError
from tune_durable.tune import compat, config
from tune_durable.tune.callback import DurableCallback
from tune_durable.tune.context import DurableStorage
from tune_durable.tune.launch import Launch
from tune_durable.tune.manager import DurableExperimentStateManager
from tune_durable.tune.signals import Signals
from tune_durable.tune.stepping import ExactSteps, PatientCallbacks

logger = logging.getLogger(__name__)

stepping: ContextVar[bool] = ContextVar("stepping", default=False)
#: Kubernetes and Slurm allow 30 s by default between SIGTERM and SIGKILL.
_TERMINATION_PATIENCE = 20.0


def _config_for(arguments: dict[str, Any]) -> config.DurableSyncConfig | None:
    if (storage := arguments.get("storage")) is None:
        return None
    forced = any(isinstance(each, DurableCallback) for each in arguments.get("callbacks") or ())
    return getattr(storage, "config", None) or config.applicable(storage.sync_config, forced)


def class_for(controller_class: Any, arguments: dict[str, Any]) -> Any:
    """The class for a controller with these arguments, or None if it has not opted in."""
    return _durable_class(controller_class) if _config_for(arguments) else None


@functools.cache
def _durable_class(plain: Any) -> Any:
    if plain is compat.TuneController:
        return DurableController
    return (
        plain
        if issubclass(plain, DurableController)
        else type(plain.__name__, (plain, DurableController), {})
    )


class DurableController(ExactSteps):
    _callbacks: Any

    def __init__(self, **arguments: Any) -> None:
        settings = _config_for(arguments)
        assert settings
        launch = Launch.find(arguments["storage"])
        storage = DurableStorage.of(arguments["storage"], settings)
        # Ray's constructor would log any error of a resume, and then start over.
        super().__init__(**{**arguments, "storage": storage, "resume_config": None})
        self._callbacks = PatientCallbacks(self._callbacks._callbacks)
        self._signals = Signals()
        #: False from the start of Tune's handling of an event to its end.
        self._consistent = True
        self._resumed = self._checkpoint_manager.open(self, launch, arguments.get("resume_config"))

    def _create_checkpoint_manager(self) -> DurableExperimentStateManager:
        return DurableExperimentStateManager(
            storage=self._storage, checkpoint_period=self._checkpoint_period
        )

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_signals", "_consistent", "_first_in_line", "_catching_up", "_awaited_saves")
        return {k: v for k, v in super().__getstate__().items() if k not in ours}

    def setup_experiments(self, *arguments: Any, **keywords: Any) -> None:
        try:
            super().setup_experiments(*arguments, **keywords)
            self._checkpoint_manager.start()
        except BaseException:
            self._checkpoint_manager.abandon()
            raise
        self._signals.catch()

    def save_to_dir(self) -> None:
        self.checkpoint(force=True)

    def step(self) -> None:
        manager = self._checkpoint_manager
        manager.in_step, token = True, stepping.set(True)
        try:
            manager.start()
            super().step()
            self._attend_to_signal()
            manager.raise_if_failed()
        except Exception:
            raise  # Tune calls `cleanup` for these.
        except BaseException:
            self._close_in_haste()
            raise
        finally:
            manager.in_step = False
            stepping.reset(token)

    def _maybe_update_trial_queue(self) -> None:
        # What precedes this in a step changes nothing of Tune's, nor does what follows the next.
        self._consistent = False
        super()._maybe_update_trial_queue()

    def _stop_experiment_if_needed(self) -> None:
        if self._fail_fast and self._has_errored:
            self._checkpoint_manager.seal()  # The other trials are cut short, not finished.
        super()._stop_experiment_if_needed()
        self._consistent = True

    def _on_training_result(self, trial: Any, result: Any) -> None:
        super()._on_training_result(trial, result)
        if error := self._callbacks.take_error():
            self._consistent = True
            raise error

    def _trial_task_failure(self, trial: Any, exception: Exception) -> None:
        # Where SIGTERM reaches the workers too, their death is no failure of their trials.
        self._consistent = True
        self._attend_to_signal()
        cause = getattr(exception, "cause", None)
        if isinstance(cause, LeaseLostError | StorageFullError):
            self._checkpoint_manager.stop_with(cause)
            return
        self._consistent = self._fail_fast == self.RAISE
        super()._trial_task_failure(trial, exception)

    def cleanup(self) -> None:
        manager = self._checkpoint_manager
        self._signals.begin_flush()
        try:
            try:
                manager.seal(self._consistent)
            finally:
                super().cleanup()
        finally:
            try:
                manager.close()
            finally:
                self._signals.put_back()
                self._signals.pass_on_rest()

    def _attend_to_signal(self) -> None:
        if not self._signals.termination_requested:
            return
        self._signals.begin_flush()
        if self._signals.termination_is_fatal:
            self._close_in_haste()
        else:
            try:
                self._checkpoint_manager.flush_journal(_TERMINATION_PATIENCE)
            except TuneDurableError as error:
                logger.error("The state could not be stored on SIGTERM. %s", error)
        self._signals.pass_on_termination()

    def _close_in_haste(self) -> None:
        """The process is on its way out, and an error here must not take the place of that."""
        try:
            try:
                self._checkpoint_manager.seal(self._consistent)
            finally:
                self._checkpoint_manager.close(_TERMINATION_PATIENCE)
        except TuneDurableError as error:
            logger.error("%s", error)
        finally:
            self._signals.put_back()

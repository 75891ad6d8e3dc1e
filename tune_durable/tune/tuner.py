"""`Tuner`'s own state: kept in the journal, and in `tuner.pkl` without credentials.

While an experiment is unfinished, `tuner.pkl` is a call to `load_tuner`. Once it has finished, it
calls `load_finished_tuner` where the package is installed. Both names are part of the format.
"""

import contextlib
import copy
import io
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ray import cloudpickle
from ray.tune import ExperimentAnalysis

from tune_durable.errors import NoExperimentError, OptionError, ResumeError
from tune_durable.journal import layout, records
from tune_durable.journal.moment import Moment
from tune_durable.journal.names import ROOT
from tune_durable.journal.reader import list_runs, read_moment
from tune_durable.storage.base import Store
from tune_durable.storage.location import Location, locate
from tune_durable.tune import compat, config, loading, pickling
from tune_durable.tune.callback import DurableCallback
from tune_durable.tune.context import DurableStorage

logger = logging.getLogger(__name__)

TUNER = f"{records.PICKLE}tuner"
#: The attributes that we keep on a `TunerInternal`.
_STATE, _RESTORED_FROM = "_durable_state", "_durable_location"
_NEVER_STARTED_SPACE = "_durable_param_space"
#: Under Ray Client, the attribute of the resume config that carries the installed config.
CARRIED_CONFIG = "durable_config"
# Text, since a pickled function would load only under the Python that wrote it.
_OURS_IF_INSTALLED = (
    "(__import__('pkgutil').resolve_name('tune_durable.tune.tuner:load_finished_tuner')"
    " if __import__('importlib.util').util.find_spec('tune_durable')"
    " else __import__('pickle').loads)(plain)"
)


@dataclass(frozen=True)
class TunerState:
    """A tuner as it was before `fit`, which changes its scheduler and searcher."""

    stored: bytes
    plain: bytes

    @classmethod
    def of(cls, state: dict[str, Any], location: Location, settings: Any) -> "TunerState":
        state = {name: value for name, value in state.items() if not name.startswith("_durable")}
        run_config = state["_run_config"] = copy.copy(state["_run_config"])
        state.update(_is_restored=False, _resume_config=None)
        binding = _binding(location)
        run_config.sync_config, run_config.name = settings, location.name
        run_config.storage_path = run_config.storage_filesystem = None
        stored = binding.dumps(state)
        run_config.storage_path = location.parent.path
        if location.filesystem.type_name != "local":
            run_config.storage_filesystem = location.filesystem
        if callbacks := run_config.callbacks:
            run_config.callbacks = [c for c in callbacks if not isinstance(c, DurableCallback)]
        return cls(stored, binding.dumps(state, for_view=True))

    @classmethod
    def of_moment(cls, moment: Moment, location: Location) -> "TunerState | None":
        if TUNER not in moment.records:
            return None
        state = _load_state(moment, location)
        return cls.of(state, location, state["_run_config"].sync_config)

    @classmethod
    def of_tuner(cls, tuner: Any, location: Location, settings: Any) -> "TunerState":
        """For a tuner that is fitting."""
        if state := vars(tuner).get(_STATE):
            assert isinstance(state, TunerState)
            return state
        # It began before the hooks were armed, so Ray has just written or read this file.
        loaded = cloudpickle.loads(location.open().get(layout.TUNER_FILE))
        return cls.of(loaded, location, settings)

    @property
    def loader(self) -> bytes:
        return pickling.pickle_of_call(load_tuner, self.stored)

    @property
    def finished(self) -> bytes:
        return pickling.pickle_of_call(eval, _OURS_IF_INSTALLED, {"plain": self.plain})


def _binding(location: Location) -> pickling.Binding:
    storage = DurableStorage.at(location, config.DurableSyncConfig())
    return pickling.Binding(location, storage)


def _load_state(moment: Moment, location: Location) -> dict[str, Any]:
    binding = _binding(location)
    with loading.explained(moment, binding):
        state: dict[str, Any] = binding.loads(moment.records[TUNER])
    return state


def _state_for_restore(moment: Moment, location: Location, store: Store) -> dict[str, Any]:
    if TUNER not in moment.records:
        raise ResumeError(
            f"The experiment at {store.label} was started by tune.run, not by a Tuner. "
            "Resume it with tune.run(..., resume=True)."
        )
    state = _load_state(moment, location)
    pristine = TunerState.of(state, location, state["_run_config"].sync_config)
    return {**state, _STATE: pristine, _RESTORED_FROM: location}


def load_tuner(stored: bytes, param_space: bytes | None = None) -> dict[str, Any]:
    """What an unfinished experiment's `tuner.pkl` unpickles to. Its config arms the hooks."""
    restore = compat.calling_frame("_restore_from_path_or_uri", compat.tuner_internal_module)
    if not restore:
        loaded: dict[str, Any] = _binding(locate(".")).loads(stored)
        return loaded
    location = locate(restore.f_locals["path_or_uri"], restore.f_locals["storage_filesystem"])
    store = location.open()
    if moment := layout.stored_moment(store):
        return _state_for_restore(moment, location, store)
    binding = _binding(location)
    state = {**binding.loads(stored), _RESTORED_FROM: location}
    if param_space is not None:
        state[_NEVER_STARTED_SPACE] = binding.loads(param_space)
    return state


def load_finished_tuner(plain: bytes) -> dict[str, Any]:
    """What a finished experiment's `tuner.pkl` unpickles to: with its journal, it stays ours."""
    if restore := compat.calling_frame("_restore_from_path_or_uri", compat.tuner_internal_module):
        place, filesystem = restore.f_locals["path_or_uri"], restore.f_locals["storage_filesystem"]
        location = locate(place, filesystem)
        store = location.open()
        if (moment := read_moment(store)) and TUNER in moment.records:
            return _state_for_restore(moment, location, store)
    state: dict[str, Any] = cloudpickle.loads(plain)
    return state


class StorageForTuner:
    """Stands for `StorageContext` where a new Tuner uses it to overwrite `tuner.pkl`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def get_experiment_dir_name(self, trainable: Any) -> Any:
        tuner = compat.calling_tuner(sys._getframe())
        settings = tuner and config.applicable(tuner._run_config.sync_config)
        if settings and settings.auto_resume:
            raise missing_name()
        return self._original.get_experiment_dir_name(trainable)

    def __call__(self, **arguments: Any) -> Any:
        tuner = compat.calling_tuner(sys._getframe())
        if not tuner or not (settings := config.applicable(tuner._run_config.sync_config)):
            return self._original(**arguments)
        root = locate(arguments["storage_path"], arguments["storage_filesystem"])
        location = root / arguments["experiment_dir_name"]
        _reserve(tuner, location, settings)

        @contextlib.contextmanager
        def discard(path: str) -> Iterator[io.BytesIO]:
            filesystem = tuner._run_config.storage_filesystem
            tuner._run_config.storage_filesystem = None  # It need not be picklable.
            try:
                with _binding(location).storing():
                    yield io.BytesIO()
            finally:
                tuner._run_config.storage_filesystem = filesystem

        sink = SimpleNamespace(create_dir=lambda path: None, open_output_stream=discard)
        return SimpleNamespace(storage_filesystem=sink, experiment_fs_path=location.path)


def missing_name() -> OptionError:
    return OptionError(
        "auto_resume=True finds the experiment by its name, and none is given. "
        "Set RunConfig(name=...), or tune.run(name=...)."
    )


def _reserve(tuner: Any, location: Location, settings: Any) -> None:
    """As in Ray, `can_restore` is true from now on. An existing experiment is left untouched."""
    store = location.open()
    if not (entries := store.list()):
        store.check_root()
    if layout.holds_experiment(entries):
        return
    stored = TunerState.of(tuner.__getstate__(), location, settings).stored
    space = None
    try:
        space = _binding(location).dumps(tuner.param_space)
    except Exception as error:
        logger.debug("A restore before the first commit will need param_space again: %r", error)
    store.put(layout.TUNER_FILE, pickling.pickle_of_call(load_tuner, stored, space))


def run_for_tuner(original: Callable[..., Any], **arguments: Any) -> Any:
    """Stands between a Tuner and `tune.run`."""
    tuner = compat.calling_tuner(sys._getframe())
    carried = getattr(arguments.get("resume_config"), CARRIED_CONFIG, None)
    settings = config.applicable(carried or arguments["sync_config"])
    if not tuner or not settings:
        return original(**arguments)
    location = vars(tuner).get(_RESTORED_FROM)
    if location:
        arguments.update(
            storage_path=location.parent.path,
            storage_filesystem=location.filesystem,
            name=location.name,
        )
        if _STATE not in vars(tuner):
            _start_from_the_beginning(tuner, arguments)
    else:
        root = locate(arguments["storage_path"], arguments["storage_filesystem"])
        location = root / arguments["name"]
    if _STATE not in vars(tuner):
        setattr(tuner, _STATE, TunerState.of(tuner.__getstate__(), location, settings))
    return original(**{**arguments, "sync_config": settings})


def _start_from_the_beginning(tuner: Any, arguments: dict[str, Any]) -> None:
    """For a Tuner that was built, and stopped before it had stored anything."""
    if tuner.param_space is None and _NEVER_STARTED_SPACE not in vars(tuner):
        raise NoExperimentError(
            f"The experiment at {vars(tuner)[_RESTORED_FROM].open().label} has not stored anything "
            "yet. Pass param_space to Tuner.restore, or start it again."
        )
    if tuner.param_space is None:
        tuner.param_space = vars(tuner)[_NEVER_STARTED_SPACE]
    arguments.update(
        config=copy.deepcopy(tuner.param_space),
        num_samples=tuner._tune_config.num_samples,
        log_to_file=tuner._run_config.log_to_file,
        resume_config=None,
    )


def restore(
    original: Callable[..., None],
    tuner: Any,
    path_or_uri: Any,
    trainable: Any,
    overwrite_param_space: Any,
    resume_config: Any,
    storage_filesystem: Any,
) -> None:
    """Restores from the journal where there is one, whatever has become of `tuner.pkl`."""
    installed = config.installation.active
    found = loading.find_journal(path_or_uri, storage_filesystem, must_open=installed)
    if not found:
        if installed:
            location = locate(path_or_uri, storage_filesystem)
            if all(entry.name != layout.TUNER_FILE for entry in location.open().list()):
                raise layout.no_experiment(location.open())
            if storage_filesystem or location.filesystem.type_name == "local":
                path_or_uri = location.path
        original(
            tuner, path_or_uri, trainable, overwrite_param_space, resume_config, storage_filesystem
        )
        return
    location, store, moment = found
    name, keys = tuner._load_tuner_state(_state_for_restore(moment, location, store))
    tuner._set_trainable_on_restore(trainable=trainable, old_trainable_name=name)
    tuner._set_param_space_on_restore(overwrite_param_space, keys)
    run_config, goal = tuner._run_config, tuner._tune_config
    run_config.name, run_config.storage_path = location.name, location.parent.path
    run_config.storage_filesystem = location.filesystem
    tuner._resume_config, tuner._is_restored = resume_config, True
    with loading.already_found(found):
        tuner._experiment_analysis = ExperimentAnalysis(
            location.path,
            storage_filesystem=location.filesystem,
            default_metric=goal.metric,
            default_mode=goal.mode,
        )


def can_restore(
    original: Callable[..., bool], tuner_class: Any, path: Any, storage_filesystem: Any = None
) -> bool:
    """Also true if `tuner.pkl` is lost: answering no would make a script start over."""
    if not config.installation.active and not loading.looks_durable(path, storage_filesystem):
        return original(tuner_class, path, storage_filesystem)
    store = locate(path, storage_filesystem).open()
    names = {entry.name for entry in store.list()}
    if layout.TUNER_FILE in names:
        return True
    moment = read_moment(store) if ROOT in names and list_runs(store) else None
    return bool(moment and TUNER in moment.records)

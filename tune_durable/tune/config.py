"""The options of a durable experiment, and which of them apply."""

import copy
import difflib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ray.tune import Callback

from tune_durable import options
from tune_durable.errors import OptionError
from tune_durable.journal.lease import LONGEST_TIMEOUT
from tune_durable.replication.local_checkpoints import LocalCheckpoints
from tune_durable.replication.mirror import Mirror
from tune_durable.tune import compat
from tune_durable.tune.rules.fork import Fork

logger = logging.getLogger(__name__)

_RAY_FIELDS = ("sync_period", "sync_timeout", "sync_artifacts", "sync_artifacts_on_checkpoint")
_ON_CHANGE = ("refuse", "continue", "extend", "new_run")
_RETIRED = {
    "upload_dir": "Use RunConfig(storage_path=...).",
    "syncer": "Use mirrors=[Mirror(target, sync=...)].",
    "sync_to_cloud": "Use mirrors=[Mirror(target, sync=...)].",
    "sync_to_driver": "Use local_checkpoints=LocalCheckpoints(folder).",
    "sync_on_checkpoint": "Checkpoints always go to storage; see also LocalCheckpoints.",
}


@dataclass(init=False)
class Config(compat.SyncConfig):
    """The values alone. `DurableSyncConfig` describes them, and also switches the hooks on."""

    sync_period: float = 30.0
    sync_timeout: float = 1800.0
    commit_period: float = 1.0
    lease_timeout: float = 15.0
    auto_resume: bool = False
    mirrors: Iterable[Mirror] = ()
    local_checkpoints: LocalCheckpoints | None = None
    background_uploads: bool = False
    keep_best: int | None = None
    fork: Fork | None = None
    preemption_grace: float = 25.0
    stall_timeout: float | None = None
    on_change: str = "refuse"

    def __init__(
        self,
        sync_period: float = 30.0,
        *,
        sync_timeout: float = 1800.0,
        sync_artifacts: bool = False,
        sync_artifacts_on_checkpoint: bool = True,
        commit_period: float = 1.0,
        lease_timeout: float = 15.0,
        auto_resume: bool = False,
        mirrors: Iterable[Mirror] | Mirror = (),
        local_checkpoints: LocalCheckpoints | None = None,
        background_uploads: bool = False,
        keep_best: int | None = None,
        fork: Fork | None = None,
        preemption_grace: float = 25.0,
        stall_timeout: float | None = None,
        on_change: str = "refuse",
        **unknown: Any,
    ) -> None:
        for name, value in unknown.items():
            # Older Rays have retired fields, which `dataclasses.replace` passes on.
            if not hasattr(compat.SyncConfig, name) or value != getattr(compat.SyncConfig, name):
                close = difflib.get_close_matches(name, [each.name for each in fields(self)], 1)
                hint = (
                    f"Did you mean {close[0]}?" if close else "See its docstring for the options."
                )
                raise OptionError(f"DurableSyncConfig has no {name!r}. {_RETIRED.get(name, hint)}")
        self.sync_period = options.seconds("sync_period", sync_period)
        self.sync_timeout = options.seconds("sync_timeout", sync_timeout, 0.001)
        self.sync_artifacts = options.flag("sync_artifacts", sync_artifacts)
        self.sync_artifacts_on_checkpoint = options.flag(
            "sync_artifacts_on_checkpoint", sync_artifacts_on_checkpoint
        )
        self.commit_period = options.seconds("commit_period", commit_period, 0, 86400)
        self.lease_timeout = options.seconds("lease_timeout", lease_timeout, 1, LONGEST_TIMEOUT)
        self.auto_resume = options.flag("auto_resume", auto_resume)
        several = isinstance(mirrors, Iterable) and not isinstance(mirrors, str | Mapping)
        listed: list[Any] = [*mirrors] if several else [mirrors] if mirrors else []  # type: ignore[misc]
        self.mirrors = [each if isinstance(each, Mirror) else Mirror(each) for each in listed]
        if local_checkpoints is not None and not isinstance(local_checkpoints, LocalCheckpoints):
            local_checkpoints = LocalCheckpoints(local_checkpoints)
        self.local_checkpoints = local_checkpoints
        self.background_uploads = options.flag("background_uploads", background_uploads)
        self.keep_best = None if keep_best is None else options.count("keep_best", keep_best)
        if not isinstance(fork, Fork | None):
            raise OptionError("fork must be Fork(path, best=N) or Fork(path, trials=[ids]).")
        self.fork = fork
        self.preemption_grace = options.seconds("preemption_grace", preemption_grace, 0, 86400)
        if stall_timeout is not None:
            stall_timeout = options.seconds("stall_timeout", stall_timeout, 0.001)
        self.stall_timeout = stall_timeout
        self.on_change = options.choice("on_change", on_change, _ON_CHANGE)
        #: On a config that was loaded with an experiment: the mirrors that could not be stored.
        self._lost_mirrors: list[str] | None = None
        self._made()

    def _made(self) -> None:
        """For a subclass, which then need not repeat the arguments."""

    @property
    def was_stored(self) -> bool:
        return self._lost_mirrors is not None

    def __copy__(self) -> "Config":
        return self.like(self)

    @classmethod
    def like(cls, other: "Config") -> "Config":
        made = cls()
        made.__dict__.update(vars(other))
        return made


class OptIn(Callback):
    """The kind of callback that makes its experiment durable."""


def plain_config(config: Any) -> Any:
    """Ray's own class, with the fields that it knows."""
    return compat.SyncConfig(**{name: getattr(config, name) for name in _RAY_FIELDS})


def to_stored(config: Config) -> dict[str, Any]:
    """What a bare resume needs of it, less whatever may hold credentials."""
    stored = {n: getattr(config, n) for n in (*_RAY_FIELDS, "commit_period", "lease_timeout")}
    safe = [mirror for mirror in config.mirrors if not mirror.may_hold_credentials]
    stored["mirrors"] = [(_lasting(os.fspath(each.target)), each.timeout) for each in safe]
    lost = [mirror.label for mirror in config.mirrors if mirror not in safe]
    stored["background_uploads"] = config.background_uploads
    stored["keep_best"] = config.keep_best
    stored["preemption_grace"] = config.preemption_grace
    stored["stall_timeout"] = config.stall_timeout
    stored["lost_mirrors"] = [*lost, *(config._lost_mirrors or [])]
    stored["local_checkpoints"] = config.local_checkpoints and vars(config.local_checkpoints)
    return stored


def _lasting(target: str) -> str:
    return target if "://" in target else os.path.abspath(os.path.expanduser(target))


def from_stored(stored: dict[str, Any]) -> Config:
    settings = dict(stored)
    lost, local = settings.pop("lost_mirrors"), settings.pop("local_checkpoints")
    mirrors = [Mirror(target, timeout=timeout) for target, timeout in settings.pop("mirrors")]
    config = Config(
        mirrors=mirrors, local_checkpoints=local and LocalCheckpoints(**local), **settings
    )
    config._lost_mirrors = lost
    return config


def warn_of_lost_mirrors(config: Config) -> None:
    for label in config._lost_mirrors or []:
        logger.warning(
            "The mirror to %s is not running: it may hold credentials, so it was not stored. Give "
            "it again before restoring: tune_durable.install(DurableSyncConfig(mirrors=[...])).",
            label,
        )


@dataclass
class Installation:
    """What `install()` has set for the whole process."""

    active: bool = False
    config: Config | None = None
    #: The flags of `tune-durable run`.
    overrides: dict[str, Any] = field(default_factory=dict)


installation = Installation()


def applicable(given: Any, forced: bool = False) -> Config | None:
    """The config for an experiment that was `given` this one, or None if it has not opted in.

    A launcher's flags come first, then the script's own config, then the installed one, then the
    one stored with the experiment.
    """
    chosen = _first_in_line(given, forced)
    if chosen is not None and installation.overrides:
        chosen = copy.copy(chosen)
        chosen.__dict__.update(installation.overrides)
    return chosen


def _first_in_line(given: Any, forced: bool) -> Config | None:
    durable = isinstance(given, Config)
    if durable and (not given.was_stored or installation.config is None):
        chosen: Config = given
        return chosen
    if not (installation.active or forced):
        return None
    chosen = copy.copy(installation.config) if installation.config else Config()
    if isinstance(given, dict):
        given = compat.SyncConfig(**given)
    elif given == "DEPRECATED":  # What Ray Train's RunConfig holds in place of one.
        given = None
    defaults = Config() if durable else compat.SyncConfig()
    for name in _RAY_FIELDS if given is not None else ():
        left_open = not durable or getattr(chosen, name) == getattr(defaults, name)
        if left_open and getattr(given, name) != getattr(defaults, name):
            setattr(chosen, name, getattr(given, name))
    return chosen


def for_controller(arguments: Mapping[str, Any]) -> Config | None:
    """The config for a controller with these arguments, or None if it has not opted in."""
    if (storage := arguments.get("storage")) is None:
        return None
    forced = any(isinstance(each, OptIn) for each in arguments.get("callbacks") or ())
    return getattr(storage, "config", None) or applicable(storage.sync_config, forced)

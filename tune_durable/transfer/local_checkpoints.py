"""The `LocalCheckpoints` option: committed checkpoints, kept on the driver's machine."""

import contextlib
import json
import logging
import os
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tune_durable import options
from tune_durable.errors import OptionError, TuneDurableError
from tune_durable.figures import Meter
from tune_durable.journal import records
from tune_durable.journal.moment import Moment
from tune_durable.journal.records import CheckpointRecord
from tune_durable.storage import local_files
from tune_durable.storage.location import Location
from tune_durable.storage.names import inside
from tune_durable.storage.retry import RetryingStore
from tune_durable.transfer.folders import download_folder, list_inside, missing_files, scan_local

logger = logging.getLogger(__name__)

BEST_LINK, BEST_POINTER = "best", "best.txt"
_LEDGER = ".tune_durable.json"


@dataclass(frozen=True)
class LocalCheckpoints:
    """Keeps checkpoints in `folder` as they are committed; `folder/best` links to the best.

    Args:
        folder: A folder on the driver's machine. Only copies made here are ever removed from it.
        keep: "best" (of the whole search), "latest" (each trial's), or "all" that storage keeps.
        metric, mode: What makes a checkpoint the best. Default: the experiment's.
    """

    folder: str | os.PathLike[str]
    keep: str = "best"
    metric: str | None = field(default=None, kw_only=True)
    mode: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        text = os.fspath(self.folder) if isinstance(self.folder, str | os.PathLike) else ""
        if not text.strip() or "://" in text.removeprefix("file://"):
            raise OptionError("LocalCheckpoints needs a local folder. For a bucket, use Mirror.")
        folder = os.path.abspath(os.path.expanduser(text.removeprefix("file://")))
        object.__setattr__(self, "folder", folder)
        object.__setattr__(
            self, "keep", options.choice("keep", self.keep, ("best", "latest", "all"))
        )
        if self.mode is not None:
            object.__setattr__(self, "mode", options.choice("mode", self.mode, ("min", "max")))

    def with_goal(self, metric: str | None, mode: str | None) -> "LocalCheckpoints":
        chosen = replace(self, metric=self.metric or metric, mode=self.mode or mode)
        if chosen.keep == "best" and not (chosen.metric and chosen.mode):
            raise OptionError(
                'LocalCheckpoints(keep="best") needs a metric and a mode: '
                "set them in TuneConfig, or pass them to it."
            )
        return chosen


class LocalFollower:
    def __init__(
        self, wanted: LocalCheckpoints, experiment: Location, timeout: float, meter: Meter
    ) -> None:
        self.label = f"The local copy of checkpoints in {wanted.folder}"
        self.timeout = timeout
        self.goal = (wanted.metric, wanted.mode)
        self._wanted, self._folder, self._meter = wanted, Path(wanted.folder), meter
        if experiment.filesystem.type_name == "local" and self._folder.resolve().is_relative_to(
            Path(experiment.path).resolve()
        ):
            raise OptionError(f"{self.label} lies inside the experiment. Give it a folder outside.")
        # Another driver may share the folder.
        self._in_transit = self._folder / f"{local_files.TEMPORARY_PREFIX}{secrets.token_hex(6)}"
        link = self._folder / BEST_LINK
        if link.exists() and not link.is_symlink():
            raise OptionError(f"{link} is in the way of the link to the best checkpoint. Move it.")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._ledger: dict[str, Any] = {"run": None, "copies": [], "best": []}
            with contextlib.suppress(FileNotFoundError):
                self._ledger = json.loads(local_files.read_file(self._folder / _LEDGER))
        except (OSError, ValueError) as error:
            raise OptionError(f"{self.label} cannot be kept: {error}. Choose another.") from None

    def cancel(self) -> None:
        """Nothing to do: its downloads end with the session's store."""

    def follow(self, source: RetryingStore, moment: Moment) -> None:
        with self._meter.round():
            self._follow(source, moment)

    def _follow(self, source: RetryingStore, moment: Moment) -> None:
        ledger, goal = self._ledger, list(self.goal)
        if ledger["run"] != (run := records.read_run(moment).id):
            # Another experiment's copies are not ours to remove, nor is its best ours to beat.
            ledger.update(run=run, copies=[], best=[])
        if ledger.get("goal") != goal:
            ledger.update(goal=goal, best=[])
        trials = records.read_trials(moment)
        kept = [checkpoint for trial in trials for checkpoint in trial.checkpoints]
        wanted = {
            "best": [],
            "latest": [trial.checkpoints[-1] for trial in trials if trial.checkpoints],
            "all": kept,
        }[self._wanted.keep]
        better = self._better_than_best(
            [*filter(None, [records.read_best_checkpoint(moment)]), *kept]
        )
        problems: list[TuneDurableError] = []

        def fetch(checkpoint: CheckpointRecord) -> bool:
            try:
                self._fetch(source, checkpoint)
            except TuneDurableError as error:  # One bad checkpoint must not hold up the rest.
                problems.append(error)
                return False
            return True

        if better and fetch(better[0]):
            # The previous best stays, since a server may still be loading it.
            ledger["best"] = [[better[0].path, better[1]], *ledger["best"][:1]]
            self._save_ledger()
        if ledger["best"]:
            self._point_to(ledger["best"][0][0])
        for checkpoint in wanted:
            fetch(checkpoint)
        needed = {checkpoint.path for checkpoint in wanted} | {path for path, _ in ledger["best"]}
        for path in set(ledger["copies"]) - needed:
            if (self._folder / path).resolve() != (self._folder / BEST_LINK).resolve():
                self._remove(path)
        if problems:
            raise problems[0]

    def _better_than_best(
        self, kept: list[CheckpointRecord]
    ) -> tuple[CheckpointRecord, float] | None:
        metric, mode = self.goal
        if not metric or not mode:
            return None
        if not (candidate := records.best_of(kept, lambda each: each.metrics, metric, mode)):
            return None
        score = (records.metric_value(candidate.metrics, metric) or 0) * (
            1 if mode == "max" else -1
        )
        best = self._ledger["best"]
        is_better = not best or score > best[0][1] or not (self._folder / best[0][0]).is_dir()
        return (candidate, score) if is_better else None

    def _fetch(self, source: RetryingStore, checkpoint: CheckpointRecord) -> None:
        target = inside(self._folder, checkpoint.path)
        if checkpoint.path not in self._ledger["copies"]:
            if target.exists():
                # An export, or plain Ray, has given the same trials another run.
                stored = {
                    e.path: e.size for e in list_inside(source, checkpoint.path) if not e.is_folder
                }
                if missing_files(scan_local(target), stored):
                    raise TuneDurableError(f"{target} holds something else: move it away")
                return
            self._ledger["copies"].append(checkpoint.path)
            self._save_ledger()
        if not target.exists():
            incoming = self._in_transit
            local_files.remove_folder(incoming)
            download_folder(source, checkpoint.path, incoming, checkpoint.files)
            target.parent.mkdir(parents=True, exist_ok=True)
            local_files.patiently(lambda: incoming.rename(target))

    def _remove(self, path: str) -> None:
        target, outgoing = (
            inside(self._folder, records.check_checkpoint_path(path)),
            self._in_transit,
        )
        local_files.remove_folder(outgoing)
        if target.exists():  # Renamed first, so that nobody finds half of it.
            local_files.patiently(lambda: target.rename(outgoing))
            local_files.remove_folder(outgoing)
            if not any(target.parent.iterdir()):
                target.parent.rmdir()
        self._ledger["copies"].remove(path)
        self._save_ledger()

    def _point_to(self, path: str) -> None:
        pointer = self._folder / BEST_POINTER
        is_linked = os.name == "nt" or (self._folder / BEST_LINK).is_symlink()
        if is_linked and pointer.exists() and pointer.read_bytes() == path.encode():
            return
        link = self._folder / f"{local_files.TEMPORARY_PREFIX}{secrets.token_hex(6)}"
        try:
            link.symlink_to(Path(path), target_is_directory=True)
            os.replace(link, self._folder / BEST_LINK)
        except OSError as error:
            if os.name != "nt":
                raise
            link.unlink(missing_ok=True)
            logger.debug("Windows refuses the link; %s names the best: %s", pointer, error)
        local_files.write_file(pointer, path.encode())

    def _save_ledger(self) -> None:
        local_files.write_file(self._folder / _LEDGER, json.dumps(self._ledger).encode())

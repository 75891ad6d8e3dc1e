"""`pull`: checkpoints to a local folder, many files at once, continuing where it stopped."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tune_durable.cli import output
from tune_durable.cli.destination import MANIFEST, Destination
from tune_durable.cli.progress import DownloadBar
from tune_durable.errors import OptionError, StorageError
from tune_durable.experiment import Experiment
from tune_durable.figures import format_bytes
from tune_durable.journal import records
from tune_durable.journal.records import CheckpointRecord
from tune_durable.storage import local_files
from tune_durable.storage.base import Entry, Store, join
from tune_durable.storage.location import Location, locate
from tune_durable.storage.names import inside
from tune_durable.threads import parallel_map
from tune_durable.transfer import folders

_MOST_ATTEMPTS = 5
_MOST_METRICS_NAMED = 8


@dataclass(frozen=True)
class Choice:
    everything: bool
    trial: str | None
    #: With `trial`: its best checkpoint, not its latest.
    ranked: bool
    metric: str | None
    mode: str | None


class _File(NamedTuple):
    checkpoint: str
    #: Relative to the experiment, and to the destination.
    source: str
    target: str
    size: int


def local_folder(text: str, source: Location) -> Path:
    scheme, is_uri, _ = text.strip().partition("://")
    if is_uri and scheme.lower() != "file":
        raise OptionError("DEST must be a local folder. To copy to a bucket, use `export`.")
    folder = Path(locate(text).path)
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"{folder} is a file. Give a folder as DEST.")
    is_local = source.filesystem.type_name == "local"
    if is_local and folder.resolve().is_relative_to(Path(source.path).resolve()):
        raise OptionError(f"{folder} lies inside the experiment. Choose a folder outside it.")
    return folder


def pull(
    store: Store, experiment: Experiment, choice: Choice, folder: Path, replace: bool
) -> list[str]:
    """Returns the lines of a summary."""
    destination = Destination(folder)
    for _ in range(_MOST_ATTEMPTS):
        chosen, title = _choose(experiment, choice)
        gone, outcome = _copy(store, experiment.id, chosen, destination, choice.everything, replace)
        if not gone:
            return [f"Pulled {title} into {folder}", outcome]
        experiment.refresh()
        if lost := gone & records.referenced_checkpoints(experiment.moment, experiment.trials):
            others = " All whole checkpoints were pulled." if len(chosen) > len(gone) else ""
            raise StorageError(
                f"{join(store.label, min(lost))} is missing or incomplete. "
                f"Run `tune-durable verify` for the details.{others}"
            )
        if choice.everything and len(chosen) > len(gone):
            return [
                f"Pulled {output.count(len(chosen) - len(gone), 'checkpoint')} into {folder}",
                f"{outcome} The experiment has let go of {len(gone)} more meanwhile.",
            ]
    raise StorageError(
        "The experiment replaces its checkpoints faster than they download. "
        "Raise `num_to_keep`, or pull once it has finished."
    )


def _choose(experiment: Experiment, choice: Choice) -> tuple[list[CheckpointRecord], str]:
    kept = {each.path: each for trial in experiment.trials for each in trial.checkpoints}
    candidates, owner = list(kept.values()), experiment.path
    if choice.trial is not None:
        trial = experiment.trial(choice.trial)
        candidates, owner = trial.checkpoints, f"Trial {trial.id}"
        latest = trial.latest_checkpoint or (candidates[-1].path if candidates else None)
        if latest and not choice.ranked:
            # Under PBT it can be borrowed from a trial that has let go of it.
            return [kept.get(latest) or CheckpointRecord(trial.id, latest, {})], latest
    if not candidates:
        raise OptionError(f"{owner} has no checkpoint. Report one with `tune.report(checkpoint=)`.")
    if choice.everything:
        return candidates, output.count(len(candidates), "checkpoint")
    if not ((choice.metric or experiment.metric) and (choice.mode or experiment.mode)):
        raise OptionError(
            "The experiment does not say what is best. Give --metric and --mode, --trial, or --all."
        )
    metric, mode = experiment.goal(choice.metric, choice.mode)
    if not (best := records.best_of(candidates, lambda each: each.metrics, metric, mode)):
        names = ", ".join(list(candidates[-1].metrics)[:_MOST_METRICS_NAMED]) or "none"
        raise OptionError(f"No checkpoint has a finite {metric!r}. Their metrics include: {names}.")
    return [best], f"{best.path} ({metric} = {records.metric_value(best.metrics, metric):.6g})"


def _copy(
    store: Store,
    run_id: str,
    chosen: Sequence[CheckpointRecord],
    destination: Destination,
    nested: bool,
    replace: bool,
) -> tuple[set[str], str]:
    """Returns the checkpoints that were not whole in storage, and a line about the others."""
    listings = parallel_map(lambda each: folders.list_inside(store, each.path), chosen)
    gone: set[str] = set()
    files: list[_File] = []
    empty: list[str] = []
    for checkpoint, entries in zip(chosen, listings, strict=True):
        if not _is_whole(checkpoint, entries):
            gone.add(checkpoint.path)
            continue
        base = checkpoint.path if nested else ""
        empty += [
            join(base, path) for path in (folders.empty_folders(entries) if entries else [""])
        ]
        files += [
            _File(checkpoint.path, join(checkpoint.path, e.path), join(base, e.path), e.size)
            for e in entries
            # A pulled folder that was used as a checkpoint brings its manifest along.
            if not e.is_folder and e.path != MANIFEST
        ]
    if len(gone) == len(chosen):
        return gone, ""
    # A checkpoint's name is never used twice in a run, so this says what a file holds.
    destination.claim({file.target: f"{run_id}:{file.source}" for file in files}, nested, replace)
    for path in empty:
        local_files.make_folder(inside(destination.folder, path) if path else destination.folder)
    wanted = [
        file
        for file in files
        if not destination.is_complete(file.target, file.size)
        or file.source == join(file.checkpoint, folders.CHECKPOINT_METADATA)
    ]
    gone |= _download(store, wanted, destination.folder)
    destination.discard(file.target for file in files if file.checkpoint in gone)
    fetched = [file.size for file in wanted if file.checkpoint not in gone]
    had = sum(file.checkpoint not in gone for file in files) - len(fetched)
    outcome = f"Fetched {output.count(len(fetched), 'file')} ({format_bytes(sum(fetched))})"
    return gone, outcome + (f"; {had} already there." if had else ".")


def _is_whole(checkpoint: CheckpointRecord, entries: Sequence[Entry]) -> bool:
    if checkpoint.files is None:
        return bool(entries)
    return not folders.missing_files(entries, checkpoint.files)


def _download(store: Store, files: Sequence[_File], folder: Path) -> set[str]:
    """Returns the checkpoints that were deleted meanwhile."""
    gone: set[str] = set()
    bar = DownloadBar(sum(file.size for file in files))

    def fetch(file: _File) -> None:
        try:
            with local_files.replacing(folder / file.target) as temporary:
                bar.begin(temporary)
                store.download(file.source, temporary)
                bar.end(temporary, file.size)
        except FileNotFoundError:
            gone.add(file.checkpoint)

    if sys.stderr.isatty():
        with bar:
            parallel_map(fetch, files)
    else:
        parallel_map(fetch, files)
    return gone

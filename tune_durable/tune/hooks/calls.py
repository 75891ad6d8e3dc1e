"""The hooks around small calls of Ray's on the driver. Each gets the original first."""

import csv
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tune_durable.model import layout
from tune_durable.storage import local_files
from tune_durable.tune import pickling
from tune_durable.tune.driver.manager import stepping
from tune_durable.tune.driver.saves import releasing
from tune_durable.tune.state.logs import appending_summary_writer
from tune_durable.tune.worker.context import DurableStorage


def note_change(original: Callable[[Any], None], trial: Any) -> None:
    original(trial)
    if on_change := getattr(trial.storage, "on_change", None):
        on_change(trial)


def delete_or_release(original: Callable[..., None], fs: Any, fs_path: str) -> None:
    (releasing.get() or original)(fs, fs_path)


class Shuffler:
    """Ray shuffles its futures with the global generator, so timing would steer Tune's sampling."""

    def __init__(self, module: Any) -> None:
        self._module, self._private = module, random.Random()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._private if stepping.get() else self._module, name)


def open_file(path: Any, mode: str = "r", **options: Any) -> Any:
    opener: Any = local_files.open_file if stepping.get() else open
    return opener(path, mode, **options)


def _is_durable(trial: Any) -> bool:
    return isinstance(getattr(trial, "storage", None), DurableStorage)


def retry_denied(original: Callable[..., None], *owners: Any, **named: Any) -> None:
    """For Ray's methods that only make a trial's folder or open its files, so can be repeated."""
    if _is_durable(named.get("trial") or owners[-1]):
        local_files.retry_denied(lambda: original(*owners, **named))
    else:
        original(*owners, **named)


def restore_from_remote(
    original: Callable[..., None], logger: Any, file_name: str, trial: Any
) -> None:
    """Staging already holds the committed log; the stored copy may be older."""
    if not _is_durable(trial):
        original(logger, file_name, trial)


def set_up_csv(original: Callable[..., None], logger: Any, trial: Any) -> None:
    """Ray would order later rows by their own keys, under the header of the earlier ones."""
    retry_denied(original, logger, trial)
    if _is_durable(trial) and logger._trial_continue[trial]:
        path = Path(trial.local_path, layout.PROGRESS_FILE)
        with local_files.open_file(path, "r", newline="") as file:
            columns = next(csv.reader(file))
        logger._trial_csv[trial] = csv.DictWriter(logger._trial_files[trial], columns)


def write_params(original: Callable[..., None], logger: Any, trial: Any, config: Any) -> None:
    """A config can hold a checkpoint or a filesystem, and with it a key."""
    if not _is_durable(trial):
        original(logger, trial, config)
        return
    local_files.retry_denied(lambda: original(logger, trial, config))
    safe = pickling.PickleContext(trial.storage.location, trial.storage).dumps(
        config, for_view=True
    )
    local_files.write_tail(Path(trial.local_path, "params.pkl"), 0, safe)


def start_tensorboard(original: Callable[..., None], logger: Any, trial: Any) -> None:
    from tensorboardX import SummaryWriter

    usual = logger._summary_writer_cls
    if _is_durable(trial) and usual is SummaryWriter:
        logger._summary_writer_cls = appending_summary_writer()
    try:
        retry_denied(original, logger, trial)
    finally:
        logger._summary_writer_cls = usual

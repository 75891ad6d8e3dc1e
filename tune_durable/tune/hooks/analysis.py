"""Lets `ExperimentAnalysis` read a journal: a few requests in all, not several for each trial."""

import io
import json
from collections.abc import Callable
from typing import Any

import pandas
from ray.tune.experiment import Trial

from tune_durable.checkpoints.train_folders import TrainFolders
from tune_durable.model import layout, train_runs
from tune_durable.model.multi_experiment import HAS_SIBLINGS, Siblings
from tune_durable.model.rereading import read_again
from tune_durable.threads import parallel_map
from tune_durable.tune.resume import journal_lookup
from tune_durable.tune.state import loading
from tune_durable.tune.state.trials import load_trials
from tune_durable.tune.worker.context import DurableStorage, pickle_context_at

_PARSED_AT_ONCE = 1 << 20


def initialize(
    original: Callable[..., None],
    analysis: Any,
    experiment_checkpoint_path: Any,
    *,
    storage_filesystem: Any = None,
    trials: Any = None,
    **defaults: Any,
) -> None:
    place = experiment_checkpoint_path
    for_plain_ray = str(place).endswith(".json") or (
        trials and not isinstance(getattr(trials[0], "storage", None), DurableStorage)
    )
    read = None
    if not for_plain_ray:
        storage = trials[0].storage if trials else None
        if storage and str(place) == storage.location.path:
            read = journal_lookup.results_read_ahead(storage.driver)
        read = read or read_again(lambda: _read(place, storage_filesystem))
    if not read:
        original(analysis, place, storage_filesystem=storage_filesystem, trials=trials, **defaults)
        return
    (location, store, state), logs = read
    if not trials:
        pickle_context = pickle_context_at(location)
        if HAS_SIBLINGS in state.records:
            pickle_context.storage.siblings = Siblings.read(store, location.name)
        with loading.explained(state, pickle_context):
            trials = [tracked.trial for tracked in load_trials(state, pickle_context, stub=True)]
        for trial in trials:
            if trial.status == Trial.RUNNING:
                trial.status = Trial.PENDING  # As plain Ray loads it.

    train = TrainFolders(location)

    def rows_under_train(trial: Any) -> list[dict[str, Any]] | None:
        if not (run := train_runs.read(state, trial.trial_id)):
            return None
        rows = _rows(logs.get(f"{trial.relative_logdir}/{layout.RESULT_FILE}", b""))
        train.follow_move(trial.trial_id, run, [*rows, trial.run_metadata.last_result])
        return rows

    def read_rows() -> dict[str, Any]:
        frames = {}
        for trial, rows in zip(trials, parallel_map(rows_under_train, trials), strict=True):
            if (path := f"{trial.relative_logdir}/{layout.RESULT_FILE}") in logs:
                frames[trial.trial_id] = _frame(rows or _rows(logs.pop(path)))
            elif (
                trial.run_metadata.last_result
                and f"{trial.relative_logdir}/{layout.PROGRESS_FILE}" in state.file_sizes
            ):
                frames[trial.trial_id] = analysis._fetch_trial_dataframe(trial)
            else:
                frames[trial.trial_id] = pandas.DataFrame()
        return frames

    # Given the name of a state file, Ray looks for none; these two then stand in for its reading.
    vars(analysis).update(_load_trials=list, _fetch_trial_dataframes=read_rows)
    try:
        state_file = (location / layout.state_file("journal")).path
        original(
            analysis, state_file, storage_filesystem=location.filesystem, trials=trials, **defaults
        )
    finally:
        del analysis._load_trials, analysis._fetch_trial_dataframes


def _read(place: Any, filesystem: Any) -> tuple[journal_lookup.Found, dict[str, bytes]] | None:
    if not (found := journal_lookup.find_journal(place, filesystem)):
        return None
    return found, journal_lookup.read_results(found)


def _rows(log: bytes) -> list[dict[str, Any]]:
    """Many rows at a time, which is faster than each alone, and copies less than all at once."""
    file, rows = io.BytesIO(log), []
    while lines := file.readlines(_PARSED_AT_ONCE):
        rows += json.loads(b"[%b]" % b",".join(lines))
    return rows


def _frame(rows: list[dict[str, Any]]) -> Any:
    return pandas.json_normalize(rows, sep="/") if rows else pandas.DataFrame()

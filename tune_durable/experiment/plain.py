"""An experiment of plain Ray, or an export, as far as its JSON files tell.

It is turned into the records that a journal would hold, so that all else reads both alike. Tune
pickles its list of checkpoints and its mode; the first is made up from the folders and the rows.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from tune_durable.errors import DamagedJournalError
from tune_durable.experiment.ranking import STEP
from tune_durable.experiment.rows import Row, parse_rows
from tune_durable.experiment.sources import Records, difference, usual_files
from tune_durable.journal import layout, records
from tune_durable.journal.codec import expecting_shape, instant, typed
from tune_durable.journal.moment import Moment
from tune_durable.journal.names import SNAPSHOT, Driver, ObjectName
from tune_durable.journal.records import CheckpointRecord, RunRecord, TrialRecord
from tune_durable.storage.base import Entry, Store, join

_HEAD = ObjectName(Driver(0, ""), 0, SNAPSHOT, 1)
_PICKLED, _UNREAD = "CLOUDPICKLE_FALLBACK", "<pickled object>"
#: What Tune calls the metric of a trainable that returns a bare number, or of a search with none.
_ANONYMOUS_METRIC = "_metric"


class Plain:
    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, since: Moment) -> tuple[Moment, Records]:
        listing = self._store.list(recursive=True)
        run, trials, written_at = read_state(self._store, listing)
        sizes = _checkpoint_files(listing)
        wanted = {
            join(trial.folder, layout.RESULT_FILE): trial
            for trial in trials
            if trial.folder and (trial.folder in sizes or _UNREAD in repr(trial))
        }
        logs = usual_files(self._store, wanted)
        for log, trial in wanted.items():
            rows = parse_rows(log, _whole_lines(logs.get(log, b"")))
            _complete(trial, rows, sizes.get(str(trial.folder), {}))
        moment = as_moment(run, trials, written_at)
        moment.file_sizes = {entry.path: entry.size for entry in listing if not entry.is_folder}
        return moment, difference(since, moment)

    def files(self, moment: Moment, paths: Collection[str]) -> dict[str, bytes]:
        files = usual_files(self._store, [path for path in paths if path in moment.file_sizes])
        return {
            path: _whole_lines(content) if path.endswith(layout.RESULT_FILE) else content
            for path, content in files.items()
        }


def _checkpoint_files(listing: Sequence[Entry]) -> dict[str, dict[str, dict[str, int]]]:
    """Their sizes: by trial folder, by checkpoint, and by name."""
    sizes: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for entry in listing:
        match = records.CHECKPOINT_PATH.match(entry.path)
        if match and not entry.is_folder and (name := entry.path[match.end() :]):
            sizes[match["trial"]][match["folder"]][name] = entry.size
    return sizes


def _complete(trial: TrialRecord, rows: list[Row], files: dict[str, dict[str, int]]) -> None:
    """Adds what the state file has only as pickles."""
    last = next((row for row in rows[::-1] if row.get(STEP) == trial.last_result.get(STEP)), {})
    trial.last_result = _with_numbers(trial.last_result, last)
    trial.config = _with_numbers(trial.config, last.get("config"))
    # Only a function's rows name their checkpoint. Nothing is guessed for a class's.
    metrics = {f"{trial.folder}/{row.get('checkpoint_dir_name')}": row for row in rows}
    for path in sorted(files, key=records.checkpoint_index):
        trial.checkpoints.append(
            CheckpointRecord(trial.id, path, metrics.get(path, {}), files[path])
        )
        trial.latest_checkpoint = path


def _with_numbers(stored: Any, logged: Any) -> Any:
    """Tune pickles NumPy's numbers in its state file, and writes them out in its log."""
    if isinstance(stored, dict) and isinstance(logged, dict):
        return {key: _with_numbers(each, logged.get(key)) for key, each in stored.items()}
    if isinstance(stored, list) and isinstance(logged, list) and len(stored) == len(logged):
        return list(map(_with_numbers, stored, logged))
    return logged if stored == _UNREAD and isinstance(logged, int | float | list) else stored


def _whole_lines(log: bytes) -> bytes:
    """Plain Ray copies a log while it grows, so its last row may be cut."""
    last = b"".join(log.splitlines(keepends=True)[-1:])
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        return log if last.endswith(b"\n") else log.removesuffix(last)
    return log


def read_state(
    store: Store, entries: Sequence[Entry]
) -> tuple[RunRecord, list[TrialRecord], float]:
    """The run, its trials without their checkpoints, and when it was last heard of."""
    if not (names := layout.state_files(entries)):
        raise layout.no_experiment(store)
    content = store.get(names[-1])
    try:
        with expecting_shape():
            state = json.loads(content)
            runner = state["runner_data"]
            trials = [_trial(order, *parts) for order, parts in enumerate(state["trial_data"])]
            started = instant(runner["_start_time"])
            metric = runner.get("_metric")
    except (DamagedJournalError, RecursionError) as error:
        raise DamagedJournalError(
            f"{join(store.label, names[-1])} is cut short, or is no state file of plain Ray "
            f"2.7 or later: {error}. Each trial's result.json can be read without it."
        ) from None
    finished = bool(trials) and all(each.status in records.FINISHED_STATUSES for each in trials)
    metric = metric if isinstance(metric, str) and metric != _ANONYMOUS_METRIC else None
    heard = [records.metric_value(trial.last_result, "timestamp") or started for trial in trials]
    run = RunRecord(f"{names[-1]}@{started}", {}, started, metric, None, finished, names)
    return run, trials, max(heard, default=started)


def _trial(order: int, state_text: str, metadata_text: str) -> TrialRecord:
    state, metadata = (
        json.loads(t, object_hook=_without_pickles) for t in (state_text, metadata_text)
    )
    result = metadata["last_result"]
    return TrialRecord(
        typed(state["trial_id"], str),
        order,
        typed(state["status"], str),
        state["relative_logdir"],
        typed(state["config"], dict),
        typed(result, dict),
        None,
    )


def _without_pickles(stored: dict[str, Any]) -> Any:
    return _UNREAD if stored.get("_type") == _PICKLED else stored


def as_moment(run: RunRecord, trials: Sequence[TrialRecord], written_at: float) -> Moment:
    stored = {records.RUN: records.dump(vars(run))}
    for trial in trials:
        stored[records.TRIAL + trial.id] = records.dump(vars(trial) | {"checkpoints": []})
        for number, each in enumerate(trial.checkpoints):
            stored[f"{records.CHECKPOINT}{trial.id}/{number:08d}"] = records.dump(vars(each))
    return Moment(stored, chain=[_HEAD], written_at=written_at)

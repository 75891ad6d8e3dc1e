"""Takes a trial that has started again back to where it is: its logs, statistics and count."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from ray.tune.logger import CSVLoggerCallback
from ray.tune.result import (
    AUTO_RESULT_KEYS,
    DEBUG_METRICS,
    SHOULD_CHECKPOINT,
    TIME_THIS_ITER_S,
    TRAINING_ITERATION,
)

from tune_durable.model import layout
from tune_durable.model.train_runs import PATH_KEY
from tune_durable.session.staging import Staging
from tune_durable.storage import local_files
from tune_durable.tune import compat
from tune_durable.tune.rules import restart
from tune_durable.tune.rules.counters import is_number
from tune_durable.tune.rules.progress import UNKNOWN
from tune_durable.tune.rules.restart import Evidence
from tune_durable.tune.state import logs
from tune_durable.tune.state.tracked import Tracked
from tune_durable.tune.trial_events import Located

logger = logging.getLogger(__name__)

_TUNES_KEYS = {*AUTO_RESULT_KEYS, *DEBUG_METRICS, "done", SHOULD_CHECKPOINT, "experiment_tag"}


class Rewinder:
    def __init__(self, staging: Staging, callbacks: list[Any]) -> None:
        self._staging, self._callbacks = staging, callbacks

    def cut(self, trial: Any, sizes: dict[str, int]) -> None:
        now = self._staging.log_sizes(trial.relative_logdir)
        sizes = {**now, **{name: sizes.get(name, 0) for name in logs.tunes_own(now)}}
        if any(sizes[name] < size for name, size in now.items()):
            for callback in self._callbacks:
                if isinstance(callback, CSVLoggerCallback):
                    CSVLoggerCallback.log_trial_end(callback, trial)  # Its header may be cut.
            self._staging.cut_logs(trial.relative_logdir, sizes)

    def locate(
        self, tracked: Tracked, result: dict[str, Any], train_rows: int | None = None
    ) -> Located | None:
        """Fits the logs to a result that nothing else has seen yet. None if it is as expected.

        `train_rows` are those at the checkpoint that Ray Train went on from.
        """
        trial, progress, is_first = tracked.trial, tracked.progress, tracked.progress.starting
        if is_first and max(progress.logged, progress.delivered) <= progress.mark.steps:
            return None
        if not is_first and (
            not progress.repeats
            or restart.repeats_after(progress.repeats, as_logged(result)) is not None
        ):
            return None
        rows = _read_rows(Path(trial.local_path, layout.RESULT_FILE))
        if len(rows) != progress.logged:  # Tune's JSON logger is switched off.
            rows = [{}] * progress.logged
        if progress.repeats and rows:
            aside = _read_rows(Path(trial.local_path, layout.SET_ASIDE_FILE))
            rows += map(dict, restart.awaited_rows(progress.repeats, aside, rows[-1]))
        tunes_next = _tunes_next(tracked, rows, is_first)
        decision = _decide(tracked, rows, result, tunes_next, is_first, train_rows)
        self._explain(trial, decision, rows)
        kept, redone = rows[: decision.kept], rows[decision.kept :]
        if decision.kept < progress.logged:
            self._set_aside(tracked, kept)
        self._put_back(trial, kept[progress.logged :])
        # Where Tune's count may be right, moving it on could end the trial before its time.
        is_behind = decision.evidence is not Evidence.NOTHING and not (
            redone and redone[0].get(TRAINING_ITERATION) == tunes_next + progress.iteration_offset
        )
        offset, added = progress.iteration_offset, {}
        if is_behind and decision.kept > progress.mark.steps:
            reported = result[TRAINING_ITERATION]
            offset = restart.iteration_offset(kept, decision.missing, reported, tunes_next)
        if decision.repeats and progress.added_keys:
            added = {
                row.get(TRAINING_ITERATION): {k: row[k] for k in progress.added_keys if k in row}
                for row in _read_rows(Path(trial.local_path, layout.SET_ASIDE_FILE))
            }
        return Located(decision.kept, decision.repeats, offset, added)

    def _set_aside(self, tracked: Tracked, kept: list[dict[str, Any]]) -> None:
        trial, progress = tracked.trial, tracked.progress
        sizes, staying = progress.mark.sizes, kept[progress.mark.steps :]
        if staying:
            names = logs.tunes_own(self._staging.log_sizes(trial.relative_logdir))
            files = {n: local_files.read_scratch_file(Path(trial.local_path, n)) for n in names}
            sizes = logs.sizes_after(files, sizes, len(staying), staying[-1], staying[:-1])
        self.cut(trial, sizes)
        tracked.set_statistics(progress.statistics or UNKNOWN)
        for row in kept if progress.statistics == UNKNOWN else staying:
            trial.update_last_result(dict(row))

    def _put_back(self, trial: Any, rows: list[dict[str, Any]]) -> None:
        """They were set aside to be done again, and the trial has passed them by."""
        for row in rows:
            for callback in self._callbacks:
                if isinstance(callback, logs.FILE_LOGGERS):
                    callback.log_trial_result(0, trial, row)
            trial.update_last_result(dict(row))

    def _explain(self, trial: Any, decision: restart.Restart, rows: list[dict[str, Any]]) -> None:
        if decision.missing:
            logger.warning(
                "Trial %s goes on from a state of its own, which is newer than its last stored "
                "row. Its results lack the %d step(s) after training_iteration %s.",
                trial,
                decision.missing,
                rows[-1].get(TRAINING_ITERATION),
            )


def _tunes_next(tracked: Tracked, rows: list[dict[str, Any]], is_first: bool) -> Any:
    """The `training_iteration` of the worker's next result, unless the trainable sets its own."""
    progress = tracked.progress
    if is_first:
        return (tracked.latest.metrics.get(TRAINING_ITERATION, 0) if tracked.latest else 0) + 1
    return rows[progress.logged - 1].get(TRAINING_ITERATION, 0) - progress.iteration_offset + 1


def _decide(
    tracked: Tracked,
    rows: list[dict[str, Any]],
    result: dict[str, Any],
    tunes_next: Any,
    is_first: bool,
    train_rows: int | None,
) -> restart.Restart:
    """`rows` are those that are logged, and after them any that are still set aside."""
    progress, has_checkpoint = tracked.progress, bool(tracked.trial.checkpoint)
    # Callbacks have yet to add to the result, and Train's paths differ at each attempt.
    ignored = {*_TUNES_KEYS, *progress.added_keys, PATH_KEY}
    if not has_checkpoint and result.get(TRAINING_ITERATION) != tunes_next:
        ignored.remove(TRAINING_ITERATION)
    durations = [row.get(TIME_THIS_ITER_S, 0) for row in rows]
    was_due = 0 < (tracked.trial.checkpoint_freq or 0) <= len(rows)
    has_saved = was_due or any(row.get(SHOULD_CHECKPOINT) for row in rows)
    history = restart.History(
        [_without(ignored, row) for row in rows],
        progress.delivered,
        (progress.mark.steps if has_checkpoint else train_rows) if is_first else None,
        progress.repeats[len(rows) - progress.logged :],
        under_ray_train=any(PATH_KEY in row for row in [*rows, result]),
        durations=durations if all(map(is_number, durations)) else (),
        # The trainable may have put anything under `timestamp`.
        circumstances={**result, "timestamp": time.time()},
        lost_checkpoint=is_first and has_saved and not has_checkpoint,
    )
    decision = restart.decide(history, _without(ignored, as_logged(result)))
    # Only a start takes a trial back, and a later result has just failed to repeat the next step.
    if not is_first and decision.kept < progress.logged + bool(decision.repeats):
        return restart.Restart(Evidence.NOTHING, len(rows))
    return decision


def _without(keys: set[str], row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key not in keys}


def _read_rows(path: Path) -> list[dict[str, Any]]:
    log = local_files.read_scratch_file(path) if local_files.exists(path) else b""
    return [json.loads(line) for line in log.splitlines()]


def as_logged(result: dict[str, Any]) -> dict[str, Any]:
    """What of a result the trainable may have chosen, as the log would hold it."""
    chosen = {k: v for k, v in result.items() if k == TRAINING_ITERATION or k not in _TUNES_KEYS}
    reported: dict[str, Any] = json.loads(json.dumps(chosen, cls=compat.ResultEncoder))
    return reported

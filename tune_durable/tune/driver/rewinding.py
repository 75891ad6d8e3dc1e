"""Takes a trial that has started again back to where it is: its logs, statistics and count."""

import json
import logging
from pathlib import Path
from typing import Any

from ray.tune.logger import CSVLoggerCallback
from ray.tune.result import AUTO_RESULT_KEYS, DEBUG_METRICS, TRAINING_ITERATION

from tune_durable.journal import layout
from tune_durable.journal.train_runs import PATH_KEY
from tune_durable.storage import local_files
from tune_durable.transfer.staging import Staging
from tune_durable.tune import compat
from tune_durable.tune.rules import restart
from tune_durable.tune.rules.progress import UNKNOWN
from tune_durable.tune.rules.restart import Evidence
from tune_durable.tune.state import logs
from tune_durable.tune.state.tracked import Tracked

logger = logging.getLogger(__name__)

_TUNES_KEYS = {*AUTO_RESULT_KEYS, *DEBUG_METRICS, "done", "should_checkpoint", "experiment_tag"}


class Rewinder:
    def __init__(self, staging: Staging, callbacks: list[Any]) -> None:
        self._staging, self._callbacks = staging, callbacks
        self._has_warned = False

    def cut(self, trial: Any, sizes: dict[str, int]) -> None:
        now = self._staging.log_sizes(trial.relative_logdir)
        sizes = {**now, **{name: sizes.get(name, 0) for name in logs.tunes_own(now)}}
        if any(sizes[name] < size for name, size in now.items()):
            for callback in self._callbacks:
                if isinstance(callback, CSVLoggerCallback):
                    CSVLoggerCallback.log_trial_end(callback, trial)  # Its header may be cut.
            self._staging.cut_logs(trial.relative_logdir, sizes)

    def rewind(self, tracked: Tracked, result: dict[str, Any]) -> None:
        """For the first result after a start, before anything else has seen it."""
        trial, progress = tracked.trial, tracked.progress
        progress.starting = False
        mark = progress.mark
        if max(progress.logged, progress.delivered) <= mark.steps:
            return
        rows = _read_rows(Path(trial.local_path, layout.RESULT_FILE))
        if len(rows) != progress.logged:  # Tune's JSON logger is switched off.
            rows = [{}] * progress.logged
        first = as_logged(result)
        # Without a checkpoint Tune counts from 1, so any other number is the trainable's own.
        if trial.checkpoint or result.get(TRAINING_ITERATION) == 1:
            first.pop(TRAINING_ITERATION, None)
        history = restart.History(
            rows,
            progress.delivered,
            mark.steps if trial.checkpoint else None,
            progress.repeats,
            under_ray_train=any(PATH_KEY in row for row in [*rows, first]),
        )
        decision = restart.decide(history, first)
        self._explain(trial, decision, rows)
        if decision.kept < len(rows):
            self._set_aside(tracked, rows[: decision.kept])
        if decision.kept > mark.steps:
            at_checkpoint = (
                tracked.latest.metrics.get(TRAINING_ITERATION, 0) if tracked.latest else 0
            )
            progress.iteration_offset = restart.iteration_offset(
                rows[: decision.kept],
                decision.missing,
                result[TRAINING_ITERATION],
                at_checkpoint + 1,
            )
        progress.logged = decision.kept
        progress.expect(decision.repeats)
        if progress.repeats and progress.added_keys:
            progress.added_values = {
                row.get(TRAINING_ITERATION): {k: row[k] for k in progress.added_keys if k in row}
                for row in _read_rows(Path(trial.local_path, layout.SET_ASIDE_FILE))
            }

    def _set_aside(self, tracked: Tracked, kept: list[dict[str, Any]]) -> None:
        trial, progress = tracked.trial, tracked.progress
        sizes, staying = progress.mark.sizes, kept[progress.mark.steps :]
        if staying:
            names = logs.tunes_own(self._staging.log_sizes(trial.relative_logdir))
            files = {n: local_files.read_scratch_file(Path(trial.local_path, n)) for n in names}
            sizes = logs.sizes_after(files, sizes, len(staying), staying[-1])
        self.cut(trial, sizes)
        tracked.set_statistics(progress.statistics or UNKNOWN)
        for row in kept if progress.statistics == UNKNOWN else staying:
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
        if decision.evidence is Evidence.NOTHING and any(rows) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Trial %s started again without a checkpoint, and its results do not show where it "
                "is, so its earlier rows have moved to %s. If it goes on from a state of its own, "
                "report a counter (`epoch`, `step` or `global_step`), and they will stay.",
                trial,
                f"{trial.relative_logdir}/{layout.SET_ASIDE_FILE}",
            )


def _read_rows(path: Path) -> list[dict[str, Any]]:
    log = local_files.read_scratch_file(path) if local_files.exists(path) else b""
    return [json.loads(line) for line in log.splitlines()]


def as_logged(result: dict[str, Any]) -> dict[str, Any]:
    """What of a result the trainable may have chosen, as the log would hold it."""
    chosen = {k: v for k, v in result.items() if k == TRAINING_ITERATION or k not in _TUNES_KEYS}
    reported: dict[str, Any] = json.loads(json.dumps(chosen, cls=compat.ResultEncoder))
    return reported

"""Which checkpoints may go when only the best finished trials are to keep theirs.

Trials are ranked as `get_best_result` ranks them: by their last result, and the earlier one wins
a tie. One that has dropped out can never come back, so applying the rule each time that a trial
finishes leaves what applying it once at the end does.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from tune_durable.errors import OptionError
from tune_durable.journal.records import (
    CHECKPOINT_PATH,
    CheckpointRecord,
    TrialRecord,
    best_of,
    metric_value,
    reported,
)


def expendable(
    trials: Sequence[TrialRecord],
    metric: str,
    mode: str,
    keep_best: int,
    needed: Collection[str] = (),
) -> list[CheckpointRecord]:
    """`needed`: paths that the scheduler, an earlier run or anything else still refers to."""
    if keep_best < 1 or mode not in ("min", "max"):
        raise OptionError(
            f"To keep the best trials, give a number of at least 1 and a mode of 'min' or 'max' "
            f"(got {keep_best!r} and {mode!r})."
        )
    contenders = ranked(trials, metric, mode)
    judged = {trial.id for trial in contenders}
    stays: set[str | None] = set(needed)
    for trial in trials:
        if trial.id not in judged:
            stays.update([trial.latest_checkpoint, *(each.path for each in trial.checkpoints)])
    for trial in contenders[:keep_best]:
        stays.update(_best_and_latest(trial, metric, mode))
    return [
        each
        for trial in contenders
        for each in trial.checkpoints
        if each.path not in stays and _has(each.metrics, metric) and _is_tunes(each, trial)
    ]


def ranked(trials: Iterable[TrialRecord], metric: str, mode: str) -> list[TrialRecord]:
    """The finished trials, best first. One that lacks the metric is not proven worse than any."""

    def place(trial: TrialRecord) -> tuple[bool, float, int]:
        value = metric_value(trial.last_result, metric)
        return value is None, (value or 0) * (-1 if mode == "max" else 1), trial.order

    finished = (t for t in trials if t.status == "TERMINATED" and _has(t.last_result, metric))
    return sorted(finished, key=place)


def _best_and_latest(trial: TrialRecord, metric: str, mode: str) -> Iterable[str | None]:
    best = best_of(trial.checkpoints, lambda each: each.metrics, metric, mode)
    # Under PBT, the checkpoint that it would go on from need not be its own latest.
    own = [best, *trial.checkpoints[-1:]]
    return [trial.latest_checkpoint, *(each.path for each in own if each)]


def _has(metrics: Mapping[str, Any], metric: str) -> bool:
    """NaN counts: it is a result, and the worst."""
    return isinstance(reported(metrics, metric), Real)


def _is_tunes(checkpoint: CheckpointRecord, trial: TrialRecord) -> bool:
    """Ray Train's, and any that the user placed, lie elsewhere or have other names."""
    match = CHECKPOINT_PATH.fullmatch(checkpoint.path)
    return bool(match and match["trial"] == trial.folder)

"""A small file that sums up the journal, so that listing many experiments need not read theirs.

It is derived from a committed state, may lag behind the newest, and is never needed.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tune_durable.errors import DamagedJournalError
from tune_durable.journal.bounded_reads import read_note
from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.journal.names import ROOT
from tune_durable.model import history, records, time_left
from tune_durable.storage.base import Store

SUMMARY_FILE = f"{ROOT}/summary.json"
#: Statuses beside Tune's. It calls a trial TERMINATED even if the search ended before its turn.
NEVER_RAN, INTERRUPTED = "NEVER_RAN", "INTERRUPTED"


class _Standing(NamedTuple):
    id: str
    #: NEVER_RAN is only by its results: it may have been stopped in its first step.
    status: str
    #: From its last result: the metric, and the seconds that it has trained.
    value: float | None
    seconds: float


@dataclass(frozen=True)
class Summary:
    #: The name of the journal object whose state this sums up.
    head: str
    committed_at: float
    finished: bool
    trials_by_state: dict[str, int]
    metric: str | None
    mode: str | None
    best_trial: str | None
    best_value: float | None
    #: None if there is no limit, or it was not recorded.
    planned_trials: int | None
    #: When it will end if it keeps running: by its trials so far, and by `time_budget_s`.
    expected_end: float | None
    deadline: float | None


def status_of(trial: records.TrialRecord, has_started: bool) -> str:
    has_run = has_started or {"training_iteration", "done"} & trial.last_result.keys()
    return NEVER_RAN if trial.status == "TERMINATED" and not has_run else trial.status


def summarize(state: ExperimentState, trials: Iterable[records.TrialRecord]) -> Summary:
    run = records.read_run(state)
    return _summary(state, run, [_standing(trial, run.metric) for trial in trials])


def _standing(trial: records.TrialRecord, metric: str | None) -> _Standing:
    value = records.metric_value(trial.last_result, metric) if metric else None
    seconds = max(records.metric_value(trial.last_result, "time_total_s") or 0, 0)
    return _Standing(trial.id, status_of(trial, has_started=False), value, seconds)


def _summary(state: ExperimentState, run: records.RunRecord, standings: list[_Standing]) -> Summary:
    ranked = [(each.value, each.id) for each in standings if each.value is not None]
    choose = max if run.mode == "max" else min
    best = choose(ranked, key=lambda pair: pair[0]) if ranked and run.mode else (None, None)
    if any(each.status == NEVER_RAN for each in standings):
        started = {key.rpartition("/")[0] for key in state.under(history.START)}
        standings = [
            e._replace(status="TERMINATED") if e.status == NEVER_RAN and e.id in started else e
            for e in standings
        ]
    extent = history.read_one(state, history.EXTENT, history.Extent) or history.Extent()
    planned = None if extent.trials is None else max(extent.trials, len(standings))
    return Summary(
        head=str(state.head),
        committed_at=state.written_at,
        finished=run.finished,
        trials_by_state=dict(Counter(each.status for each in standings).most_common()),
        metric=run.metric,
        mode=run.mode,
        best_trial=best[1],
        best_value=best[0],
        planned_trials=planned,
        expected_end=_expected_end(state, standings, planned) if planned else None,
        deadline=extent.deadline,
    )


def _expected_end(state: ExperimentState, standings: list[_Standing], planned: int) -> float | None:
    if not any(each.status == "TERMINATED" for each in standings):
        return None  # How soon trials fail says nothing of how long the others take.
    ran = [each for each in standings if each.status != NEVER_RAN]
    ended = [each.seconds for each in ran if each.status in records.FINISHED_STATUSES]
    rest = [each for each in ran if each.status not in records.FINISHED_STATUSES]
    begun = [each.seconds for each in rest if each.seconds or each.status == "RUNNING"]
    to_come = planned - len(standings) + len(rest) - len(begun)
    seconds = time_left.estimate(ended, begun, to_come, history.seconds_with_a_driver(state))
    return None if seconds is None else state.written_at + seconds


class Summarizer:
    """Renders the file for one driver, parsing only the trials that have changed."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[bytes, _Standing]] = {}

    def render(self, state: ExperimentState) -> bytes:
        run, seen = records.read_run(state), {}
        for key, data in state.under(records.TRIAL).items():
            known = self._seen.get(key)
            if not known or known[0] != data:
                known = data, _standing(records.parse_trial(key, data), run.metric)
            seen[key] = known
        self._seen = seen
        return records.dump(vars(_summary(state, run, [each for _, each in seen.values()])))


def read_summary(store: Store) -> Summary | None:
    """None if it is absent, cut short, too large or of format 2: the journal has the answer."""
    try:
        return history.parse(SUMMARY_FILE, read_note(store, SUMMARY_FILE), Summary)
    except (FileNotFoundError, DamagedJournalError):
        return None

"""`status`: who is writing, and how far the experiment has come."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tune_durable.errors import DamagedJournalError, NewerFormatError
from tune_durable.experiment import Experiment, require_moment
from tune_durable.journal import layout, records
from tune_durable.journal.behind import copy_behind, folders_to_list
from tune_durable.journal.holder import THIS_MACHINE
from tune_durable.journal.lease import Claim
from tune_durable.storage.base import Store
from tune_durable.storage.credentials import redact
from tune_durable.threads import parallel_map


@dataclass
class Writer:
    #: "active", "silent", "dead", "released", "unknown" (its claim is cut short) or "none".
    state: str
    host: str | None = None
    pid: int | None = None
    last_heard_seconds: float | None = None


@dataclass
class Best:
    id: str
    status: str
    folder: str | None
    value: float | None
    config: dict[str, Any]
    last_result: dict[str, Any]
    latest_checkpoint: str | None


@dataclass
class OtherRun:
    run: int
    trials: int | None = None
    finished: bool | None = None
    commit_age_seconds: float | None = None
    error: str | None = None


@dataclass
class Status:
    """Its fields are the keys of `status --json`."""

    path: str
    run: int
    finished: bool
    writer: Writer
    committed_at: float
    commit_age_seconds: float
    trials: int
    trials_by_state: dict[str, int]
    metric: str | None
    mode: str | None
    best_trial: Best | None
    other_runs: list[OtherRun]
    versions: dict[str, str]
    notices: list[str]


def read_status(
    experiment: Experiment, metric: str | None = None, mode: str | None = None
) -> Status:
    store = experiment.store
    asked = metric or mode
    metric, mode = metric or experiment.metric, mode or experiment.mode
    best = _best(experiment, *experiment.goal(metric, mode)) if asked or (metric and mode) else None
    others = [number for number in experiment.runs if number != experiment.run]
    return Status(
        path=experiment.path,
        run=experiment.run,
        finished=experiment.finished,
        writer=_writer(Claim.newest(store)),
        committed_at=experiment.committed_at,
        commit_age_seconds=_age(experiment.committed_at),
        trials=len(experiment.trials),
        trials_by_state=dict(Counter(trial.status for trial in experiment.trials).most_common()),
        metric=metric,
        mode=mode,
        best_trial=best,
        other_runs=parallel_map(lambda number: _other_run(store, number), others),
        versions=experiment.versions,
        notices=list(
            _notices(store, experiment, is_newest=experiment.run > max(others, default=-1))
        ),
    )


def _age(then: float) -> float:
    # The writer's clock may be ahead of ours.
    return round(max(time.time() - then, 0.0), 3)


def _writer(claim: Claim | None) -> Writer:
    if claim is None:
        return Writer("none")
    if claim.holder is None:
        return Writer("released" if claim.released else "unknown")
    host, pid = claim.holder.host, claim.holder.pid
    if claim.released:
        return Writer("released", host, pid)
    silence = None if claim.last_heard is None else _age(claim.last_heard)
    if THIS_MACHINE.has_died(claim.holder):
        return Writer("dead", host, pid, silence)
    is_heard = silence is not None and silence <= claim.holder.lease_timeout
    return Writer("active" if is_heard else "silent", host, pid, silence)


def _best(experiment: Experiment, metric: str, mode: str) -> Best | None:
    if not (trial := experiment.best_trial(metric, mode)):
        return None
    return Best(
        trial.id,
        trial.status,
        trial.folder,
        records.metric_value(trial.last_result, metric),
        _redacted(trial.config),
        _redacted(trial.last_result),
        trial.latest_checkpoint,
    )


def _redacted(value: Any) -> Any:
    """A config may name its data by a URI that has credentials in it."""
    if isinstance(value, Mapping):
        return {key: _redacted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def _other_run(store: Store, number: int) -> OtherRun:
    try:
        moment = require_moment(store, number)
        finished = records.read_run(moment).finished
    except (DamagedJournalError, NewerFormatError, FileNotFoundError) as error:
        return OtherRun(number, error=str(error))
    return OtherRun(number, len(moment.under(records.TRIAL)), finished, _age(moment.written_at))


def _notices(store: Store, experiment: Experiment, is_newest: bool) -> Iterator[str]:
    if is_newest and (state := layout.newer_plain_state(store.list(), experiment.moment)):
        yield (
            f"Plain Ray has continued this experiment since ({state}), and its work is not shown "
            "here. A resume with tune_durable adopts it."
        )
    elif is_newest:
        folders = folders_to_list(experiment.trials)
        listings = parallel_map(lambda folder: store.list(folder, recursive=True), folders)
        behind = copy_behind(experiment.trials, chain.from_iterable(listings), store.label)
        # A live driver deletes a checkpoint only after a later commit.
        if behind and require_moment(store).head == experiment.moment.head:
            yield str(behind)
    if experiment.moment.dropped:
        yield "Part of the journal is damaged and was passed over. Run `tune-durable verify`."

"""`status`: who is writing, and how far the experiment has come."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from rich.console import Group
from rich.live import Live

from tune_durable.cli import output
from tune_durable.errors import DamagedJournalError, NewerFormatError, StorageError
from tune_durable.experiment import Experiment, require_moment
from tune_durable.journal import layout, records
from tune_durable.journal.behind import copy_behind, folders_to_list
from tune_durable.journal.holder import THIS_MACHINE
from tune_durable.journal.lease import Claim
from tune_durable.storage.base import Store
from tune_durable.storage.credentials import redact
from tune_durable.threads import parallel_map

_LONGEST_CONFIG = 400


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


def read_status(store: Store, run: int | None, metric: str | None, mode: str | None) -> Status:
    experiment = Experiment(store, run)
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


def show(status: Status, as_json: bool) -> None:
    if as_json:
        output.show_json(asdict(status))
    else:
        output.show(_render(status))


def watch(read: Callable[[], Status], interval: float, as_json: bool) -> None:
    """Redraws on a terminal. Elsewhere it appends: as JSON, one line for each refresh."""
    if as_json or not sys.stdout.isatty():
        for status in _refreshes(read, interval):
            if as_json:
                output.show_json(asdict(status), one_line=True)
            else:
                output.show(_render(status), "")
        return
    with Live(console=output.console(), auto_refresh=False) as live:
        for status in _refreshes(read, interval):
            live.update(_render(status), refresh=True)


def _refreshes(read: Callable[[], Status], interval: float) -> Iterator[Status]:
    status = read()
    yield status
    while not status.finished:
        time.sleep(interval)
        try:
            status = read()
        except StorageError as error:
            # The run outlasts an outage, and so should whoever watches it.
            output.show_error(f"{error} Still watching.")
        else:
            yield status


def _render(status: Status) -> Group:
    states = ", ".join(f"{number} {state}" for state, number in status.trials_by_state.items())
    rows = [
        ("Experiment", status.path),
        ("Run", f"{status.run}, {'finished' if status.finished else 'unfinished'}"),
        ("Writer", _describe_writer(status.writer)),
        ("Last commit", output.ago(status.commit_age_seconds)),
        ("Trials", f"{status.trials}: {states}" if states else "none yet"),
        *_describe_best(status),
    ]
    for other in status.other_runs:
        summary = other.error or (
            f"{output.count(other.trials or 0, 'trial')}, "
            f"{'finished' if other.finished else 'unfinished'}, "
            f"last commit {output.ago(other.commit_age_seconds)}"
        )
        label = "Earlier run" if other.run < status.run else "Later run"
        rows.append((label, f"--run {other.run}: {summary}"))
    return Group(output.fields(rows), *(output.line(each, "yellow") for each in status.notices))


def _describe_writer(writer: Writer) -> str:
    who = f"process {writer.pid} on {writer.host}"
    heard = f"last heard {output.ago(writer.last_heard_seconds)}"
    return {
        "active": f"{who}, {heard}",
        "silent": f"{who} has gone silent, {heard}; a resume can take over",
        "dead": f"none: {who} has died, {heard}; a resume takes over at once",
        "released": f"none: {who} has left" if writer.host else "none",
        "unknown": "a driver that is just starting, or died as it did",
        "none": "none",
    }[writer.state]


def _describe_best(status: Status) -> Iterator[tuple[str, str]]:
    if not (status.metric and status.mode):
        yield "Best trial", "give --metric and --mode to rank the trials"
    elif not (best := status.best_trial):
        yield "Best trial", f"no trial's last result has a finite {status.metric}"
    else:
        config = json.dumps(best.config, ensure_ascii=False)
        yield "Best trial", f"{best.id}, {status.metric} = {best.value:.6g} ({status.mode})"
        yield "  config", config[:_LONGEST_CONFIG] + ("..." if config[_LONGEST_CONFIG:] else "")
        if best.latest_checkpoint:
            yield "  checkpoint", best.latest_checkpoint

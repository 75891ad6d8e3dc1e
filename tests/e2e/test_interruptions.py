"""Signals, errors and lost workers leave each trial resumable, and each step logged once."""

import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
from ray import tune

import tune_durable
from tests.support import checks, searches
from tune_durable import DurableSyncConfig
from tune_durable.checkpoints.upload_marks import MARKS, UploadMark
from tune_durable.journal.experiment_state import GARBAGE
from tune_durable.journal.lease import Claim
from tune_durable.journal.reader import read_state
from tune_durable.storage.backends.local import LocalStore

TWO = {"grid": [0.3, 0.5], "config": {"steps": 6, "every": 2, "pause": 0.05}}
#: So that only a flush, and no periodic commit, can have stored what a test finds.
FLUSH_ONLY = {"commit_period": 3600}


def failing(tmp_path, at, once=False, **spec):
    (tmp_path / "failing").touch()
    fail = {"at": at, "while": str(tmp_path / "failing"), "once": once}
    return {
        "grid": [0.5],
        **spec,
        "config": {**TWO["config"], "fail": fail, **spec.get("config", {})},
    }


@pytest.mark.parametrize(
    ("name", "user_handler", "status"),
    [
        ("SIGTERM", None, signal.SIGTERM),
        pytest.param("SIGTERM", "SIGTERM", 7, marks=pytest.mark.variant),
        ("SIGINT", "SIGINT", 7),
    ],
)
def test_a_signal_flushes_and_then_reaches_its_handler(
    here, drive, tmp_path, name, user_handler, status
):
    kill = {"after": 3, "signal": name}
    first = drive(TWO, tmp_path, kill=kill, durable=FLUSH_ONLY, user_handler=user_handler).finish()

    assert (first.status, first.handled) == (status, bool(user_handler)), first.log
    stored = tune_durable.open_experiment(tmp_path / "exp")
    assert len(stored.results()) == len(first.steps) >= 3
    assert "TERMINATED" not in {trial.status for trial in stored.trials}
    assert Claim.newest(LocalStore(tmp_path / "exp")).released
    searches.restore(TWO, tmp_path / "exp").fit()
    checks.assert_each_step_once(tmp_path / "exp", trials=2, steps=6)


def test_a_callbacks_error_flushes_off_the_main_thread_too(here, tmp_path):
    arguments = (3, TWO, tmp_path, DurableSyncConfig(**FLUSH_ONLY))
    thread = threading.Thread(target=searches.run_until, args=arguments)
    thread.start()
    thread.join()
    assert len(tune_durable.open_experiment(tmp_path / "exp").results()) == 3
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]

    tuner = searches.restore(TWO, tmp_path / "exp")
    tuner.fit()

    checks.assert_each_step_once(tmp_path / "exp", trials=2, steps=6)
    assert tuner._local_tuner._run_config.callbacks[0].results == 12
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == handlers


def test_trials_cut_short_by_fail_fast_resume(here, tmp_path):
    spec = failing(tmp_path, 2, once=True, grid=[0.1, 0.2, 0.3], failures={"fail_fast": True})
    assert searches.tuner_of(spec, tmp_path, DurableSyncConfig()).fit().num_errors == 1

    results = searches.restore(spec, tmp_path / "exp").fit()

    assert sorted(len(result.metrics_dataframe) for result in results) == [1, 6, 6]


def test_a_retried_trial_logs_each_step_once_under_the_right_columns(here, tmp_path):
    config = {"every": 4, "steps": 7, "late_metric_from": 5}
    spec = failing(tmp_path, 7, once=True, failures={"max_failures": 1}, config=config)

    class Derive(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            result["twice"] = 2 * result["step"]

    tuner = searches.tuner_of(spec, tmp_path, DurableSyncConfig(), None, [Derive()])

    result = tuner.fit()[0]

    assert list(result.metrics_dataframe["twice"]) == [2, 4, 6, 8, 10, 12, 14]
    checks.assert_each_step_once(tmp_path / "exp", trials=1, steps=7)
    folder = checks.trial_folders(tmp_path / "exp")[0]
    assert [row["step"] for row in checks.rows_of(folder, "set_aside.jsonl")] == [5, 6]
    assert list(result.metrics_dataframe["late"].dropna()) == [-5, -6, -7]
    assert tuner._local_tuner._run_config.callbacks[0].results == 7


def test_a_lost_worker_without_a_checkpoint_starts_again_with_clean_logs(here, tmp_path):
    def kill_worker():
        row = checks.rows_of(next(staged.glob("*/result.json")).parent)[0]
        psutil.Process(row["pid"]).kill()

    class Locate(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            nonlocal staged
            staged = Path(trial.local_experiment_path)

    staged = None
    spec = {
        "grid": [0.5],
        "failures": {"max_failures": 1},
        "config": {"every": 0, "steps": 6, "pause": 0.1},
    }
    searches.tuner_of(
        spec, tmp_path, DurableSyncConfig(), None, [Locate(), searches.At(3, kill_worker)]
    ).fit()

    checks.assert_each_step_once(tmp_path / "exp", trials=1, steps=6)
    assert (
        checks.rows_of(checks.trial_folders(tmp_path / "exp")[0], "set_aside.jsonl")[0]["step"] == 1
    )


def test_errors_are_appended_and_a_late_metric_shifts_no_column(here, tmp_path):
    spec = failing(tmp_path, 4, config={"late_metric_from": 3})
    searches.tuner_of(spec, tmp_path, DurableSyncConfig()).fit()
    tune_durable.install()
    assert searches.restore(spec, tmp_path / "exp", resume_errored=True).fit().num_errors == 1
    (tmp_path / "failing").unlink()

    assert searches.restore(spec, tmp_path / "exp", resume_errored=True).fit().num_errors == 0

    checks.assert_each_step_once(tmp_path / "exp", trials=1, steps=6)
    assert next(tmp_path.glob("exp/*/error.txt")).read_text().count("Failure #") == 2


@pytest.mark.parametrize("searcher", [pytest.param(None, marks=pytest.mark.variant), "optuna"])
def test_restarted_trials_keep_to_the_concurrency_limit(here, tmp_path, searcher):
    spec = failing(tmp_path, 1, samples=2 if searcher else 4, at_once=1, searcher=searcher)
    del spec["grid"]
    tune_durable.install()
    assert searches.tuner_of(spec, tmp_path).fit().num_errors == spec["samples"]
    (tmp_path / "failing").unlink()
    alive = []

    class Count(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            alive.append(sum(not trial.is_finished() for trial in trials))

    tuner = searches.restore(spec, tmp_path / "exp", restart_errored=True)
    tuner._local_tuner._run_config.callbacks.append(Count())
    results = tuner.fit()

    assert max(alive) == 1
    assert [len(result.metrics_dataframe) for result in results] == [6] * spec["samples"]
    assert len(tune_durable.open_experiment(tmp_path / "exp").trials) == spec["samples"]


def test_a_half_uploaded_checkpoint_is_swept_and_pending_deletions_survive(here, drive, tmp_path):
    spec = {"grid": [0.5], "keep": 1, "config": {"steps": 12, "pause": 0.1}}
    drive(spec, tmp_path, kill={"after": 7}, durable={"commit_period": 0}).die()
    experiment = tmp_path / "exp"
    assert read_state(LocalStore(experiment)).under(GARBAGE)
    trial = tune_durable.open_experiment(experiment).trials[0]
    half = experiment / f"{trial.latest_checkpoint[:-6]}{int(trial.latest_checkpoint[-6:]) + 1:06d}"
    half.mkdir(exist_ok=True)
    (half / "state.json").write_text("[99")
    step = trial.checkpoints[-1].metrics["step"] + 1
    checks.write_files({UploadMark(f"{trial.folder}/{half.name}", step).path: b""}, experiment)
    saved_by_hand = checks.write_files({"model": b"x"}, half.with_name("checkpoint_000050"))
    (experiment / trial.folder / "notes.txt").write_text("mine")
    used = {each.name for each in checks.checkpoints_of(half.parent)}
    resumed_at = trial.checkpoints[-1].metrics["step"]

    tune_durable.install()
    searches.restore(spec, experiment).fit()

    checks.assert_each_step_once(experiment, trials=1, steps=12)
    assert not used & {
        row["checkpoint_dir_name"] for row in checks.rows_of(half.parent)[resumed_at:]
    }
    assert checks.checkpoints_of(half.parent)[:-1] == [saved_by_hand]
    assert not (experiment / MARKS).exists()
    assert (half.parent / "notes.txt").read_text() == "mine"


def test_a_trial_whose_checkpoint_is_gone_takes_the_one_before(here, tmp_path, messages):
    spec = {"grid": [0.5], "config": {"steps": 8, "every": 2}}
    searches.run_until(5, spec, tmp_path, DurableSyncConfig())
    latest = tune_durable.open_experiment(tmp_path / "exp").trials[0].latest_checkpoint
    os.truncate(tmp_path / "exp" / latest / "weights.bin", 1)

    searches.restore(spec, tmp_path / "exp").fit()

    checks.assert_each_step_once(tmp_path / "exp", trials=1, steps=8)
    assert [m for m in messages if "has 1 bytes" in m and m.endswith("checkpoint_000000.")]
    [folder] = checks.trial_folders(tmp_path / "exp")
    assert [row["step"] for row in checks.rows_of(folder, "set_aside.jsonl")] == [3, 4, 5]


def test_an_unpicklable_scheduler_gets_one_warning_and_the_run_goes_on(here, tmp_path, messages):
    scheduler = tune.schedulers.ASHAScheduler(metric="score", mode="max", grace_period=6)
    scheduler.lock = threading.Lock()
    options = {
        "config": searches.space_of(TWO),
        "name": "exp",
        "scheduler": scheduler,
        "verbose": 0,
    }
    options.update(storage_path=str(tmp_path), sync_config=DurableSyncConfig(commit_period=0))
    with pytest.raises(tune.TuneError):
        tune.run(searches.train, callbacks=[searches.At(5, searches.interrupt)], **options)
    assert len([m for m in messages if "scheduler cannot be pickled" in m]) == 1

    tune.run(searches.train, resume=True, **options)

    checks.assert_each_step_once(tmp_path / "exp", trials=2, steps=6)


def test_a_time_budget_is_not_renewed_by_a_resume(here, tmp_path):
    config = searches.space_of({"grid": [0.5], "config": {"steps": 10**6, "pause": 0.05}})
    options = {"name": "exp", "storage_path": str(tmp_path), "verbose": 0}
    options.update(config=config, sync_config=DurableSyncConfig(), resume="AUTO")
    budgets = []

    class AtSetup(tune.Callback):
        def __init__(self, stopper):
            self.setup = lambda **info: budgets.append(stopper._budget)

    for _ in range(2):
        stopper = tune.stopper.TimeoutStopper(600)
        callbacks = [AtSetup(stopper), searches.At(5, searches.interrupt)]
        with pytest.raises(tune.TuneError):
            tune.run(searches.train, callbacks=callbacks, stop=stopper, **options)
        budgets.append(stopper._budget)
    assert 600 == budgets[0] > budgets[1] == budgets[2] > budgets[3]


def test_rows_that_were_set_aside_count_in_no_statistic(here, tmp_path):
    def train(config):
        first_try = not (tmp_path / "tried").exists()
        (tmp_path / "tried").touch()
        scores = {0: 0.25, 1: 0.99, 2: 0.89} if first_try else {1: 0.25, 2: 0.25, 3: 0.25}
        for step, score in scores.items():
            searches.api.report({"step": step, "score": score})
        assert not first_try

    config = DurableSyncConfig()
    analysis = tune.run(
        train, storage_path=str(tmp_path), sync_config=config, max_failures=1, verbose=0
    )

    assert set(analysis.trials[0].metric_analysis["score"].values()) == {0.25}


def test_hyperband_does_not_wait_for_trials_that_a_resume_skips(here, tmp_path):
    spec = {"scheduler": "hyperband", "samples": 8, "class": True, "config": {"steps": 8}}
    searches.run_until(2, spec, tmp_path, DurableSyncConfig())
    tuner = searches.restore(spec, tmp_path / "exp", resume_unfinished=False)

    assert tuner.fit().num_terminated == 8

    brackets = tuner._local_tuner._tune_config.scheduler._hyperbands[0]
    assert {len(bracket.current_trials()) for bracket in brackets} == {0}

"""A search that is killed at random moments ends exactly as one that never was.

`make soak` sets SOAK_SEEDS. To replay one case: SOAK_SEEDS=7 pytest -k "asha-7".
"""

import os
import random
import signal

import pytest

import tune_durable
from tests.support import checks

ONE_AT_A_TIME = {"cpus": 2, "at_once": 1, "samples": 5}
# These pause trials and need several alive; their decisions do not depend on which runs first.
POPULATION = {"cpus": 2, "grid": [0.2, 0.9, 0.4, 0.7], "class": True}
EXACT = {
    "asha": {**ONE_AT_A_TIME, "scheduler": "asha", "searcher": "limited", "keep": 1},
    "hyperband": {**POPULATION, "scheduler": "hyperband", "grid": [n / 10 for n in range(1, 8)]},
    "pbt-sync": {**POPULATION, "scheduler": "pbt-sync", "keep": 1},
    "custom": {**ONE_AT_A_TIME, "scheduler": "custom", "stopper": True, "class": True},
    "median": {**ONE_AT_A_TIME, "scheduler": "median", "searcher": "hyperopt"},
    "repeater": {**ONE_AT_A_TIME, "searcher": "repeater", "samples": 6, "scheduler": "asha"},
    "grid": {
        **ONE_AT_A_TIME,
        "grid": [n / 20 for n in range(1, 12)],
        "samples": 1,
        "scheduler": "asha",
    },
    "own-searcher": {**ONE_AT_A_TIME, "searcher": "custom", "stopper": True},
    "optuna": {**ONE_AT_A_TIME, "searcher": "optuna"},
    "resizing": {**ONE_AT_A_TIME, "scheduler": "resizing", "cpus": 1, "samples": 2},
}
EXACT |= {f"{name}-background": {**EXACT[name], "background": True} for name in EXACT}
# What these decide depends on which trial gets a free CPU first.
TIMING_DEPENDENT = {
    "bohb": {"scheduler": "bohb", "searcher": "custom", "samples": 7, "class": True},
    "pbt": {"scheduler": "pbt", "samples": 4, "keep": 2},
    "pbt-background": {"scheduler": "pbt", "samples": 4, "keep": 2, "background": True},
    "pb2": {"scheduler": "pb2", "samples": 4, "keep": 2, "class": True},
}
IN_EVERY_TEST_RUN = {
    "asha",
    "hyperband",
    "pbt-sync",
    "custom",
    "median-background",
    "pbt-background",
    "bohb",
    "resizing",
}


def cases(searches):
    if seeds := os.environ.get("SOAK_SEEDS"):
        return [(name, int(seed)) for seed in seeds.split() for name in searches]
    return [(name, 0) for name in searches if name in IN_EVERY_TEST_RUN]


def spec_for(search, chance):
    config = {"steps": 8, "every": chance.choice([1, 2, 3]), "pause": 0.02, "save_pause": 0.03}
    if not search.get("class") and search.get("scheduler") in ("pbt", "resizing"):
        config["every"] = 1  # A function can only be paused at a step with a checkpoint.
    return {**search, "seed": chance.randrange(1000), "config": config}


def run_with_kills(drive, spec, folder, chance, rows):
    kills = 0
    for _ in range(3 if "SOAK_SEEDS" in os.environ else 2):
        kill = {"after": chance.randint(2, max(rows // 3, 2)), "delay": chance.uniform(0, 0.06)}
        durable = {"auto_resume": True, "commit_period": chance.choice([0, 0, 0.1])}
        durable["background_uploads"] = spec.get("background", False)
        run = drive(spec, folder, kill=kill, durable=durable).finish()
        assert run.status in (-signal.SIGKILL, 0), run.log
        kills += run.status != 0
    assert kills
    return drive(spec, folder / "exp", mode="restore", durable=None).succeed().summary


def assert_stored_as_asked(experiment, spec):
    stored = tune_durable.open_experiment(experiment)
    assert stored.finished
    for folder in checks.trial_folders(experiment):
        checks.assert_logs_agree(folder)
    wanted = {each.path for trial in stored.trials for each in trial.checkpoints}
    wanted |= {trial.latest_checkpoint for trial in stored.trials} - {None}
    found = {
        checkpoint.relative_to(experiment).as_posix()
        for trial in stored.trials
        for checkpoint in checks.checkpoints_of(experiment / trial.folder)
    }
    assert found == wanted
    assert all(len(trial.checkpoints) <= spec.get("keep", 99) for trial in stored.trials)


@pytest.mark.parametrize(("name", "seed"), cases(EXACT))
def test_kills_change_no_config_decision_or_row(drive, tmp_path, name, seed):
    chance = random.Random(f"{name} {seed}")
    spec = spec_for(EXACT[name], chance)
    undisturbed = drive(spec, tmp_path / "calm").succeed().summary

    killed = run_with_kills(drive, spec, tmp_path / "killed", chance, undisturbed["tally"])

    assert killed == undisturbed
    assert not killed["errors"]
    assert_stored_as_asked(tmp_path / "killed/exp", spec)


@pytest.mark.parametrize(("name", "seed"), cases(TIMING_DEPENDENT))
def test_kills_lose_no_trial_and_double_no_step(drive, tmp_path, name, seed):
    chance = random.Random(f"{name} {seed}")
    spec = spec_for(TIMING_DEPENDENT[name], chance)

    killed = run_with_kills(drive, spec, tmp_path, chance, rows=18)

    assert not killed["errors"]
    assert len(killed["trials"]) == spec["samples"]
    assert sum(len(trial["steps"]) for trial in killed["trials"]) == killed["tally"]
    for trial in killed["trials"]:
        if name == "bohb":
            assert trial["steps"] == list(range(1, len(trial["steps"]) + 1))
        else:
            assert trial["steps"][-1] == 8
    assert_stored_as_asked(tmp_path / "exp", spec)

"""An experiment stored under Ray 2.40, on the newest Ray. Part of `make test-matrix`."""

import os
from pathlib import Path

import pytest

import tune_durable
from tests.support import checks
from tests.support.drivers import Driver

SPEC = {
    "grid": [0.3, 0.5, 0.7],
    "at_once": 1,
    "keep": 2,
    "objects": True,
    "config": {"steps": 6, "pause": 0.2},
    "distributions": {
        "uniform": [0, 1],
        "quniform": [0, 1, 0.5],
        "loguniform": [1, 8],
        "qloguniform": [1, 8, 1],
        "randn": [0, 1],
        "qrandn": [0, 1, 0.5],
        "randint": [1, 8],
        "qrandint": [2, 8, 2],
        "lograndint": [1, 8],
        "qlograndint": [2, 8, 2],
        "choice": [[1, 2]],
    },
}
WAYS = {
    "restore": ("exp", {"mode": "restore", "durable": None}),
    "auto_resume": ("", {"durable": {"auto_resume": True}}),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_readable_and_resumes(tmp_path, way):
    older = Path(os.environ["OLDER_PYTHON"]).absolute()
    Driver(
        "local", SPEC, tmp_path, python=older, kill={"after": 10}, durable={"commit_period": 0.1}
    ).die()
    stored = tune_durable.open_experiment(tmp_path / "exp")
    assert stored.versions["ray"].startswith("2.40.")
    assert len(stored.results()) >= 7

    folder, job = WAYS[way]
    resumed = Driver("local", SPEC, tmp_path / folder, **job).succeed()

    assert len(resumed.steps) < 18
    checks.assert_each_step_once(tmp_path / "exp", trials=3, steps=6)
    configs = [trial.config for trial in tune_durable.open_experiment(tmp_path / "exp").trials]
    assert [(config["data"], config["drawn"]) for config in configs] == [
        (configs[0]["data"], 3)
    ] * 3

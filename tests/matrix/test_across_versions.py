"""An experiment stored under Ray 2.40, on the newest Ray. Part of `make test-matrix`."""

import os
from pathlib import Path

import tune_durable
from tests.support import checks
from tests.support.drivers import Driver

SPEC = {"grid": [0.3, 0.5, 0.7], "at_once": 1, "keep": 2, "config": {"steps": 6, "pause": 0.2}}


def test_it_is_readable_and_resumes(tmp_path):
    older = Path(os.environ["OLDER_PYTHON"]).absolute()
    Driver(
        "local", SPEC, tmp_path, python=older, kill={"after": 10}, durable={"commit_period": 0.1}
    ).die()
    stored = tune_durable.open_experiment(tmp_path / "exp")
    assert stored.versions["ray"].startswith("2.40.")
    assert len(stored.results()) >= 7

    resumed = Driver("local", SPEC, tmp_path / "exp", mode="restore", durable=None).succeed()

    assert len(resumed.steps) < 18
    checks.assert_each_step_once(tmp_path / "exp", trials=3, steps=6)

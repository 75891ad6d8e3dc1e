"""The patch for forks of Ray, applied to a copy of the installed one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests.support import checks
from tests.support.drivers import ROOT, environment

INSTALLED = Path(ray.__file__).parent
SCRIPT = ROOT / "patches/apply.py"
CONTROLLER = "tune/execution/tune_controller.py"

# Each row is logged by the driver in the middle of its run, when every hook is in place.
WATCH_THE_DRIVER = """
import runpy, sys
from ray.tune import Experiment
from ray.tune.execution.tune_controller import TuneController
from ray.tune.logger import JsonLoggerCallback

before = TuneController.__init__, Experiment.__init__
log = JsonLoggerCallback.log_trial_result

def watched(*arguments):
    assert (TuneController.__init__, Experiment.__init__) == before
    print("plugin:", TuneController.plugin is not None, flush=True)
    log(*arguments)

JsonLoggerCallback.log_trial_result = watched
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def apply(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """The environment of a process that imports a patched copy of the installed Ray."""
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(INSTALLED, site / "ray", copy_function=os.symlink)
    before = (INSTALLED / CONTROLLER).read_bytes()
    assert apply(site / "ray").returncode == 0
    assert (INSTALLED / CONTROLLER).read_bytes() == before
    return {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}


def test_it_is_killed_and_resumed_with_its_constructors_untouched(patched, drive, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\n{WATCH_THE_DRIVER}")
    python.chmod(0o755)
    where = {"python": python, "env": patched}
    spec = {"grid": [0.1, 0.2, 0.3, 0.4], "at_once": 2, "config": {"steps": 6, "pause": 0.15}}
    job = {"kill": {"after": 14, "delay": 0.1}, "durable": {"commit_period": 0.1}}

    first = drive(spec, tmp_path / "a", **job, **where).die()
    (tmp_path / "a").rename(tmp_path / "b")
    second = drive(spec, tmp_path / "b/exp", mode="restore", durable=None, **where)
    second.succeed()

    checks.assert_each_step_once(tmp_path / "b/exp", trials=4, steps=6)
    assert len(second.steps) < 4 * 6
    for driver in first, second:
        assert "plugin: True" in driver.log
        assert "plugin: False" not in driver.log


def test_only_an_experiment_that_opts_in_is_changed(patched, tmp_path):
    script = """
import sys, tune_durable
from ray.tune import Experiment
from ray.tune.execution.tune_controller import TuneController

def kinds(config):
    experiment = Experiment("exp", lambda _: 0, storage_path=sys.argv[1], sync_config=config)
    assert "_storage_context_cls" not in vars(experiment)
    controller = TuneController.__new__(TuneController, storage=experiment.storage)
    print(type(controller).__name__, type(experiment.storage.syncer).__name__)

kinds(None), kinds(tune_durable.DurableSyncConfig()), kinds(None)
tune_durable.uninstall()
print(TuneController.plugin)
"""
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, env=environment(**patched)).splitlines() == [
        b"TuneController _FilesystemSyncer",
        b"DurableController DurableSyncer",
        b"TuneController _FilesystemSyncer",
        b"None",
    ]

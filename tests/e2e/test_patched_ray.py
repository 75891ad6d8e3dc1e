"""The patch for forks of Ray, applied to a copy of the installed one."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests.support import checks
from tests.support.drivers import ROOT, environment
from tune_durable.tune import compat

INSTALLED = Path(ray.__file__).parent
SCRIPT = ROOT / "patches/apply.py"
PATCH = ROOT / "patches/tune-plugin-point.patch"
CONTROLLER, EXPERIMENT = "tune/execution/tune_controller.py", "tune/experiment/experiment.py"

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


@pytest.fixture
def fork(tmp_path):
    """A checkout's worth of the files that the script reads."""
    for name in "_version.py", CONTROLLER, EXPERIMENT:
        checks.write_files({name: (INSTALLED / name).read_bytes()}, tmp_path / "fork/python/ray")
    return tmp_path / "fork"


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """The environment of a process that imports a patched copy of the installed Ray."""
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(INSTALLED, site / "ray", copy_function=os.symlink)
    before = (INSTALLED / CONTROLLER).read_bytes()
    assert apply(site / "ray").returncode == 0
    assert (INSTALLED / CONTROLLER).read_bytes() == before
    return {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}


def test_it_is_killed_and_resumed_with_its_constructors_untouched(patched, start, tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable}\n{WATCH_THE_DRIVER}")
    python.chmod(0o755)
    where = {"python": python, "env": patched}
    spec = {"grid": [0.1, 0.2, 0.3, 0.4], "at_once": 2, "config": {"steps": 6, "pause": 0.15}}
    job = {"kill": {"after": 14, "delay": 0.1}, "durable": {"commit_period": 0.1}}

    first = start("local", spec, tmp_path / "a", **job, **where).die()
    (tmp_path / "a").rename(tmp_path / "b")
    second = start("local", spec, tmp_path / "b/exp", mode="restore", durable=None, **where)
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


def test_the_patch_holds_added_lines_only():
    text = PATCH.read_text()
    lines = text[text.index("--- a/") :].splitlines()
    assert [line for line in lines if not line.startswith(("+", "@@ ", "--- a/"))] == []


def test_the_script_accepts_the_rays_that_the_package_does():
    script = runpy.run_path(str(SCRIPT))
    assert script["OLDEST_RAY"] == compat.OLDEST_RAY
    assert script["NEWEST_RAY"] == compat.NEWEST_TESTED_RAY


@pytest.mark.skipif(ray.__version__ != "2.61.0", reason="The line numbers are those of 2.61.0.")
def test_git_applies_it_as_the_script_does(fork, tmp_path):
    by_git = shutil.copytree(fork, tmp_path / "by git")
    subprocess.run(["git", "apply", "--unidiff-zero", PATCH], cwd=by_git, check=True)
    apply(fork)
    assert checks.files_of(fork) == checks.files_of(by_git)


def test_it_follows_moved_lines_applies_once_and_reverses(fork):
    apply(fork)
    patched = checks.files_of(fork)
    apply(fork, "--reverse")
    for name in CONTROLLER, EXPERIMENT:
        (fork / "python/ray" / name).write_bytes(b"#\n" * 9 + (INSTALLED / name).read_bytes())
    moved = checks.files_of(fork)

    assert [apply(fork).stdout.count("Changed") for _ in range(2)] == [2, 0]
    assert {n: d.removeprefix(b"#\n" * 9) for n, d in checks.files_of(fork).items()} == patched
    assert apply(fork, "--reverse").returncode == 0
    assert checks.files_of(fork) == moved


@pytest.mark.parametrize("version", ["2.35.0", "2.62.0", "3.0.0.dev0"])
def test_another_version_is_refused_unless_its_base_is_named(fork, version):
    (fork / "python/ray/_version.py").write_text(f'version = "{version}"\n')
    before = checks.files_of(fork)
    refused = apply(fork)
    assert refused.returncode == 1
    assert f"This is Ray {version}" in refused.stderr
    assert checks.files_of(fork) == before
    assert apply(fork, "--based-on", "2.61").stdout.count("Changed") == 2


def test_nothing_is_written_if_one_place_is_missing(fork):
    file = fork / "python/ray" / EXPERIMENT
    file.write_text(file.read_text().replace("_storage_context_cls", "_renamed"))
    before = checks.files_of(fork)
    assert "builds the storage, and found 0" in apply(fork).stderr
    assert checks.files_of(fork) == before


@pytest.mark.parametrize("reverse", [[], ["--reverse"]])
@pytest.mark.parametrize(
    ("name", "words"),
    [(CONTROLLER, "An extension's way"), (EXPERIMENT, "It must not be pickled")],
)
def test_a_patch_that_the_fork_has_edited_is_left_alone(fork, name, words, reverse):
    apply(fork)
    file = fork / "python/ray" / name
    file.write_text(file.read_text().replace(words, "Reworded"))
    before = checks.files_of(fork)
    assert f"{name} have been edited" in apply(fork, *reverse).stderr
    assert checks.files_of(fork) == before


def test_windows_line_ends_stay(fork):
    file = fork / "python/ray" / CONTROLLER
    file.write_bytes(before := file.read_bytes().replace(b"\n", b"\r\n"))
    assert apply(fork).stdout.count("Changed") == 2
    apply(fork, "--reverse")
    assert file.read_bytes() == before


def test_a_folder_without_ray_is_refused(tmp_path):
    assert "neither a checkout of Ray" in apply(tmp_path).stderr

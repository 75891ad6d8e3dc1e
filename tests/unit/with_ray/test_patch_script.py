"""The script that applies the patch for forks of Ray, on copies of the files that it changes."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests.support import checks
from tests.support.drivers import ROOT
from tune_durable.tune import compat

INSTALLED = Path(ray.__file__).parent
SCRIPT = ROOT / "patches/apply.py"
PATCH = ROOT / "patches/tune-plugin-point.patch"
CONTROLLER, EXPERIMENT = "tune/execution/tune_controller.py", "tune/experiment/experiment.py"


def apply(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


@pytest.fixture
def fork(tmp_path):
    """A checkout's worth of the files that the script reads."""
    for name in "_version.py", CONTROLLER, EXPERIMENT:
        checks.write_files({name: (INSTALLED / name).read_bytes()}, tmp_path / "fork/python/ray")
    return tmp_path / "fork"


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

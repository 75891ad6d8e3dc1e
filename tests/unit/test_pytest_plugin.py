"""`pytest --tune-durable`, run on small suites. Counting experiments is in the end-to-end tests."""

import pytest

from tests.support.suites import run_suite


def test_without_the_flag_it_imports_no_ray_and_changes_nothing(tmp_path):
    output = run_suite(
        tmp_path,
        """
        import os, sys

        def test_it():
            assert "tune_durable.pytest_plugin" in sys.modules
            assert "ray" not in sys.modules
            assert "PYTHONPATH" not in os.environ
        """,
    )
    assert "1 passed" in output
    assert "journal" not in output


def test_it_waits_for_tune_and_outlasts_an_uninstall(tmp_path):
    output = run_suite(
        tmp_path,
        """
        import sys, pytest, tune_durable

        def test_before_tune():
            assert "ray" not in sys.modules

        @pytest.mark.parametrize("time", [1, 2])
        def test_after(time):
            import ray.tune

            assert sys.modules["tune_durable.tune.config"].installation.active
            tune_durable.uninstall()
        """,
        "--tune-durable",
    )
    assert "3 passed" in output
    assert "tune_durable: 0 experiments went through the journal" in output


@pytest.mark.parametrize(
    "first", ["from ray import tune", "from tune_durable import DurableSyncConfig"]
)
def test_a_subprocess_has_it_and_keeps_its_own_sitecustomize(tmp_path, first):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = True")
    script = (
        f"import sys; assert 'ray' not in sys.modules; {first}; "
        "assert sys.modules['tune_durable.tune.config'].installation.active; "
        "assert sys.modules['sitecustomize'].MINE"
    )
    output = run_suite(
        tmp_path,
        f"""
        import subprocess, sys

        def test_it():
            subprocess.run([sys.executable, "-c", {script!r}], check=True)
        """,
        "--tune-durable",
        PYTHONPATH=str(tmp_path / "site"),
    )
    assert "1 passed" in output

"""A worker that lacks the package, or has another version of it."""

import pytest

from tests.support import checks
from tune_durable import __version__, open_experiment

SPEC = {"grid": [0.5], "failures": {"max_failures": -1}}


@pytest.mark.parametrize(
    ("hook", "named"),
    [
        ("lose_the_package", "no tune_durable"),
        pytest.param("have_another_version", "tune_durable 0.0.1", marks=pytest.mark.variant),
    ],
)
def test_it_trains_nothing_and_the_search_resumes_once_it_is_mended(drive, tmp_path, hook, named):
    unfit = {"runtime_env": {"worker_process_setup_hook": f"tests.support.unfit_workers.{hook}"}}
    durable = {"auto_resume": True}

    refused = drive(SPEC, tmp_path, durable=durable, init=unfit).fail()

    assert f"has {named}, and the driver has tune_durable {__version__}" in refused.log
    assert not refused.steps
    assert not list(tmp_path.glob("exp/*/error.txt"))
    assert not open_experiment(tmp_path / "exp").finished
    drive(SPEC, tmp_path, durable=durable).succeed()
    checks.assert_each_step_once(tmp_path / "exp", trials=1, steps=4)

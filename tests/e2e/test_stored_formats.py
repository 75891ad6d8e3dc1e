"""What a release has stored opens whole, and resumes, in every later one.

Each folder of `tests/formats/` was written by the format version that it is named after, from
`SPEC`: once to its end, and once until its sixth result. Each is from the oldest Ray and Python
that it supported, so that all later ones must open it. Never rewrite one.
"""

import shutil
from pathlib import Path

import pytest

import tune_durable
from tests.support import checks, searches
from tune_durable.cli.app import run as command_line

SPEC = {
    "grid": [0.3, 0.5, 0.7],
    "at_once": 1,
    "keep": 1,
    "scheduler": "custom",
    "config": {"steps": 3, "every": 2},
}
FORMATS = sorted((Path(__file__).parents[1] / "formats").iterdir())


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize(("state", "rows"), [("finished", 9), ("unfinished", 6)])
def test_it_opens_whole_and_resumes(here, tmp_path, stored, state, rows):
    experiment = shutil.copytree(stored / state, tmp_path / "exp")
    opened = tune_durable.open_experiment(experiment)
    assert (opened.finished, len(opened.results())) == (state == "finished", rows)
    assert command_line(["verify", str(experiment)]) == 0
    tune_durable.install()

    tuner = searches.restore(SPEC, experiment)
    tuner.fit()

    checks.assert_each_step_once(experiment, trials=3, steps=3)
    assert tuner._local_tuner._run_config.callbacks[0].results == 9
    assert len(tuner._local_tuner._tune_config.scheduler.trials) == 3

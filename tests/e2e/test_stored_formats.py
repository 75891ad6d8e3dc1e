"""What a release has stored resumes in every later one.

Each folder of `tests/formats/` was written by the format version that it is named after.
`1/finished` and `1/unfinished` are from `SPEC`: once to its end, and once until its sixth result.
`tests.support.formats` says how the others were made. Never rewrite one.
"""

import shutil

import pytest
from ray import tune

import tune_durable
from tests.support import checks, formats, searches
from tune_durable.cli.app import run as command_line

SPEC = {
    "grid": [0.3, 0.5, 0.7],
    "at_once": 1,
    "keep": 1,
    "scheduler": "custom",
    "config": {"steps": 3, "every": 2},
}


@pytest.mark.parametrize(("state", "rows"), [("finished", 9), ("unfinished", 6)])
def test_it_opens_whole_and_resumes(here, tmp_path, state, rows):
    experiment = shutil.copytree(formats.FOLDER / "1" / state, tmp_path / "exp")
    opened = tune_durable.open_experiment(experiment)
    assert (opened.finished, len(opened.results())) == (state == "finished", rows)
    assert command_line(["verify", str(experiment)]) == 0
    tune_durable.install()

    tuner = searches.restore(SPEC, experiment)
    tuner.fit()

    checks.assert_each_step_once(experiment, trials=3, steps=3)
    assert tuner._local_tuner._run_config.callbacks[0].results == 9
    assert len(tuner._local_tuner._tune_config.scheduler.trials) == 3


def resume(experiment, run, **options):
    """Returns how many results the experiment's callback has had, from its very start."""
    tuner = tune.Tuner.restore(str(experiment), run.trainable, **options)
    assert not tuner.fit().errors
    assert tune_durable.open_experiment(experiment).finished
    assert command_line(["verify", str(experiment)]) == 0
    for trial in tune_durable.open_experiment(experiment).trials:
        checks.assert_logs_agree(experiment / trial.folder)
    return tuner._local_tuner._run_config.callbacks[0].results


@pytest.mark.parametrize(
    ("version", "name"), [each for each in formats.ALL if "two-runs" not in each]
)
def test_it_resumes_to_the_rows_of_an_undisturbed_run(here, tmp_path, version, name):
    experiment, (run,) = formats.copy_of(name, tmp_path, version), formats.BY_VERSION[version][name]
    undisturbed = formats.undisturbed(name, 1, version)
    if not run.kills:
        tune_durable.install()  # Only an unfinished experiment brings the package in by itself.

    results = resume(experiment, run, resume_errored=name == "failed")

    assert formats.rows_by_trial(experiment) == undisturbed
    assert results == sum(map(len, undisturbed)) - run.inherited


def test_of_two_runs_the_later_resumes_in_place_and_the_earlier_from_an_export(here, tmp_path):
    experiment, exported = formats.copy_of("two-runs", tmp_path), tmp_path / "exported"
    earlier, later = formats.EXPERIMENTS["two-runs"]
    earlier_rows = formats.rows_by_trial(experiment, run=1)

    resume(experiment, later)

    assert formats.rows_by_trial(experiment) == formats.undisturbed("two-runs", 2)
    assert formats.rows_by_trial(experiment, run=1) == earlier_rows
    assert command_line(["export", str(experiment), str(exported), "--run=1"]) == 0
    tune_durable.install()

    resume(exported, earlier)

    assert formats.rows_by_trial(exported) == formats.undisturbed("two-runs", 1)

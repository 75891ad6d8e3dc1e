"""What a release has stored resumes in every later one.

Each folder of `tests/formats/` was written by the format version that it is named after.
`1/finished` and `1/unfinished` are from `SPEC`: once to its end, and once until its sixth result.
`tests.support.formats` says how the others were made. Never rewrite one.
"""

import shutil

import pytest
import ray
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


WITH_TESTS_OF_THEIR_OWN = {"two-runs", "ray-train", "damaged", "mirrored", "large-file"}


@pytest.mark.parametrize(
    ("version", "name"), [each for each in formats.ALL if each[1] not in WITH_TESTS_OF_THEIR_OWN]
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


def second(name, folder):
    return formats.copy_of(name, folder, 2), *formats.BY_VERSION[2][name]


@pytest.mark.skipif(
    [int(part) for part in ray.__version__.split(".")[:2]] < [2, 61],
    reason="Ray 2.61 stored it, and an older Ray need not read what a newer one wrote.",
)
@pytest.mark.parametrize("version", [2, pytest.param(3, marks=pytest.mark.variant)])
def test_a_search_under_ray_train_goes_on_from_its_checkpoints(
    here, tmp_path, monkeypatch, version
):
    experiment = formats.copy_of("ray-train", tmp_path, version)
    (run,) = formats.BY_VERSION[version]["ray-train"]
    saved = sorted(map(str, tmp_path.glob("train-*/checkpoint_2*")))
    monkeypatch.setattr(searches, "train", run.trainable)
    # Running the script again is what gives Train the new storage root.
    spec = {**run.spec_under(tmp_path), "name": "ray-train"}
    config = tune_durable.DurableSyncConfig(auto_resume=True)

    assert not searches.tuner_of(spec, tmp_path, config).fit().errors

    assert formats.rows_by_trial(experiment) == formats.undisturbed("ray-train", 1, version)
    paths = list(tune_durable.open_experiment(experiment).results()["checkpoint_path"])
    assert paths[:3] == saved[:3]  # Train had recorded the third, and no commit had.
    # Train never listed the fourth. Only format 3 has the mark that allows its deletion.
    unproven = [saved[3]] if version == 2 else []
    assert sorted(map(str, tmp_path.glob("train-*/checkpoint_2*"))) == sorted(paths + unproven)
    assert command_line(["verify", str(experiment)]) == 0


def test_a_damaged_checkpoint_is_neither_loaded_nor_deleted(here, tmp_path):
    experiment, run = second("damaged", tmp_path)
    (damaged,) = experiment.glob(f"*/{run.damaged}")
    before = checks.files_of(damaged)

    assert not tune.Tuner.restore(str(experiment), run.trainable).fit().errors

    assert formats.rows_by_trial(experiment) == formats.undisturbed("damaged", 1, 2)
    assert checks.files_of(damaged) == before


def test_a_mirror_catches_up_with_its_resumed_search_and_a_copy_of_it_resumes(here, tmp_path):
    experiment, run = second("mirrored", tmp_path)
    mirror = tmp_path / "mirror"
    copy = shutil.copytree(mirror, tmp_path / "copy")
    # The stored mirror is at the place where this search was made.
    tune_durable.install(tune_durable.DurableSyncConfig(mirrors=[tune_durable.Mirror(mirror)]))

    resume(experiment, run)
    tune_durable.install(tune_durable.DurableSyncConfig())
    resume(copy, run)

    for each in experiment, mirror, copy:
        assert formats.rows_by_trial(each) == formats.undisturbed("mirrored", 1, 2)


def test_a_file_that_was_too_large_for_the_journal_stays_whole(here, tmp_path):
    experiment, run = second("large-file", tmp_path)

    resume(experiment, run)

    assert formats.rows_by_trial(experiment) == formats.undisturbed("large-file", 1, 2)
    (file,) = experiment.glob(f"*/{formats.LARGE_FILE}")
    is_whole = file.read_bytes() == formats.large_content()  # A diff of it would take minutes.
    assert is_whole

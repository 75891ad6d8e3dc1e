"""What a release has stored opens whole. `tests.support.formats` says how each was made."""

import json

import pytest

import tune_durable
from tests.support import checks, formats
from tune_durable.cli.app import run as command_line

RUNS = [(name, n + 1) for name, runs in formats.EXPERIMENTS.items() for n in range(len(runs))]


@pytest.mark.parametrize(("name", "number"), RUNS)
def test_every_trial_and_row_is_there(tmp_path, name, number):
    experiment, run = formats.copy_of(name, tmp_path), formats.EXPERIMENTS[name][number - 1]

    opened = tune_durable.open_experiment(experiment, run=number)

    assert opened.finished == (not run.kills)
    assert [trial.status for trial in opened.trials] == [status for status, _ in run.trials]
    assert formats.rows_by_trial(experiment, number) == [
        rows[:count]
        for rows, (_, count) in zip(formats.undisturbed(name, number), run.trials, strict=False)
    ]


@pytest.mark.parametrize(("name", "number"), RUNS)
def test_every_checkpoint_holds_the_state_of_its_step(tmp_path, name, number):
    opened = tune_durable.open_experiment(formats.copy_of(name, tmp_path), run=number)
    checkpoints = [each for trial in opened.trials for each in trial.checkpoints]

    assert checkpoints
    for index, checkpoint in enumerate(checkpoints):
        folder = opened.download(checkpoint, tmp_path / str(index))
        state = json.loads((folder / ("w:0.npy" if name == "colon" else "state.json")).read_text())
        assert state == [checkpoint.metrics["step"], checkpoint.metrics["score"]]


@pytest.mark.parametrize(("name", "number"), RUNS)
def test_it_verifies_and_reading_changes_nothing(tmp_path, name, number):
    experiment = formats.copy_of(name, tmp_path)
    before = checks.files_of(experiment)

    for command in "status", "verify":
        assert command_line([command, str(experiment), f"--run={number}"]) == 0

    assert checks.files_of(experiment) == before

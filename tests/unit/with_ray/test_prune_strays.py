"""`prune`, and what a worker uploaded after its driver had lost sight of it."""

from pathlib import Path

import pytest

from tests.support import checks, driven
from tests.support.stored import command
from tune_durable import DurableSyncConfig, prune
from tune_durable.storage.local import LocalStore
from tune_durable.transfer.upload_marks import UploadMark, list_marks


@pytest.fixture(autouse=True)
def _in_place_of_a_cluster(monkeypatch, tmp_path_factory):
    session = str(tmp_path_factory.mktemp("session"))
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: session)
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")


def advance(run, trial, step):
    run.controller._process_trial_result(trial, {"loss": step, "training_iteration": step})
    number = trial.storage.current_checkpoint_index + 1
    checks.write_files({"model": b"kept"}, Path(trial.path, f"checkpoint_{number:06d}"))
    run.checkpoint(trial)


@pytest.mark.parametrize("has_ended", [True, False])
def test_an_upload_goes_only_if_it_is_marked_given_up_and_done_again(tmp_path, has_ended):
    run, place = driven.Driven(tmp_path, DurableSyncConfig()), tmp_path / "exp"
    advance(run, trial := run.start_trial(), 1)
    run.controller._capture.book[trial].give_up_numbers(count=3)
    advance(run, trial, 2)
    if has_ended:
        run.controller.stop_trial(trial)
    run.controller.cleanup()
    first, proven, ahead, unmarked, latest, not_given_up = (
        f"{trial.relative_logdir}/checkpoint_{number:06d}" for number in range(6)
    )
    marks = [UploadMark(proven, 2), UploadMark(ahead, 3), UploadMark(not_given_up, 2)]
    uploads = {f"{each}/model": b"stray" for each in (proven, ahead, unmarked, not_given_up)}
    checks.write_files(uploads | {each.path: b"" for each in marks}, place)
    goal = {"metric": "loss", "mode": "min"}

    plan = prune(place, 2, **goal, confirm=True)

    assert (plan.checkpoints, plan.leftovers) == ({}, {proven: len(b"stray")})
    left = {each.relative_to(place).as_posix() for each in place.glob("*/checkpoint_*")}
    assert left == {first, ahead, unmarked, latest, not_given_up}
    assert sorted(list_marks(LocalStore(place))) == marks[1:]
    assert command("verify", place).code == 0
    assert prune(place, 2, **goal).bytes == 0

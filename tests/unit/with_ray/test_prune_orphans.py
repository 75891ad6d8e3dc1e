"""`prune`, and what a worker uploaded after its driver had lost sight of it."""

from pathlib import Path

import pytest
from ray.train._internal.session import _TrainingResult

from tests.support import checks, driven
from tests.support.searches import api
from tests.support.stored import command
from tune_durable import DurableSyncConfig, prune
from tune_durable.checkpoints.upload_marks import UploadMark, list_marks
from tune_durable.storage.backends.local import LocalStore
from tune_durable.tune.trial_events import DriverLost, SaveRequested
from tune_durable.tune.worker import reports


def advance(run, trial, step):
    run.controller._process_trial_result(trial, {"loss": step, "training_iteration": step})
    number = trial.storage.current_checkpoint_index + 1
    checks.write_files({"model": b"kept"}, Path(trial.path, f"checkpoint_{number:06d}"))
    run.checkpoint(trial)


@pytest.mark.parametrize("has_ended", [True, False])
def test_an_upload_goes_only_if_it_is_marked_given_up_and_done_again(tmp_path, has_ended):
    run, place = driven.Driven(tmp_path, DurableSyncConfig()), tmp_path / "exp"
    advance(run, trial := run.start_trial(), 1)
    run.controller.dispatch(trial, DriverLost([trial.storage.current_checkpoint_index + 1]))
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


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize(
    ("asked", "answers", "left"),
    [(2, [1], [0, 1]), (2, [2], [0, 2]), (2, [2, 1], [0, 1, 2]), (1, [2], [0, 1, 2])],
    ids=["second dropped", "first dropped", "both out of order", "first not asked for"],
)
def test_of_two_saves_the_one_that_a_pause_drops_goes_whichever_answers_first(
    tmp_path, in_background, asked, answers, left
):
    run, place = driven.Driven(tmp_path, DurableSyncConfig()), tmp_path / "exp"
    controller, trial = run.controller, run.start_trial()
    ended = {"key": reports.UploadReport({"model": 4}, None, {})}
    advance(run, trial, 1)
    controller._process_trial_result(trial, {"loss": 2, "training_iteration": 2})
    controller._queued_trial_decisions.clear()
    for _ in range(asked):
        controller.dispatch(trial, SaveRequested())
    paths = {number: f"{trial.relative_logdir}/checkpoint_{number:06d}" for number in (1, 2)}
    for path in paths.values():
        checks.write_files({f"{path}/model": b"kept", UploadMark(path, 2).path: b""}, place)

    for number in answers:
        saved = api.Checkpoint((place / paths[number]).as_posix(), trial.storage.storage_filesystem)
        if in_background:
            setattr(saved, reports.MESSAGE, reports.Ticket("key", {"model": 4}, 0, ended))
        controller._on_saving_result(trial, _TrainingResult(saved, dict(trial.last_result)))
    controller._schedule_trial_stop(trial)
    controller._set_trial_status(trial, "RUNNING")
    advance(run, trial, 3)
    controller.cleanup()
    prune(place, 1, metric="loss", mode="min", confirm=True)

    stored = sorted(int(each.name[-6:]) for each in place.glob("*/checkpoint_*"))
    assert stored[:-1] == left
    assert command("verify", place).code == 0

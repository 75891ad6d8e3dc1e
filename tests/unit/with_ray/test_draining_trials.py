"""A real controller, fed by hand, whose trial waits for a background upload."""

from pathlib import Path
from unittest import mock

import pytest
from ray.train._internal.session import _TrainingResult

from tests.support import driven
from tests.support.searches import api
from tune_durable import DurableSyncConfig
from tune_durable.tune.worker.reports import MESSAGE, Ticket, UploadReport

STORED = {"key": UploadReport({}, None, {})}


@pytest.fixture
def uploading(tmp_path):
    run = driven.Driven(tmp_path, DurableSyncConfig(background_uploads=True))
    controller, trial = run.controller, run.start_trial()
    run.report(trial)
    path = Path(trial.path, "checkpoint_000000").as_posix()
    setattr(saved := api.Checkpoint(path), MESSAGE, Ticket("key", {}, 0))
    controller._process_trial_save(trial, _TrainingResult(saved, dict(trial.last_result)))
    controller._trial_to_actor[trial], controller._actor_to_trial["actor"] = "actor", trial
    controller._actor_manager, controller._schedule_trial_task = mock.MagicMock(), mock.Mock()
    yield controller, trial
    run.manager.abandon()


def test_a_scheduler_sees_it_as_saving_until_it_has_paused(uploading):
    controller, trial = uploading
    controller._execute_action(trial, "PAUSE", after_save=True)
    assert (trial.status, trial.is_saving) == ("RUNNING", True)
    assert controller._awaited_decision(trial) is None

    controller._schedule_trial_task.call_args.kwargs["on_result"](trial, STORED)

    assert (trial.status, trial.is_saving, bool(trial.checkpoint)) == ("PAUSED", False, True)


def test_its_error_is_kept_when_a_stopper_ends_the_search_meanwhile(uploading):
    controller, trial = uploading
    controller._trial_task_failure(trial, ValueError("its own"))
    assert trial.status == "RUNNING"

    controller.request_stop_experiment()
    controller._stop_experiment_if_needed()

    assert trial.status == "ERROR" and "its own" in Path(trial.error_file).read_text()

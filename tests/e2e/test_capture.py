"""Moments that a kill seldom hits, built by hand on a real controller."""

import enum
import sys

from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.schedulers import TrialScheduler

from tests.support.driven import Driven
from tune_durable import DurableSyncConfig
from tune_durable.storage.location import locate
from tune_durable.tune.pickling import Binding


def test_a_trial_that_was_saving_for_a_pause_catches_up_after_two_kills(here, tmp_path):
    driven = Driven(tmp_path, DurableSyncConfig())
    driven.start_trial()
    pausing = driven.start_trial()
    driven.report(pausing)
    pausing.temporary_state.saving_to = object()
    driven.controller._cached_trial_decisions[pausing.trial_id] = TrialScheduler.PAUSE
    driven.flush()

    for _ in range(2):
        resumed = TuneController(
            storage=driven.controller._storage, resume_config=tune.ResumeConfig()
        )
        resumed.checkpoint(force=True, wait=True)
        assert [trial.trial_id for trial in resumed._catching_up] == [pausing.trial_id]


def test_a_class_of_the_script_is_the_scripts_again_after_a_resume(tmp_path, monkeypatch):
    def define():
        return enum.Enum("Phase", ["WARM", "ARMED"], module="__main__")

    binding = Binding(locate(tmp_path))
    stored = binding.dumps({"phase": define().ARMED})
    assert binding.loads(stored)["phase"].name == "ARMED"

    monkeypatch.setattr(sys.modules["__main__"], "Phase", current := define(), raising=False)

    assert binding.loads(stored)["phase"] is current.ARMED

"""Stand-ins and placeholders that plain Ray accepts, so we do too."""

import pytest
from ray import tune
from ray.tune.experiment import Trial

from tests.support.driven import Driven, never_runs
from tune_durable import DurableSyncConfig, install
from tune_durable.tune.driver.delivery import ErrorDeferringCallbacks
from tune_durable.tune.rules.preemption import Saving


class Listener(tune.Callback):
    def __init__(self):
        self.heard = []

    def on_trial_result(self, iteration, trials, trial, result, **_):
        self.heard.append(result)


@pytest.fixture
def driven(tmp_path):
    yield (driven := Driven(tmp_path, DurableSyncConfig()))
    driven.manager.abandon()


def test_callbacks_are_handed_a_result_of_none():
    callbacks = ErrorDeferringCallbacks([listener := Listener()])
    callbacks.on_trial_result(iteration=0, trials=None, trial=None, result=None)
    assert listener.heard == [None]
    assert not callbacks.take_added_keys()


def test_a_trainable_that_is_no_class_starts_and_is_never_told_to_save(driven, monkeypatch):
    controller, trial = driven.controller, driven.start_trial()
    monkeypatch.setattr(Trial, "get_trainable_cls", lambda trial: trial.trainable_name)
    registry = controller._capture.registry
    controller.dispatch(trial, registry.starting(registry[trial]))
    assert controller._preemption._savings == {trial.trainable_name: Saving.NEVER}


def test_a_tuner_takes_the_run_config_of_ray_train_as_in_plain_ray(tmp_path):
    train = pytest.importorskip("ray.train.v2.api.config")
    install()
    tune.Tuner(never_runs, run_config=train.RunConfig(name="exp", storage_path=str(tmp_path)))
    assert tune.Tuner.can_restore(str(tmp_path / "exp"))

"""A study hears of the results of trials that had failed, and were run again."""

import pytest
from optuna.trial import TrialState
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from tests.support.searches import api
from tune_durable import DurableSyncConfig


@pytest.mark.parametrize("how", ["restart_errored", "resume_errored"])
def test_optuna_learns_the_results_of_trials_that_ran_again(here, tmp_path, how):
    def objective(config):
        if not (tmp_path / "mended").exists():
            raise ValueError("A bug.")
        return {"score": config["x"] * 2}

    tune.Tuner(
        objective,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            search_alg=OptunaSearch(seed=0),
            num_samples=2,
            max_concurrent_trials=1,
        ),
        run_config=api.RunConfig(
            name="exp", storage_path=str(tmp_path), sync_config=DurableSyncConfig(), verbose=0
        ),
    ).fit()
    (tmp_path / "mended").touch()
    results = tune.Tuner.restore(str(tmp_path / "exp"), objective, **{how: True}).fit()

    stored = OptunaSearch()
    stored.restore_from_dir(str(tmp_path / "exp"))
    learned = stored._ot_study.get_trials(states=[TrialState.COMPLETE])
    assert len(learned) == 2
    assert {(each.params["x"], each.value) for each in learned} == {
        (each.config["x"], each.metrics["score"]) for each in results
    }

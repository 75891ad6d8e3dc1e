"""Lets Optuna learn from a trial that runs again after it has been told of its end."""

import importlib
import sys
from typing import Any

from ray.tune.search import ConcurrencyLimiter

from tune_durable.tune import compat
from tune_durable.tune.state.searcher import searchers_inside


def expect_again(algorithm: Any, trial_id: str) -> None:
    """Optuna never changes a trial that has ended, so the study gets another with its values."""
    kind = getattr(sys.modules.get("ray.tune.search.optuna.optuna_search"), "OptunaSearch", ())
    chain = list(searchers_inside(algorithm))
    if not chain or not isinstance(chain[-1], kind):
        return
    limiters, searcher = chain[:-1], chain[-1]
    if trial_id not in searcher._ot_trials or not all(
        isinstance(each, ConcurrencyLimiter) for each in limiters
    ):
        return
    for limiter in limiters:  # It passes on only the ends of the trials that it counts as live.
        is_batched = limiter.cached_results.pop(trial_id, None) is not None
        if limiter._limit_concurrency and (is_batched or trial_id not in limiter.live_trials):
            limiter.live_trials.add(trial_id)
            limiter.num_unfinished_live_trials += 1
    told: set[str] = getattr(searcher, compat.TOLD_TO_OPTUNA, set())
    if trial_id in told:
        trials = importlib.import_module("optuna.trial")
        study, ended = searcher._ot_study, searcher._ot_trials[trial_id]
        again = trials.create_trial(
            state=trials.TrialState.RUNNING, params=ended.params, distributions=ended.distributions
        )
        # `Study.ask` would hand out whichever preset point is still waiting.
        number = study._storage.create_new_trial(study._study_id, template_trial=again)
        searcher._ot_trials[trial_id] = trials.Trial(study, number)
        told.remove(trial_id)

"""The part of the controller that gives each trial one run in MLflow or Weights & Biases.

Ray's callbacks forget their runs with the driver. An MLflow run is found again by tags, not by a
record of ours, since a trial may have begun after the last commit.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from ray.tune.utils import flatten_dict

from tune_durable.journal import records
from tune_durable.tune.driver.ray_train import UnderRayTrain
from tune_durable.tune.resume.resumption import Resumed

SEARCH_TAG, TRIAL_TAG = "tune_durable_search", "tune_durable_trial"


class MlflowRuns:
    """The runs of one search, for one of Ray's callbacks that has been set up."""

    def __init__(self, callback: Any, search_id: str) -> None:
        self._callback, self._search_id = callback, search_id
        self._util = callback.mlflow_util
        self._client = self._util._get_client()
        #: By trial id, the newest run that an earlier driver began.
        self._earlier: dict[str, Any] = {}

    def take_over(self, trials: list[Any]) -> None:
        self.close_open_runs()
        self._earlier = {run.data.tags.get(TRIAL_TAG): run for run in self._search()}
        for trial in trials:  # A paused one may be ended without ever starting again.
            if run := self._earlier.get(trial.trial_id):
                self._callback._trial_runs[trial] = run.info.run_id
        logged = {run.info.run_id: set(run.data.params) for run in self._earlier.values()}
        self._util.log_params = functools.partial(_log_new_params, self._util, logged)

    def before_start(self, trial: Any) -> None:
        callback, runs = self._callback, self._callback._trial_runs
        callback.tags = {**callback.tags, SEARCH_TAG: self._search_id, TRIAL_TAG: trial.trial_id}
        run = self._earlier.pop(trial.trial_id, None)
        if run and (trial in runs or _has_values(run.data.params, trial.evaluated_params)):
            runs[trial] = run.info.run_id
            self._client.update_run(run.info.run_id, status="RUNNING")

    def close(self) -> None:
        vars(self._util).pop("log_params", None)
        tags = self._callback.tags
        self._callback.tags = {k: v for k, v in tags.items() if k not in (SEARCH_TAG, TRIAL_TAG)}
        self.close_open_runs()

    def close_open_runs(self) -> None:
        for run in self._search(" and attributes.status = 'RUNNING'"):
            self._client.set_terminated(run.info.run_id, "KILLED")

    def _search(self, condition: str = "") -> list[Any]:
        """Oldest first."""
        search = functools.partial(
            self._client.search_runs,
            [self._util.experiment_id],
            f"tags.{SEARCH_TAG} = '{self._search_id}'{condition}",
            order_by=["attributes.start_time ASC"],
        )
        runs = list(page := search())
        while page.token:
            runs += (page := search(page_token=page.token))
        return runs


def _has_values(params: Mapping[str, str], searched: dict[str, Any]) -> bool:
    """Constants do not count, since a path may have moved."""
    return all(params.get(k, str(v)) == str(v) for k, v in flatten_dict(searched).items())


def _log_new_params(
    util: Any, logged: Mapping[str, set[str]], params_to_log: dict[str, Any], run_id: str
) -> None:
    """MLflow refuses a second value for a parameter, and a path or PBT may have changed one."""
    known = logged.get(run_id, ())
    new = {key: value for key, value in flatten_dict(params_to_log).items() if key not in known}
    type(util).log_params(util, params_to_log=new, run_id=run_id)


class Trackers(UnderRayTrain):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._stored_search_id: str | None = None
        self._mlflow_runs: dict[int, MlflowRuns] = {}

    def _callbacks_of(self, module: str, name: str) -> list[Any]:
        # Importing one would import its tracker, and a script that uses it has done so already.
        kind = getattr(sys.modules.get(f"ray.air.integrations.{module}"), name, ())
        return [each for each in self._callbacks._callbacks if isinstance(each, kind)]

    def _take_over(self, resumed: Resumed) -> None:
        if moment := self._checkpoint_manager.stage.opening.moment:
            self._stored_search_id = records.read_run(moment).id
        for callback in self._callbacks_of("wandb", "WandbLoggerCallback"):
            callback.kwargs.setdefault("resume", "allow")  # Its run's id is the trial's.
        super()._take_over(resumed)

    def setup_experiments(self, *arguments: Any, **keywords: Any) -> None:
        super().setup_experiments(*arguments, **keywords)
        if self._stored_search_id:
            for runs in self._all_mlflow_runs(self._stored_search_id):
                runs.take_over(self._trials)

    def _all_mlflow_runs(self, search_id: str) -> list[MlflowRuns]:
        for callback in self._callbacks_of("mlflow", "MLflowLoggerCallback"):
            if id(callback) not in self._mlflow_runs:
                self._mlflow_runs[id(callback)] = MlflowRuns(callback, search_id)
        return list(self._mlflow_runs.values())

    def _actor_started(self, tracked_actor: Any, *arguments: Any, **keywords: Any) -> None:
        if self._callbacks_of("mlflow", "MLflowLoggerCallback"):
            for runs in self._all_mlflow_runs(self._checkpoint_manager.stage.record.id):
                runs.before_start(self._actor_to_trial[tracked_actor])
        super()._actor_started(tracked_actor, *arguments, **keywords)

    def stop_trial(self, trial: Any) -> None:
        # Ray's callback fails at the end of a trial that it has not seen start.
        for callback in self._callbacks_of("wandb", "WandbLoggerCallback") if self._loaded else ():
            if not trial.is_finished():
                callback.log_trial_start(trial)
        super().stop_trial(trial)

    def end_experiment_callbacks(self) -> None:
        try:
            super().end_experiment_callbacks()
        finally:
            while self._mlflow_runs:
                self._mlflow_runs.popitem()[1].close()

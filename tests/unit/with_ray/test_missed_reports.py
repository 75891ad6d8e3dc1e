"""A resumed controller, fed by hand as a trial under Ray Train would feed it."""

import functools
import json
from unittest import mock

import pytest
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import RESULT_DUPLICATE

from tests.support import driven
from tests.support.drivers import wait_until
from tune_durable import DurableSyncConfig, open_experiment
from tune_durable.model.train_list import SNAPSHOT


class Driver:
    def __init__(self, root, **arguments):
        controller = functools.partial(driven.TuneController, **arguments)
        with mock.patch.object(driven, "TuneController", controller):
            self.driven = driven.Driven(root, DurableSyncConfig(), {"x": 1})
        self.root, self.controller, self.count = root, self.driven.controller, 0
        self.driven.manager.start()
        self.controller._update_trial_queue()
        [self.trial] = self.controller.get_trials()
        self.controller._schedule_trial_task = self.asked = mock.Mock()
        self.controller._actor_manager = actors = mock.Mock(num_actor_tasks=0)
        actors._live_actors_to_ray_actors_resources = {"actor": [None]}
        self.controller._actor_to_trial["actor"] = self.trial
        self.controller._trial_to_actor[self.trial] = "actor"
        self.controller._unstage_trial_with_resources = mock.Mock()
        self.controller._actor_started("actor")

    def hand_in(self, result):
        """As its worker would, which counts from 1, and only when it is asked."""
        self._step_until(lambda: self.asked.call_count > self.count)
        self.count += 1
        self.controller._on_training_result(
            self.trial, {**result, "training_iteration": self.count}
        )
        self._step_until(lambda: self.asked.call_count > self.count or self.trial.is_finished())

    def _step_until(self, condition):
        wait_until(lambda: self.controller._maybe_update_trial_queue() or condition(), "Train", 20)

    def hear(self, epoch):
        self.hand_in({"epoch": epoch, "checkpoint_path": f"{self.root.as_posix()}/train/c{epoch}"})

    def die(self):
        self.driven.flush()
        self.driven.manager.abandon()
        rows = open_experiment(self.root / "exp").rows().get(self.trial.trial_id, [])
        assert [row["training_iteration"] for row in rows] == [row["epoch"] for row in rows]
        return [row["epoch"] for row in rows]


def train_keeps(root, epochs):
    listed = [{"checkpoint_dir_name": f"c{n}", "metrics": {"epoch": n}} for n in epochs]
    state = {"checkpoint_results": listed, "checkpoint_report_indices": [n - 1 for n in epochs]}
    (root / "train").mkdir(exist_ok=True)
    (root / "train" / SNAPSHOT).write_text(json.dumps(state))


def resumed(root, committed, kept, **arguments):
    first = Driver(root)
    for epoch in range(1, committed + 1):
        first.hear(epoch)
    first.die()
    train_keeps(root, kept)
    return Driver(root, resume_config=tune.ResumeConfig(), **arguments)


@pytest.mark.parametrize(
    ("committed", "kept", "rows"),
    [
        (2, [1, 2, 3, 4], [1, 2, 3, 4, 5, 6]),
        (4, [1, 2, 3, 4], [1, 2, 3, 4, 5, 6]),
        (0, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]),
        (2, [4], [1, 2, 4, 5, 6]),
    ],
)
def test_each_report_that_train_has_recorded_is_one_row(tmp_path, committed, kept, rows):
    driver = resumed(tmp_path, committed, kept)
    driver.hear(5)
    driver.hear(6)
    assert driver.die() == rows


def test_a_run_that_train_had_finished_gets_its_last_rows(tmp_path):
    driver = resumed(tmp_path, 2, [1, 2, 3, 4])
    driver.hand_in({RESULT_DUPLICATE: True, "done": True, "should_checkpoint": False})
    assert driver.die() == [1, 2, 3, 4]


def test_the_scheduler_may_stop_a_trial_at_a_recovered_row(tmp_path):
    scheduler = tune.schedulers.ASHAScheduler(metric="epoch", mode="max", max_t=3)
    driver = resumed(tmp_path, 2, [1, 2, 3, 4], scheduler=scheduler)
    driver.hear(5)
    assert driver.trial.status == Trial.TERMINATED
    assert driver.die() == [1, 2, 3]


def test_a_damaged_list_costs_only_the_rows_that_it_held(tmp_path):
    first = Driver(tmp_path)
    first.hear(1)
    first.hear(2)
    first.die()
    train_keeps(tmp_path, [])
    (tmp_path / "train" / SNAPSHOT).write_text("{")
    driver = Driver(tmp_path, resume_config=tune.ResumeConfig())
    driver.hear(4)
    assert driver.die() == [1, 2, 4]


def test_a_number_that_train_stored_as_null_is_nan_again_and_none_stays_none(tmp_path):
    first = Driver(tmp_path)
    metrics = {"epoch": 1, "loss": 0.5, "note": None}
    first.hand_in({**metrics, "checkpoint_path": f"{tmp_path.as_posix()}/train/c1"})
    first.die()
    lost = {"epoch": 2, "loss": None, "note": None, "val": {"losses": [1.0, None]}}
    state = {
        "checkpoint_results": [{"checkpoint_dir_name": "c2", "metrics": lost}],
        "checkpoint_report_indices": [1],
    }
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / SNAPSHOT).write_text(json.dumps(state))
    scheduler = tune.schedulers.ASHAScheduler(metric="loss", mode="min")
    driver = Driver(tmp_path, resume_config=tune.ResumeConfig(), scheduler=scheduler)
    driver.hand_in({**metrics, "epoch": 3})
    assert driver.die() == [1, 2, 3]
    row = json.loads(next(tmp_path.glob("exp/*/result.json")).read_text().splitlines()[1])
    assert repr([row["loss"], row["note"], row["val"]]) == "[nan, None, {'losses': [1.0, nan]}]"

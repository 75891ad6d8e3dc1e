"""What a search writes to Weights & Biases or to an Optuna database, across kills and copies."""

import shutil
from unittest import mock

import optuna
import pytest
from ray import tune
from ray.air.integrations.wandb import WandbLoggerCallback
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from tests.support import formats
from tests.support.stored import command
from tests.support.successive_drivers import HandFedDriver
from tune_durable import Fork, LeaseLostError, open_experiment


@pytest.fixture(params=["database", "file"])
def storage(request, tmp_path):
    if request.param == "database":
        return lambda: optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study.db")
    journal = optuna.storages.journal
    return lambda: journal.JournalStorage(journal.JournalFileBackend(f"{tmp_path}/study.log"))


def searching(root, storage, points=None, **options):
    space = {"x": tune.uniform(0, 1)}
    searcher = OptunaSearch(space, "score", "max", points, storage=storage(), seed=0)
    return HandFedDriver(root, searcher=ConcurrencyLimiter(searcher, 2), samples=9, **options)


def study_of(storage):
    trials = optuna.load_study(study_name="optuna", storage=storage()).trials
    return [(each.params.get("x"), each.state.name, each.value) for each in trials]


@pytest.mark.filterwarnings("ignore:The reported value is ignored")
def test_a_study_that_is_ahead_of_the_commit_ends_with_each_trial_once(tmp_path, storage):
    first = searching(tmp_path, storage)
    trials = [first.start()]
    first.commit()
    for _ in range(2):
        first.finish(trials[-1], score=1)
        trials.append(first.start())
    first.die()
    values = [each.config["x"] for each in trials]
    optuna.load_study(study_name="optuna", storage=storage()).ask()  # Another search's.

    second = searching(tmp_path, storage, resume=True)
    for trial in *second.controller.get_trials(), None, None:
        second.finish(second.start(trial), score=1)
    second.commit()
    new = second.start().config["x"]
    second.die()

    assert [each.config["x"] for each in open_experiment(tmp_path / "exp").trials] == values
    assert new not in values
    running = [(x, "RUNNING", None) for x in (None, new)]
    assert study_of(storage) == [*((x, "COMPLETE", 1) for x in values), *running]


def test_a_study_learns_of_a_trial_whose_failure_no_commit_held(tmp_path, storage):
    first = searching(tmp_path, storage)
    trial = first.start()
    first.commit()
    first.controller._search_alg.on_trial_complete(trial.trial_id, error=True)
    first.die()

    second = searching(tmp_path, storage, resume=True)
    second.finish(second.start(*second.controller.get_trials()), score=3)

    x = trial.config["x"]
    assert study_of(storage) == [(x, "FAIL", None), (x, "COMPLETE", 3)]


def test_each_preset_point_runs_once_though_each_start_queues_them(tmp_path, storage):
    points = [{"x": 0.25}, {"x": 0.5}, {"x": 0.75}]
    first = searching(tmp_path, storage, points)
    first.finish(first.start(), score=1)
    first.commit()
    first.start()
    first.die()
    searching(tmp_path, storage, points, resume=True).die()

    last = searching(tmp_path, storage, points, resume=True)
    for _ in range(3):
        last.finish(last.start(), score=1)

    *preset, drawn = (each.config for each in last.controller.get_trials())
    assert (preset, drawn in points) == (points, False)
    assert {state for _, state, _ in study_of(storage)} == {"COMPLETE", "FAIL"}


def test_a_copy_leaves_the_originals_trials_in_the_study_alone(tmp_path, storage):
    original = searching(tmp_path / "a", storage)
    x = original.start().config["x"]
    original.commit()
    y = original.start().config["x"]
    original.die()
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    copy = searching(tmp_path / "b", storage, resume=True)
    copy.finish(copy.start(*copy.controller.get_trials()), score=1)

    assert study_of(storage) == [(x, "RUNNING", None), (y, "RUNNING", None), (x, "COMPLETE", 1)]


@pytest.fixture
def wandb(monkeypatch):
    """Ray's own callback, up to where it would start or kill an actor."""
    monkeypatch.setattr("ray.air.integrations.wandb.wandb", mock.Mock())
    monkeypatch.setattr("ray.air.integrations.wandb._clean_log", lambda value, **_: value)
    monkeypatch.setattr(WandbLoggerCallback, "setup", mock.Mock())
    for name in "_start_logging_actor", "_cleanup_logging_actors":
        monkeypatch.setattr(WandbLoggerCallback, name, mock.Mock())
    return WandbLoggerCallback


def run_id(wandb, root, **options):
    driver = HandFedDriver(root, [wandb("project")], **options)
    driver.controller._update_trial_queue()
    driver.start(*driver.controller.get_trials())
    driver.commit()
    driver.die()
    return wandb._start_logging_actor.call_args.kwargs["id"]


def test_a_move_keeps_its_wandb_runs_and_a_copy_or_an_export_gets_its_own(tmp_path, wandb):
    original = run_id(wandb, tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "moved")
    assert run_id(wandb, tmp_path / "moved", resume=True) == original
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    assert command("export", tmp_path / "moved/exp", tmp_path / "export/exp").code == 0

    places = ["moved", "copy", "export"]
    ids = [run_id(wandb, tmp_path / place, resume=True) for place in places * 2]

    assert (ids[0], len(set(ids)), ids[:3]) == (original, 3, ids[3:])


def test_a_fork_has_wandb_runs_of_its_own_and_keeps_them(tmp_path, wandb):
    source = formats.copy_of("finished", tmp_path)
    parent = open_experiment(source).trials[0].id

    forked = run_id(wandb, tmp_path / "fork", fork=Fork(source, trials=[parent]))

    assert forked.startswith(f"{parent}_")
    assert wandb._start_logging_actor.call_args.kwargs["name"].endswith(forked)
    assert run_id(wandb, tmp_path / "fork", resume=True) == forked


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_replaced_driver_finishes_no_wandb_run(tmp_path, wandb, is_replaced):
    driver = HandFedDriver(tmp_path, [wandb("project", upload_timeout=7)])
    if is_replaced:
        driver.controller._checkpoint_manager.stage.hold.tasks.fail(LeaseLostError())

    driver.controller.end_experiment_callbacks()

    waited = wandb._cleanup_logging_actors.call_args_list[0].kwargs
    assert waited == {"timeout": 0 if is_replaced else 7, "kill_on_timeout": True}

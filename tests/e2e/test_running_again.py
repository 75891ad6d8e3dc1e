"""The same script, run again under the same name."""

import hashlib
from pathlib import PurePosixPath

import numpy
import pytest
from ray import tune
from ray.tune.impl import placeholder

import tune_durable
from tests.support import checks, searches
from tune_durable import DurableSyncConfig
from tune_durable.storage.location import locate
from tune_durable.tune.operations.export import export_experiment

TWO = {"grid": [0.3, 0.5], "at_once": 1}


def again(spec, path):
    return searches.tuner_of(spec, path, DurableSyncConfig(auto_resume=True)).fit()


def test_auto_resume_follows_a_new_mount(here, tmp_path):
    def spec(mount):
        return {**TWO, "config": {"data": str(tmp_path / mount / "data"), "rate": numpy.float32(1)}}

    searches.run_until(2, spec("old"), tmp_path / "old", DurableSyncConfig(auto_resume=True))
    (tmp_path / "old").rename(tmp_path / "new")

    results = again(spec("new"), tmp_path / "new")

    checks.assert_each_step_once(tmp_path / "new/exp", trials=2, steps=4)
    assert {each.metrics["config"]["data"] for each in results} == {str(tmp_path / "new/data")}
    rows = tune_durable.open_experiment(tmp_path / "new/exp").results()
    assert again(spec("new"), tmp_path / "new").get_best_result().config["x"] == 0.5
    experiment = tune_durable.open_experiment(tmp_path / "new/exp")
    assert experiment.results().equals(rows) and experiment.runs == [1]
    assert [each.revisions for each in experiment.trials] == [[1], [1]]


@pytest.mark.parametrize("searcher", [None, "optuna"])
def test_raising_num_samples_continues_the_same_search(here, tmp_path, searcher):
    spec = {"searcher": searcher, "at_once": 1, "config": {"steps": 1}}
    in_one_go = again({**spec, "samples": 12}, tmp_path / "whole")
    again({**spec, "samples": 8}, tmp_path / "parts")

    extended = again({**spec, "samples": 12}, tmp_path / "parts")

    assert [result.config for result in extended] == [result.config for result in in_one_go]
    assert len(extended) == 12


def test_num_samples_can_be_raised_in_the_middle_of_a_search(here, tmp_path):
    spec = {"at_once": 1, "config": {"steps": 1}}
    searches.run_until(2, {**spec, "samples": 4}, tmp_path, DurableSyncConfig(auto_resume=True))

    results = again({**spec, "samples": 6}, tmp_path)

    assert [result.metrics["trial_id"][-1] for result in results] == list("012345")


def test_a_second_run_warns_and_leaves_the_first_whole_and_restorable(here, tmp_path, messages):
    spec = {"grid": [0.3], "one_dirname": True, "keep": 1}
    searches.run_until(3, spec, tmp_path, DurableSyncConfig())
    first = checks.files_of(tmp_path / "exp/trial")

    searches.tuner_of({**spec, "grid": [0.9]}, tmp_path, DurableSyncConfig()).fit()

    assert len([m for m in messages if "already holds an experiment" in m]) == 1
    assert checks.files_of(tmp_path / "exp/trial") == first
    assert searches.restore(spec, tmp_path / "exp").get_results()[0].config["x"] == 0.9
    export_experiment(locate(tmp_path / "exp"), locate(tmp_path / "first"), run=1)
    tune_durable.install()
    assert searches.restore(spec, tmp_path / "first").fit()[0].config["x"] == 0.3
    checks.assert_each_step_once(tmp_path / "first", trials=1, steps=4)


def steps_saved_by_plain_ray(experiment):
    trials = tune.ExperimentAnalysis(str(experiment)).trials
    return {
        experiment / each.relative_logdir: each.latest_checkpoint_result.metrics["step"]
        for each in trials
        if each.checkpoint
    }


@pytest.mark.parametrize(
    "ending", ["killed", pytest.param("stopped", marks=pytest.mark.variant), "finished"]
)
def test_plain_rays_experiment_is_adopted_with_its_files(here, drive, tmp_path, ending):
    spec = {"grid": [0.1, 0.2, 0.3], "at_once": 1, "config": {"steps": 6, "every": 4, "pause": 0.1}}
    kill = {
        "killed": {"after": 11, "delay": 0.05},
        "stopped": {"after": 10, "signal": "SIGINT"},
    }.get(ending, {})
    env = {"TUNE_GLOBAL_CHECKPOINT_S": "0"}
    drive(spec, tmp_path / "old", durable=None, without_package=True, kill=kill, env=env).finish()
    (tmp_path / "old").rename(tmp_path / "new")
    before = checks.files_of(tmp_path / "new/exp")
    finished = checks.trial_folders(tmp_path / "new/exp")[0]
    rows = checks.rows_of(finished)
    # Plain Ray's events lag behind its rows, so its kill may lose some from before a checkpoint.
    uncharted = {
        folder: {*range(1, saved + 1)} - {*checks.tensorboard_steps(folder)}
        for folder, saved in steps_saved_by_plain_ray(tmp_path / "new/exp").items()
    }

    tune_durable.install()
    searches.restore(spec, tmp_path / "new/exp").fit()

    assert not (tmp_path / "old").exists()
    checks.assert_each_step_once(tmp_path / "new/exp", trials=3, steps=6, uncharted=uncharted)
    assert checks.rows_of(finished) == rows
    assert checks.files_of(tmp_path / "new/exp").keys() >= {n for n in before if "tmp" not in n}
    assert len(tune_durable.open_experiment(tmp_path / "new/exp").results()) == 18


def objects_under(root):
    config = {
        "data": PurePosixPath(root),
        "drawn": tune.sample_from(lambda _: 3),
        "nested": [{"chosen": tune.choice([PurePosixPath(root, "a"), PurePosixPath(root, "b")])}],
        "gridded": tune.grid_search([(1, PurePosixPath(root, "c"))]),
    }
    return {**TWO, "config": config}


@pytest.mark.parametrize("hashing", [hashlib.sha1, hashlib.sha256])
def test_objects_are_found_whichever_ray_named_them(here, tmp_path, monkeypatch, hashing):
    with monkeypatch.context() as other_ray:
        other_ray.setattr(
            placeholder, "_id_hash", lambda path: hashing(str(path).encode()).hexdigest()[:8]
        )
        config = DurableSyncConfig(auto_resume=True)
        searches.run_until(2, objects_under("/old/data"), tmp_path, config)

    resumed, new = (result.config for result in again(objects_under("/new/data"), tmp_path))

    for config in resumed, new:
        assert (config["data"], config["drawn"]) == (PurePosixPath("/new/data"), 3)
        assert config["nested"][0]["chosen"].parent == PurePosixPath("/new/data")
        assert config["gridded"] == (1, PurePosixPath("/new/data/c"))


def test_an_adopted_trial_gets_the_new_objects(here, tmp_path):
    searches.run_until(2, objects_under("/old"), tmp_path, DurableSyncConfig())
    export_experiment(locate(tmp_path / "exp"), locate(tmp_path / "plain"))
    tune_durable.install()
    spec = objects_under("/new")

    results = searches.restore(spec, tmp_path / "plain", param_space=searches.space_of(spec)).fit()

    for config in (result.config for result in results):
        assert config["data"] == config["nested"][0]["chosen"].parent == PurePosixPath("/new")


def test_a_restarted_trial_keeps_what_it_drew_and_gets_the_new_objects(here, tmp_path):
    def spec(root):
        drawn = tune.sample_from(lambda _: searches.random.random())
        fail = {"at": 2, "while": str(tmp_path / "failing")}
        return {
            "grid": [0.5],
            "config": {"data": PurePosixPath(root), "drawn": drawn, "fail": fail},
        }

    (tmp_path / "failing").touch()
    [first] = searches.tuner_of(spec("/a"), tmp_path, DurableSyncConfig()).fit()
    for root in "/b", "/c":
        options = {"param_space": searches.space_of(spec(root)), "restart_errored": True}
        [last] = searches.restore(spec(root), tmp_path / "exp", **options).fit()

        assert last.metrics["trial_id"] != first.metrics["trial_id"]
        given = last.metrics["config"]
        assert (given["data"], given["drawn"]) == (PurePosixPath(root), first.config["drawn"])


def test_a_restore_applies_the_space_that_it_is_given(here, tmp_path):
    spec = objects_under("/old")
    searches.run_until(2, spec, tmp_path, DurableSyncConfig())
    space = {**searches.space_of(spec), "data": "/elsewhere/data"}

    results = searches.restore(spec, tmp_path / "exp", param_space=space).fit()

    assert [each.config["data"] for each in results] == ["/elsewhere/data"] * 2
    checks.assert_each_step_once(tmp_path / "exp", trials=2, steps=4)


def test_a_folder_that_only_looks_like_a_checkpoint_is_kept(here, tmp_path):
    spec = {"grid": [0.5], "config": {"steps": 1}}
    again(spec, tmp_path)
    mine = checks.write_files(
        {"model": b"x"}, checks.trial_folders(tmp_path / "exp")[0] / "checkpoint_000007"
    )
    again(spec, tmp_path)
    assert checks.files_of(mine) == {"model": b"x"}

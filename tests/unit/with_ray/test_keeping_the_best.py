"""`keep_best` and `prune` under a real controller: the best model, other metrics, and copies."""

import functools
import shutil
import threading
from pathlib import Path

import pytest

from tests.support import checks, driven
from tests.support.searches import api
from tests.support.stored import command
from tests.support.successive_drivers import HandFedDriver
from tune_durable import (
    DurableSyncConfig,
    Fork,
    LocalCheckpoints,
    Mirror,
    OptionError,
    open_experiment,
    prune,
)
from tune_durable.checkpoints.transfer import Manifest, check_checkpoint
from tune_durable.metrics import Meter
from tune_durable.storage.location import locate
from tune_durable.tune import config
from tune_durable.tune.driver import keep_best
from tune_durable.tune.driver.followers import make_followers

ACCURACIES = [0.70, 0.95, 0.80], [0.60, 0.75, 0.82], [0.10, 0.20, 0.30]


@pytest.fixture(autouse=True)
def _in_place_of_a_cluster(monkeypatch, tmp_path):
    session = str(tmp_path / "ray/session/artifacts")
    Path(session).mkdir(parents=True)
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: session)


@pytest.fixture
def start(monkeypatch):
    controller = driven.TuneController

    def start(root, metric="accuracy", mode="max", **options):
        goal = api.CheckpointConfig(checkpoint_score_attribute=metric, checkpoint_score_order=mode)
        with_goal = functools.partial(controller, trial_checkpoint_config=goal)
        monkeypatch.setattr(driven, "TuneController", with_goal)
        return driven.Driven(root, DurableSyncConfig(**{"auto_resume": True, **options}))

    return start


def train(run, *curves):
    add_trials(run, *curves)
    run.controller.cleanup()


def add_trials(run, *curves):
    for accuracies in curves:
        trial = run.start_trial()
        for step, accuracy in enumerate(accuracies):
            result = {"accuracy": accuracy, "size": accuracy, "training_iteration": step + 1}
            run.controller._process_trial_result(trial, result)
            files = {"model": str(accuracy).encode()}
            checks.write_files(files, folder := Path(trial.path, f"checkpoint_{step:06d}"))
            # A worker would report these.
            path, stage = f"{trial.relative_logdir}/{folder.name}", run.manager.stage
            saved = check_checkpoint(stage.hold.store, Manifest(path))
            stage.capture.references.manifests[path] = saved
            run.checkpoint(trial)
        run.controller.stop_trial(trial)
        run.flush()


def models(place):
    return sorted(float(file.read_text()) for file in place.glob("*/checkpoint_*/model"))


def test_keep_best_keeps_the_best_checkpoint_until_a_better_one_comes(start, tmp_path):
    train(start(tmp_path, keep_best=1), *ACCURACIES)
    assert models(tmp_path / "exp") == [0.82, 0.95]
    train(start(tmp_path, keep_best=1), [0.97, 0.5])
    assert models(tmp_path / "exp") == [0.82, 0.97]


def test_after_a_prune_the_best_checkpoint_is_the_same(start, tmp_path):
    train(start(tmp_path), *ACCURACIES)
    prune(tmp_path / "exp", 1, confirm=True)
    assert models(tmp_path / "exp") == [0.82, 0.95]
    assert open_experiment(tmp_path / "exp").best_checkpoint().metrics["accuracy"] == 0.95


@pytest.mark.parametrize("metric", ["accuracy", "size"])
def test_no_checkpoint_goes_because_the_goal_has_changed(start, tmp_path, metric):
    train(start(tmp_path, keep_best=1), *ACCURACIES)
    for options in {}, {"keep_best": 1}, {"keep_best": 1}:
        train(start(tmp_path, metric, "min", **options))
    prune(tmp_path / "exp", 1, confirm=True)
    assert models(tmp_path / "exp") == [0.82, 0.95]

    train(start(tmp_path, metric, "min", keep_best=1), [0.05], [0.99], [0.01])
    assert models(tmp_path / "exp") == [0.01, 0.82, 0.95]


def test_a_winner_whose_model_is_lost_takes_no_others_place(start, tmp_path):
    train(start(tmp_path), [0.9], [0.5], [0.1])
    best = open_experiment(tmp_path / "exp").best_checkpoint()
    shutil.rmtree(tmp_path / "exp" / best.path)
    train(start(tmp_path, keep_best=1))
    assert models(tmp_path / "exp") == [0.5]


def rot(place):
    """Alters the best model, and keeps its size."""
    file = place / open_experiment(place).best_checkpoint().path / "model"
    file.write_text("0.0")


@pytest.mark.parametrize(
    ("before", "after"), [([[0.9], [0.8], [0.7]], []), ([[0.9]], [[0.7], [0.8]])]
)
def test_a_stored_winner_whose_bytes_have_changed_takes_no_others_place(
    start, tmp_path, caplog, before, after
):
    train(start(tmp_path), *before)
    rot(tmp_path / "exp")
    train(start(tmp_path, keep_best=1), *after)
    assert models(tmp_path / "exp") == [0.0, 0.8]
    assert "is damaged, so keep_best keeps the next best too" in caplog.text


def test_a_stored_winner_is_read_only_to_delete_and_no_step_waits(start, tmp_path, monkeypatch):
    read, may_read, find_damage = [], threading.Event(), keep_best.find_damage

    def slowly(store, saved):
        read.append(saved.path)
        assert may_read.wait(30)
        return find_damage(store, saved)

    monkeypatch.setattr(keep_best, "find_damage", slowly)
    train(start(tmp_path, keep_best=1), [0.9], [0.8])
    train(start(tmp_path, keep_best=1))
    assert not read

    run = start(tmp_path, keep_best=1)
    with run.manager.in_step():
        add_trials(run, [0.7], [0.6])
    assert models(tmp_path / "exp") == [0.6, 0.7, 0.9]
    may_read.set()
    run.flush()
    train(run)
    assert (models(tmp_path / "exp"), len(read)) == ([0.9], 1)


def test_local_copies_by_another_metric_need_a_mode(start, tmp_path):
    with pytest.raises(OptionError, match=r"ranks by 'size'.*mode="):
        start(tmp_path, local_checkpoints=LocalCheckpoints(tmp_path / "models", metric="size"))
    assert not (tmp_path / "models").exists()
    assert not (tmp_path / "exp/.tune_durable").exists()


def test_a_stored_option_without_that_mode_is_left_out_and_the_search_resumes(tmp_path, caplog):
    local = LocalCheckpoints(tmp_path / "models", metric="size")
    stored = config.from_stored(config.to_stored(config.Config(local_checkpoints=local)))
    place = locate(tmp_path / "exp")
    assert make_followers(stored, place, ("accuracy", "max"), tmp_path, Meter()) == []
    assert "A stored option is left out" in caplog.text


def test_a_fork_of_a_private_experiment_is_private(start, tmp_path):
    (tmp_path / "home").mkdir(0o700)
    train(start(tmp_path / "home"), [0.9])
    HandFedDriver(tmp_path / "open", fork=Fork(tmp_path / "home/exp", best=1)).die()
    assert models(tmp_path / "open/exp") == [0.9]
    assert (tmp_path / "open/exp").stat().st_mode & 0o077 == 0


def test_an_export_has_the_users_files_and_no_other_runs(start, tmp_path):
    train(start(tmp_path), [0.9])
    train(start(tmp_path, auto_resume=False), [0.8])
    mine = {"large.bin": b"1", "plots/deep/large.bin": b"2"}
    trains = {"train_run/.validate_storage_marker": b"", "train_run/model": b"3"}
    checks.write_files(mine | trains, tmp_path / "exp")
    assert command("export", tmp_path / "exp", tmp_path / "out").code == 0
    exported = checks.files_of(tmp_path / "out")
    assert mine.items() <= exported.items()
    assert trains.keys().isdisjoint(exported)
    assert models(tmp_path / "out") == [0.8]


def test_an_export_that_lacks_a_damaged_checkpoint_finishes_and_fails(start, tmp_path):
    train(start(tmp_path), [0.9], [0.8])
    rot(tmp_path / "exp")
    outcome = command("export", tmp_path / "exp", tmp_path / "out")
    assert (outcome.code, models(tmp_path / "out")) == (1, [0.8])
    assert len(open_experiment(tmp_path / "out").trials) == 2


def test_keep_best_does_not_undo_a_prune_by_another_goal(start, tmp_path):
    train(start(tmp_path), [0.1, 0.3], [0.5, 0.6])
    prune(tmp_path / "exp", 1, mode="min", confirm=True)
    train(start(tmp_path, keep_best=1), [0.9])
    assert models(tmp_path / "exp") == [0.1, 0.3, 0.9]


def test_a_pruned_copy_takes_nothing_from_its_originals_targets(start, tmp_path):
    targets = [tmp_path / "mirror", tmp_path / "models"]
    options = {
        "mirrors": [Mirror(targets[0])],
        "local_checkpoints": LocalCheckpoints(targets[1], "all"),
    }
    train(start(tmp_path / "a", **options), *ACCURACIES[:2])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    prune(tmp_path / "b/exp", 1, confirm=True)

    train(start(tmp_path / "b", **options))

    assert [len(models(each)) for each in targets] == [6, 6]
    train(start(tmp_path / "a", **options), [0.5])
    assert [len(models(each)) for each in targets] == [7, 7]


def test_a_new_run_in_a_copy_leaves_the_originals_targets_alone(start, tmp_path):
    calls = []
    options = {
        "mirrors": [
            Mirror(tmp_path / "to/mirror"),
            Mirror("x", lambda *given: calls.append(given)),
        ],
        "local_checkpoints": LocalCheckpoints(tmp_path / "to/models"),
    }
    train(start(tmp_path / "a", **options), [0.9])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = checks.files_of(tmp_path / "to"), len(calls)

    train(start(tmp_path / "b", auto_resume=False, **options), [0.1])
    train(start(tmp_path / "b", **options), [0.2])

    assert (checks.files_of(tmp_path / "to"), len(calls)) == before
    train(start(tmp_path / "a", auto_resume=False, **options), [0.3])
    assert models(tmp_path / "to/mirror") == models(tmp_path / "to/models") == [0.3, 0.9]


def test_the_best_link_goes_to_the_search_that_trained_last_and_says_so(start, tmp_path, caplog):
    def best_after(name, *curves):
        local = LocalCheckpoints(tmp_path / "models")
        train(start(tmp_path / name, local_checkpoints=local), *curves)
        return float((tmp_path / "models/best/model").read_text())

    assert [best_after("a", [0.9]), best_after("b", [0.5])] == [0.9, 0.5]
    assert caplog.text.count("That of the search before stays") == 1
    assert [best_after("a"), best_after("a", [0.1])] == [0.5, 0.9]
    assert models(tmp_path / "models") == [0.5, 0.9]


def test_a_drivers_folders_are_private_and_the_next_clears_those_of_a_dead_one(start, tmp_path):
    run = start(tmp_path)
    hold, staging = run.manager.stage.hold, run.manager.stage.capture.staging.root
    assert [each.stat().st_mode & 0o077 for each in (hold.scratch, staging)] == [0, 0]
    assert hold.scratch.parent == tmp_path / "ray"
    dead = shutil.copytree(hold.scratch, f"{hold.scratch}0")
    Path(f"{dead}.lock").touch()
    train(run)

    train(start(tmp_path))

    assert [each.name for each in (tmp_path / "ray").iterdir()] == ["session"]

"""Ordinary scripts keep every row and file that plain Ray keeps, and stop where it stops."""

import builtins
import io
import os
import pickle
import random
import shutil
import threading
from pathlib import Path

import numpy
import pytest
from ray import tune

import tune_durable
from tests.support import checks, searches
from tests.support.searches import api
from tune_durable import DurableSyncConfig, TuneDurableError
from tune_durable.cli.app import run as command_line
from tune_durable.errors import StorageError


class Seen(searches.Watcher):
    def __init__(self, key):
        self.key, self.values = key, []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.values.append(result[self.key])


def run(trainable, path, **options):
    options = {"name": "exp", "sync_config": DurableSyncConfig(), "verbose": 0, **options}
    return tune.run(trainable, storage_path=str(path), raise_on_failed_trial=False, **options)


def column(analysis, key):
    return [row[key] for row in checks.rows_of(Path(analysis.trials[0].path))]


@pytest.mark.parametrize("saved_every", [1, 4])
def test_a_function_with_a_state_of_its_own_has_each_row_once(here, tmp_path, saved_every):
    state, failed = tmp_path / "state", tmp_path / "failed"

    def train(config):
        for step in range(int(state.read_text()) + 1 if state.exists() else 1, 99):
            if step % saved_every == 0:
                state.write_text(str(step))
            api.report({"step": step, "score": random.random()})
            if step == 6 and not failed.exists():
                failed.touch()
                raise RuntimeError("planned")

    seen = Seen("step")
    analysis = run(train, tmp_path, max_failures=1, stop={"step": 8}, callbacks=[seen])

    expected = list(range(1, 9))
    assert column(analysis, "step") == column(analysis, "training_iteration") == expected
    assert seen.values == expected
    checks.assert_logs_agree(Path(analysis.trials[0].path))
    assert analysis.trials[0].metric_analysis["step"]["avg"] == pytest.approx(4.5)


@pytest.mark.parametrize("way", ["resume_errored", "retry"])
@pytest.mark.parametrize("stop", [{"accuracy": 0.8}, lambda _, row: row["accuracy"] >= 0.8])
def test_a_step_that_now_meets_the_stop_ends_the_trial(here, tmp_path, way, stop):
    tried = tmp_path / "tried"

    def train(config):
        is_mended = tried.exists()
        tried.touch()
        for step in range(1, 9):
            assert is_mended or step < 6
            api.report({"step": step, "accuracy": 0.9 if is_mended and step == 3 else step / 10})

    seen = Seen("accuracy")
    if way == "resume_errored":
        run(train, tmp_path, stop=stop)
        analysis = run(train, tmp_path, stop=stop, resume="AUTO+ERRORED", callbacks=[seen])
        assert seen.values == [0.1, 0.2, 0.9]
    else:
        analysis = run(train, tmp_path, stop=stop, max_failures=1, callbacks=[seen])
        assert seen.values == [0.1, 0.2, 0.3, 0.4, 0.5, 0.9]
    assert column(analysis, "step") == [1, 2, 3]


def test_a_failed_trial_that_goes_on_and_reports_nothing_still_shows_its_config(here, tmp_path):
    tried = tmp_path / "tried"

    def train(config):
        is_mended = tried.exists()
        tried.touch()
        assert is_mended

    run(train, tmp_path, config={"x": 1})
    analysis = run(train, tmp_path, config={"x": 1}, resume="AUTO+ERRORED")

    [result] = tune.ResultGrid(analysis)
    assert (result.error, result.config) == (None, {"x": 1})


def test_what_a_class_saves_by_itself_is_neither_deleted_nor_overwritten(here, tmp_path):
    notes = tmp_path / "notes"

    class Keeper(tune.Trainable):
        def step(self):
            path = self.save().checkpoint.path
            with notes.open("a") as file:
                print(path, os.getpid(), file=file)
            assert self.iteration < 3
            return {"step": self.iteration}

        def save_checkpoint(self, folder):
            Path(folder, "by").write_text(str(os.getpid()))

    run(Keeper, tmp_path, max_failures=1)
    run(Keeper, tmp_path, max_failures=1, resume="AUTO")

    saves = [line.split() for line in notes.read_text().splitlines()]
    assert len(saves) == 8
    assert [Path(path, "by").read_text() for path, _ in saves] == [pid for _, pid in saves]


def test_a_copy_that_is_behind_or_has_no_journal_never_starts_over(here, tmp_path, capsys):
    spec = {"grid": [0.5], "keep": 1, "config": {"steps": 12}}
    config, experiment = DurableSyncConfig(auto_resume=True), tmp_path / "exp"
    searches.run_until(3, spec, tmp_path, config)
    shutil.copytree(experiment / "_tune_durable", tmp_path / "early")
    searches.run_until(5, spec, tmp_path, config)
    shutil.rmtree(experiment / "_tune_durable")

    for words in "journal .* is missing", "is behind":
        before = checks.files_of(checks.trial_folders(experiment)[0])
        tune_durable.uninstall()
        with pytest.raises(TuneDurableError, match=words) as restoring:
            searches.restore(spec, experiment).fit()
        with pytest.raises(TuneDurableError) as rerunning:
            searches.tuner_of(spec, tmp_path, config).fit()
        assert command_line(["verify", str(experiment)]) == 1
        assert str(restoring.value) == str(rerunning.value)
        assert str(restoring.value) in capsys.readouterr().out
        assert checks.files_of(checks.trial_folders(experiment)[0]) == before
        shutil.copytree(tmp_path / "early", experiment / "_tune_durable", dirs_exist_ok=True)


def test_without_its_journal_tune_run_resumes_only_what_had_finished(here, tmp_path):
    options = {"config": searches.space_of({"grid": [0.5]}), "resume": "AUTO"}
    with pytest.raises(tune.TuneError):
        run(searches.train, tmp_path, callbacks=[searches.At(2, searches.interrupt)], **options)
    (tmp_path / "exp/_tune_durable").rename(tmp_path / "journal")
    with pytest.raises(TuneDurableError, match=r"journal .* is missing"):
        run(searches.train, tmp_path, **options)
    (tmp_path / "journal").rename(tmp_path / "exp/_tune_durable")
    run(searches.train, tmp_path, **options)
    shutil.rmtree(tmp_path / "exp/_tune_durable")

    assert column(run(searches.train, tmp_path, **options), "step") == [1, 2, 3, 4]


def test_what_cannot_be_stored_is_stored_as_text(here, tmp_path, messages):
    class AddLock(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            # One level down, since an older Ray gives its callbacks a shallow copy.
            result["extra"]["guard"] = threading.Lock()

    def train(config):
        for step in range(3):
            api.report({"wide": numpy.longdouble(step), "extra": {"kept": 1}})

    run(train, tmp_path, callbacks=[AddLock()], sync_config=DurableSyncConfig(commit_period=0))

    assert len([m for m in messages if "'guard' cannot be pickled" in m]) == len(messages) == 1
    [trial] = tune.ExperimentAnalysis(str(tmp_path / "exp")).trials
    assert (trial.last_result["wide"], trial.last_result["extra"]["kept"]) == (2, 1)
    assert isinstance(trial.last_result["extra"]["guard"], str)


def test_the_log_of_a_trial_goes_on_on_another_machine(here, tmp_path):
    tried = tmp_path / "tried"

    def train(config):
        print("second life" if tried.exists() else "first life", flush=True)
        api.report({"folder": os.getcwd()})
        assert tried.exists() or tried.touch()

    options = {"log_to_file": True, "sync_config": DurableSyncConfig(0, sync_artifacts=True)}
    shutil.rmtree(column(run(train, tmp_path, **options), "folder")[0])

    analysis = run(train, tmp_path, resume="AUTO+ERRORED", **options)

    lines = Path(analysis.trials[0].path, "stdout").read_text().splitlines()
    assert [line for line in lines if "life" in line] == ["first life", "second life"]


def test_running_again_takes_more_samples_and_names_what_it_applies(here, tmp_path, messages):
    def again(samples, stop=2, keep=2, grace=2, steps=4):
        messages.clear()
        analysis = run(
            searches.train,
            tmp_path,
            config=searches.space_of({"config": {"steps": steps}}),
            num_samples=samples,
            stop={"step": stop},
            checkpoint_config=api.CheckpointConfig(num_to_keep=keep),
            scheduler=tune.schedulers.ASHAScheduler(metric="score", mode="max", grace_period=grace),
            resume="AUTO",
            reuse_actors=True,
        )
        steps_done = [each.last_result["step"] for each in analysis.trials]
        return steps_done, [m for m in messages if m.startswith("Revision")]

    assert again(1) == ([2], [])
    assert again(2)[0] == [2, 2]
    steps_done, [line] = again(2, stop=3, keep=1, grace=3, steps=5)
    assert steps_done == [3, 3]
    assert all(f"{name} was" in line for name in ("num_to_keep", "stop", "rungs", "'steps'"))


def test_a_run_outlasts_files_that_are_often_in_use(here, tmp_path, monkeypatch):
    dice = random.Random(5)

    def often_denied(function):
        def call(path, *arguments, **options):
            is_ours = any(name in str(path) for name in (tmp_path.name, "driver_artifacts"))
            if is_ours and dice.random() < 0.3:
                raise PermissionError(13, "The file is in use", str(path))
            return function(path, *arguments, **options)

        return call

    (tmp_path / "failing").touch()
    fail = {"at": 3, "while": str(tmp_path / "failing"), "once": True}
    spec = {"samples": 2, "keep": 1, "searcher": "optuna", "failures": {"max_failures": 1}}
    with monkeypatch.context() as patch:
        for owner, name in (builtins, "open"), (io, "open"):
            patch.setattr(owner, name, often_denied(getattr(owner, name)))
        for name in "open", "replace", "rename", "unlink", "mkdir", "rmdir":
            patch.setattr(os, name, often_denied(getattr(os, name)))
        config = DurableSyncConfig(commit_period=0.1)
        searches.tuner_of({**spec, "config": {"fail": fail}}, tmp_path, config).fit()

    checks.assert_each_step_once(tmp_path / "exp", trials=2, steps=4)
    assert command_line(["verify", str(tmp_path / "exp")]) == 0


def test_an_error_of_ours_loads_without_the_package(here, tmp_path):
    class WithoutUs(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("tune_durable")
            return super().find_class(module, name)

    def train(config):
        raise StorageError("the bucket is gone")

    [trial] = run(train, tmp_path).trials

    with Path(trial.path, "error.pkl").open("rb") as file:
        assert "the bucket is gone" in str(WithoutUs(file).load())


@pytest.mark.parametrize(
    "way", ["bare", pytest.param("install", marks=pytest.mark.variant), "auto_resume"]
)
def test_no_way_back_into_a_finished_search_stores_a_key(here, bucket, tmp_path, way):
    (tmp_path / "failing").touch()
    spec = {"grid": [0.5], "config": {"fail": {"at": 3, "while": str(tmp_path / "failing")}}}
    filesystem, config = bucket.server.pyarrow(), DurableSyncConfig(auto_resume=True)
    searches.tuner_of(spec, bucket.name, config, filesystem).fit()
    (tmp_path / "failing").unlink()
    tune_durable.install() if way == "install" else tune_durable.uninstall()

    if way == "auto_resume":
        searches.tuner_of(spec, bucket.name, config, filesystem).fit()
    else:
        options = {"storage_filesystem": filesystem, "resume_errored": True}
        searches.restore(spec, f"{bucket.name}/exp", **options).fit()

    checks.assert_no_credentials(bucket.contents())
    journaled = tune_durable.open_experiment(f"{bucket.name}/exp", filesystem).results()
    assert list(journaled["step"]) == ([1, 2] if way == "auto_resume" else [1, 2, 3, 4])

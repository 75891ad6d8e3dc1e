"""Checkpoints in a real search: uploaded behind the training, checked, and sent only once."""

import os
import random
import tempfile
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest
from ray import tune
from ray.experimental import internal_kv

import tune_durable
from tests.support import checks, preemptible, searches
from tests.support.drivers import wait_until
from tests.support.proxy import Proxy
from tests.support.s3 import Server
from tests.support.searches import api
from tune_durable import DurableSyncConfig
from tune_durable.checkpoints.upload_marks import UploadMark
from tune_durable.cli.app import run as command_line
from tune_durable.commands.status import read_status
from tune_durable.storage.location import locate
from tune_durable.tune import compat
from tune_durable.tune.operations.export import export_experiment
from tune_durable.tune.worker.channel import WorkerChannel

BACKGROUND = {"background_uploads": True, "commit_period": 0.1}


class Gate(searches.Watcher):
    """Refuses the uploads of checkpoints until `results` results have come."""

    def __init__(self, proxy, results):
        self.left, self.events = results, []
        proxy.refuse = lambda line: self.left > 0 and "/state.json" in line and "PUT" in line

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.left -= 1
        self.events.append(f"result {result['step']}")

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        with checkpoint.as_directory() as folder:
            self.events.append(f"checkpoint {Path(folder, 'state.json').read_text()[1]}")

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.events.append("complete")


def fit_behind(proxy, bucket, spec, callbacks, **options):
    config = DurableSyncConfig(**BACKGROUND, **options)
    return searches.tuner_of(
        spec, bucket.name, config, Server(proxy.port).pyarrow(), callbacks
    ).fit()


def stored(bucket, folder):
    return checks.write_files(bucket.contents("exp/"), folder)


@pytest.mark.parametrize("is_class", [False, True])
def test_training_goes_on_and_a_checkpoint_counts_once_it_is_whole(here, bucket, is_class):
    spec = {"grid": [0.5], "class": is_class, "config": {"steps": 2}}
    with Proxy(bucket.server.port) as proxy:
        gate = Gate(proxy, results=2)
        [result] = fit_behind(proxy, bucket, spec, [gate])

    assert gate.events == ["result 1", "result 2", "checkpoint 1", "checkpoint 2", "complete"]
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 2]
    assert tune_durable.open_experiment(bucket.uri("exp")).uploads.waiting == 0
    assert command_line(["verify", "--deep", bucket.uri("exp")]) == 0


@pytest.mark.variant
def test_a_worker_that_is_lost_with_its_uploads_leaves_nothing_behind(here, bucket, tmp_path):
    class Kill(Gate):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if self.left == 1:
                psutil.Process(result["pid"]).kill()
            self.left -= 1

    spec = {"grid": [0.5], "keep": 1, "failures": {"max_failures": 1}}
    with Proxy(bucket.server.port) as proxy:
        fit_behind(proxy, bucket, spec, [Kill(proxy, results=2)])

    checks.assert_each_step_once(stored(bucket, tmp_path), trials=1, steps=4)
    assert len(list(tmp_path.glob("*/checkpoint_*"))) == 1


@pytest.mark.variant
def test_an_upload_that_fails_for_good_is_the_trials_error(here, bucket):
    with Proxy(bucket.server.port) as proxy:
        spec = {"grid": [0.5], "config": {"steps": 1}}
        [result] = fit_behind(proxy, bucket, spec, [Gate(proxy, results=9)], sync_timeout=6)
        assert "state.json" in str(result.error)
    assert result.checkpoint is None


@pytest.mark.parametrize("is_class", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_a_first_row_whose_checkpoint_is_lost_is_not_doubled(here, bucket, is_class):
    def function(config):
        for t in 1, 2:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state.json").touch()
                api.report({"t": t}, checkpoint=api.Checkpoint.from_directory(folder))

    class Class(tune.Trainable):
        def step(self):
            return {"t": self.iteration + 1, "done": self.iteration == 1}

        def save_checkpoint(self, folder):
            Path(folder, "state.json").touch()

    class Kill(searches.Watcher):
        heard = ()

        def on_trial_result(self, iteration, trials, trial, result, **info):
            if not self.heard:
                psutil.Process(result["pid"]).kill()
            self.heard += (result["t"],)

    with Proxy(bucket.server.port) as proxy:
        proxy.refuse = lambda line: "checkpoint_000000/state.json" in line
        analysis = tune.run(
            Class if is_class else function,
            name="exp",
            storage_path=bucket.name,
            storage_filesystem=Server(proxy.port).pyarrow(),
            sync_config=DurableSyncConfig(**BACKGROUND),
            checkpoint_config=api.CheckpointConfig(checkpoint_frequency=int(is_class)),
            max_failures=1,
            callbacks=[kill := Kill()],
            verbose=0,
        )

    assert [list(frame["t"]) for frame in analysis.trial_dataframes.values()] == [[1, 2]]
    assert (kill.heard, analysis.trials[0].num_failures) == ((1, 2), 1)


def test_a_search_that_a_stopper_ends_still_stores_its_last_checkpoint(here, bucket):
    class AfterTheSave(tune.Stopper):
        def __call__(self, trial_id, result):
            return False

        def stop_all(self):
            return Path(waiting.name, "second step").exists()

    def train(config):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text("[1]")
            api.report({"step": 1}, checkpoint=api.Checkpoint.from_directory(folder))
        Path(config["waiting"], "second step").touch()
        threading.Event().wait(3)

    with Proxy(bucket.server.port) as proxy, (waiting := tempfile.TemporaryDirectory()):
        ended = []

        class Ended(searches.Watcher):
            def on_step_end(self, trials, **info):
                ended.extend(trial for trial in trials if trial.is_finished())

        proxy.refuse = lambda line: not ended and "/state.json" in line
        analysis = tune.run(
            train,
            config={"waiting": waiting.name},
            stop=AfterTheSave(),
            callbacks=[Ended()],
            storage_path=bucket.name,
            storage_filesystem=Server(proxy.port).pyarrow(),
            sync_config=DurableSyncConfig(**BACKGROUND),
            verbose=0,
        )
        with analysis.trials[0].checkpoint.as_directory() as folder:
            assert checks.files_of(folder) == {"state.json": b"[1]"}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("way", "harm"),
    [
        pytest.param("folder", flip_a_bit, marks=pytest.mark.variant),
        pytest.param("folder", os.remove, marks=pytest.mark.variant),
        ("bucket", flip_a_bit),
        ("export", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_neither_loaded_nor_deleted(
    here, bucket, tmp_path, messages, way, harm
):
    spec = {"grid": [0.5], "keep": 2, "class": way == "bucket", "config": {"steps": 8, "every": 2}}
    searches.run_until(5, spec, tmp_path, DurableSyncConfig())
    experiment = tmp_path / "exp"
    latest = tune_durable.open_experiment(experiment).trials[0].latest_checkpoint
    harm(experiment / latest / "state.json")
    (experiment / latest).with_name("checkpoint_000000").joinpath("notes").write_text("added")
    tune_durable.install()

    if way == "bucket":
        for name, data in checks.files_of(experiment).items():
            bucket.server.client().put_object(Bucket=bucket.name, Key=f"exp/{name}", Body=data)
        options = {"storage_filesystem": bucket.server.pyarrow()}
        results = searches.restore(spec, f"{bucket.name}/exp", **options).fit()
        experiment = stored(bucket, tmp_path / "copy")
    else:
        if way == "export":
            export_experiment(locate(experiment), locate(experiment := tmp_path / "out"))
        results = searches.restore(spec, experiment).fit()

    assert results.num_errors == 0
    checks.assert_each_step_once(experiment, trials=1, steps=8)
    assert (experiment / latest).exists() == (way != "export")
    assert [m for m in messages if "state.json" in m and latest in m]
    if way != "export":
        opened = tune_durable.open_experiment(experiment)
        assert [each.reason for each in opened.story(opened.trials[0].id).restarts] == ["damage"]
        assert [notice for notice in read_status(opened).notices if latest in notice]
        [trial] = tune.ExperimentAnalysis(str(experiment)).trials
        assert trial.metric_analysis["step"]["avg"] == pytest.approx(4.5)


@pytest.mark.variant
@pytest.mark.parametrize("harm", [flip_a_bit, os.remove])
def test_with_no_good_checkpoint_the_trial_fails_and_goes_on_from_the_newest_once_mended(
    here, tmp_path, harm
):
    spec, experiment = {"grid": [0.5], "config": {"steps": 5}}, tmp_path / "exp"
    searches.run_until(4, spec, tmp_path, DurableSyncConfig())
    [trial] = tune_durable.open_experiment(experiment).trials
    sound = {f"{each.path}/weights.bin": bytes(64) for each in trial.checkpoints}
    assert len(sound) == 3
    for name in sound:
        harm(experiment / name)

    [result] = searches.restore(spec, experiment).fit()

    assert f"{trial.latest_checkpoint} is damaged: 'weights.bin'" in str(result.error)
    assert list(result.metrics_dataframe["step"]) == [1, 2, 3, 4]
    assert len(tune_durable.open_experiment(experiment).story(trial.id).restarts) == 1

    checks.write_files(sound, experiment)
    searches.restore(spec, experiment, resume_errored=True).fit()

    opened = tune_durable.open_experiment(experiment)
    assert opened.story(trial.id).restarts[-1].checkpoint == trial.latest_checkpoint
    checks.assert_each_step_once(experiment, trials=1, steps=5)
    assert not [notice for notice in read_status(opened).notices if "checkpoint_" in notice]


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("unscored", [1, 2])
def test_a_score_that_is_no_number_ends_neither_the_search_nor_its_resume(
    here, tmp_path, in_background, unscored
):
    def train(config):
        for step in 1, 2:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "model").write_text(str(step))
                saved = api.Checkpoint.from_directory(folder)
                api.report({"score": None if step == unscored else step}, checkpoint=saved)

    options = {
        "name": "exp",
        "storage_path": str(tmp_path),
        "checkpoint_config": api.CheckpointConfig(checkpoint_score_attribute="score"),
        "sync_config": DurableSyncConfig(background_uploads=in_background, auto_resume=True),
        "verbose": 0,
    }
    for _ in range(2):
        [trial] = tune.run(train, **options).trials
        assert Path(trial.checkpoint.path, "model").read_text() == "2"

    [record] = tune_durable.open_experiment(tmp_path / "exp").trials
    assert record.checkpoints[-1].path == record.latest_checkpoint
    assert record.checkpoints[-1].checksums


def test_a_file_name_that_the_store_cannot_take_fails_only_its_trial(here, bucket):
    def train(config):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, config["name"].decode(errors="surrogateescape")).write_text("model")
            api.report({"step": 1}, checkpoint=api.Checkpoint.from_directory(folder))

    analysis = tune.run(
        train,
        config={"name": tune.grid_search([b"caf\xe9", b"cafe"])},
        storage_path=bucket.name,
        storage_filesystem=bucket.server.pyarrow(),
        sync_config=DurableSyncConfig(**BACKGROUND),
        raise_on_failed_trial=False,
        verbose=0,
    )

    assert [trial.status for trial in analysis.trials] == ["ERROR", "TERMINATED"]
    assert "caf\\udce9" in str(analysis.trials[0].get_error())


def test_checkpoints_count_although_the_worker_cannot_tell_rays_head(here, tmp_path):
    def train(config):
        with mock.patch.object(WorkerChannel, "post_outcome", side_effect=TimeoutError):
            searches.train(config)

    config = {"x": 0.5, "steps": 9, "every": 1}
    place = {"storage_path": str(tmp_path), "sync_config": DurableSyncConfig(**BACKGROUND)}
    tune.run(train, name="exp", config=config, verbose=0, **place)

    [trial] = tune_durable.open_experiment(tmp_path / "exp").trials
    assert [each.metrics["step"] for each in trial.checkpoints] == list(range(1, 10))


def test_a_search_clears_what_a_killed_driver_left_in_rays_store(here, drive, tmp_path):
    def keys():
        return internal_kv._internal_kv_list(b"", namespace=b"tune_durable")

    killed = drive(preemptible.spec_of(tmp_path, [0.5]), tmp_path / "killed", trainable="polling")
    job = wait_until(keys, "a note")[0].partition(b"/")[0].decode()
    killed.process.kill()
    killed.die()
    jobs = compat.cluster_state.job_table
    wait_until(lambda: any(each["JobID"] == job and each["IsDead"] for each in jobs()), "its end")
    assert keys()

    searches.tuner_of({"grid": [0.5]}, tmp_path, DurableSyncConfig(**BACKGROUND)).fit()

    assert not keys()


def test_frozen_weights_are_sent_once_also_across_a_resume(here, bucket):
    def train(config):
        step = 0
        if checkpoint := api.get_checkpoint():
            with checkpoint.as_directory() as folder:
                step = int(Path(folder, "step").read_text())
        while step < 4:
            step += 1
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "frozen").write_bytes(random.Random(0).randbytes(1 << 20))
                Path(folder, "step").write_text(str(step))
                api.report({"step": step}, checkpoint=api.Checkpoint.from_directory(folder))
            assert step != 2

    place = {"storage_path": bucket.name, "storage_filesystem": bucket.server.pyarrow()}
    tune.run(train, name="exp", max_failures=1, sync_config=DurableSyncConfig(), verbose=0, **place)

    opened = tune_durable.open_experiment(bucket.uri("exp"))
    assert opened.uploads.reused_bytes == 3 << 20
    assert opened.figures["checkpoint upload"].bytes < 2 << 20
    assert command_line(["verify", "--deep", bucket.uri("exp")]) == 0


def test_in_a_bucket_keep_best_and_prune_delete_only_on_proof(here, bucket, tmp_path):
    spec = {"grid": [0.3, 0.9, 0.5], "config": {"steps": 2}}
    config = DurableSyncConfig(keep_best=1, **BACKGROUND)
    results = searches.tuner_of(spec, bucket.name, config, bucket.server.pyarrow()).fit()
    assert [result.checkpoint is not None for result in results] == [False, True, False]
    [kept] = stored(bucket, tmp_path / "before").glob("*/checkpoint_*")
    assert kept.parent.name == Path(results[1].path).name

    # A mark alone is no proof: the journal does not say that the trial gave this number up.
    marked, by_hand = (f"{kept.parent.name}/checkpoint_00000{n}" for n in (7, 8))
    for name in f"{marked}/half", UploadMark(marked, 1).path, f"{by_hand}/model":
        bucket.server.client().put_object(Bucket=bucket.name, Key=f"exp/{name}", Body=b"")
    assert command_line(["prune", bucket.uri("exp"), "--keep-best", "1", "--yes"]) == 0

    left = sorted(stored(bucket, tmp_path / "after").glob("*/checkpoint_*"))
    assert [each.name for each in left] == [kept.name, "checkpoint_000007", "checkpoint_000008"]
    assert command_line(["verify", "--deep", bucket.uri("exp")]) == 0

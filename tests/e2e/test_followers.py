"""Mirrors, local checkpoints and the diagnosis under a real search, and their examples."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from ray import tune

import tune_durable
from tests.support import checks, searches
from tests.support.drivers import ROOT, environment
from tests.support.proxy import Proxy
from tests.support.s3 import SECRET_KEY, TOOLS, Server
from tune_durable import DurableSyncConfig, Mirror
from tune_durable.cli.app import run as command_line

SPEC = {"grid": [0.3, 0.5], "at_once": 1, "keep": 1, "config": {"steps": 8, "pause": 0.15}}


@pytest.fixture
def example(cluster, bucket):
    def run(name, *arguments):
        path = f"{TOOLS / 'awscli/bin'}{os.pathsep}{os.environ['PATH']}"
        assert shutil.which("aws", path=path), "Install the AWS command line with `make awscli`."
        env = environment(**bucket.server.environment(), RAY_ADDRESS=cluster, PATH=path)
        env["AWS_DEFAULT_REGION"] = "us-east-1"
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def test_the_mirror_example_fills_a_bucket_in_three_ways(example, bucket, tmp_path):
    ways = ["itself", "boto3", "aws"]
    output = example("mirror.py", tmp_path, f"s3://{bucket.name}", "--by", *ways)
    assert "FAILED" not in output
    stored = tune_durable.open_experiment(tmp_path / "digits")
    model = f"{stored.best_checkpoint().path}/model.pkl"
    for way in ways:
        assert bucket.contents(f"{way}/")[model] == (tmp_path / "digits" / model).read_bytes()
        assert command_line(["verify", bucket.uri(way)]) == 0
        assert tune_durable.open_experiment(bucket.uri(way)).finished


def test_the_local_checkpoints_example_serves_the_best_model(example, bucket, tmp_path):
    output = example("local_checkpoints.py", bucket.uri(), tmp_path)
    best = tune_durable.open_experiment(bucket.uri("digits")).best_checkpoint()
    assert "Serving MLPClassifier" in output
    served = (tmp_path / "best").resolve().relative_to(tmp_path).as_posix()
    kept = tune_durable.open_experiment(bucket.uri("digits")).results()
    assert (
        kept[kept["checkpoint_dir_name"] == served.partition("/")[2]]["accuracy"].max()
        >= best.metrics["accuracy"]
    )
    assert command_line(["pull", bucket.uri("digits"), str(tmp_path / "pulled"), "--best"]) == 0
    assert (tmp_path / "pulled/model.pkl").read_bytes() == bucket.contents(f"digits/{best.path}/")[
        "model.pkl"
    ]


def test_the_diagnosis_example_prints_each_phase(example, tmp_path, capsys):
    output = example("diagnosis.py", tmp_path)
    assert "The slowest phase is" in output
    assert all(
        f"\n{phase} " in output for phase in ("capture", "queue", "commit", "view", "delete")
    )
    assert command_line(["status", str(tmp_path / "digits")]) == 0
    assert re.search(r"(\d+) of \1 finished", capsys.readouterr().out)


def test_a_mirror_resumes_after_the_main_storage_is_lost(here, drive, tmp_path, messages):
    durable = {"mirrors": [str(tmp_path / "mirror")], "commit_period": 0.1}
    drive(SPEC, tmp_path / "main", kill={"after": 13}, durable=durable).die()
    shutil.rmtree(tmp_path / "main")
    assert len(tune_durable.open_experiment(tmp_path / "mirror").results()) >= 4

    searches.restore(SPEC, tmp_path / "mirror").fit()

    checks.assert_each_step_once(tmp_path / "mirror", trials=2, steps=8)
    assert [m for m in messages if "where the experiment itself lies" in m]


def test_a_function_is_not_stored_and_is_given_again_on_resume(here, bucket, tmp_path, messages):
    client, calls = bucket.server.client(), []

    def sync(source, target, key=SECRET_KEY):
        calls.append((client, sorted(Path(source).glob("*/checkpoint_*/state.json"))))

    spec, config = {"grid": [0.5]}, DurableSyncConfig(mirrors=[Mirror("serving", sync)])
    searches.run_until(3, spec, bucket.uri(), config)
    checks.assert_no_credentials(bucket.contents())
    assert len(calls[-1][1]) >= 2
    checks.write_files(bucket.contents(), tmp_path)
    calls.clear()
    searches.restore(spec, tmp_path / "exp").fit()
    assert not calls
    assert [m for m in messages if "mirror to serving is not running" in m]

    tune_durable.install(config)
    searches.restore(spec, bucket.uri("exp")).fit()

    assert len(calls[-1][1]) == 4


def saves(files, size):
    def train(config):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                Path(folder, f"part-{number}").write_bytes(bytes(size))
            for _ in range(2):
                searches.api.report({"score": 1}, checkpoint=searches.api.Checkpoint(folder))

    return train


class SlowToPickle(searches.Climber):
    def save(self, checkpoint_path):
        # A run has as few as four captures, which must outweigh any stall of the store.
        time.sleep(1)
        Path(checkpoint_path).write_bytes(bytes(5000))


@pytest.mark.parametrize(
    ("latency", "files", "size", "searcher", "expected"),
    [
        (0.4, 0, 0, None, (None, "latency", "")),
        pytest.param(
            0,
            1,
            200 << 20,
            None,
            ("checkpoint upload", "bytes", "part-0"),
            marks=pytest.mark.variant,
        ),
        (0.05, 300, 10, None, ("checkpoint upload", "latency", "part-")),
        (0, 0, 0, SlowToPickle, ("capture", "pickling", "the searcher")),
    ],
    ids=["a distant store", "one huge file", "very many files", "a slow searcher"],
)
def test_a_slow_sync_gets_one_warning_with_its_cause(
    here, bucket, monkeypatch, messages, latency, files, size, searcher, expected
):
    monkeypatch.setenv("TUNE_WARN_SLOW_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S", "0.3")
    with Proxy(bucket.server.port, latency) as proxy:
        tune.run(
            saves(files, size) if files else lambda config: {"score": 1},
            name="exp",
            storage_path=bucket.name,
            storage_filesystem=Server(proxy.port).pyarrow(),
            search_alg=searcher and searcher(),
            sync_config=DurableSyncConfig(),
            verbose=0,
        )
    diagnosis = tune_durable.open_experiment(bucket.uri("exp")).diagnosis()
    phase, cause, item = expected
    assert (diagnosis.phase, diagnosis.cause) == (phase or diagnosis.phase, cause)
    assert item in diagnosis.item
    (warning,) = [m for m in messages if "Syncing is slow" in m]
    assert "the time went to" in warning


def test_the_best_model_is_kept_though_it_came_and_went_between_two_commits(here, tmp_path):
    def train(config):
        for score in 1, 9, 2, 3:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "score").write_text(str(score))
                searches.api.report({"score": score}, checkpoint=searches.api.Checkpoint(folder))

    tune.run(
        train,
        name="exp",
        metric="score",
        mode="max",
        storage_path=str(tmp_path),
        checkpoint_config=searches.api.CheckpointConfig(num_to_keep=1),
        sync_config=DurableSyncConfig(commit_period=3600, local_checkpoints=tmp_path / "models"),
        verbose=0,
    )
    assert (tmp_path / "models/best/score").read_text() == "9"
    assert [file.read_text() for file in tmp_path.glob("exp/*/checkpoint_*/score")] == ["3"]
    assert command_line(["verify", str(tmp_path / "exp")]) == 0

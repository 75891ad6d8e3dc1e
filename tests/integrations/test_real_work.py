"""Real training, killed and resumed on S3. Run it with `make test-integrations`."""

import signal
import subprocess
import sys

import pytest

import tune_durable
from tests.integrations.work import ENDS_WITH
from tests.support.drivers import ROOT, environment, ray_cluster
from tune_durable.cli.app import run as command_line


@pytest.fixture
def kill_and_resume(bucket):
    def run(work, results_before_kill, number=signal.SIGKILL):
        """Returns the rows that the kill left, and the finished experiment."""
        rows = None
        for count, status in (results_before_kill, ENDS_WITH[number]), (-1, 0):
            with pytest.MonkeyPatch.context() as patch:
                for name, value in bucket.server.environment().items():
                    patch.setenv(name, value)
                with ray_cluster() as address:
                    command = [sys.executable, "-m", "tests.integrations.work", work]
                    done = subprocess.run(
                        [*command, f"s3://{bucket.name}", str(count), str(number.value)],
                        env=environment(RAY_ADDRESS=address),
                        cwd=ROOT,
                        capture_output=True,
                        text=True,
                    )
            assert done.returncode == status, done.stderr[-5000:]
            experiment = tune_durable.open_experiment(bucket.uri("exp"))
            rows = experiment.results() if rows is None else rows
        assert {trial.status for trial in experiment.trials} == {"TERMINATED"}, done.stderr[-5000:]
        assert command_line(["verify", bucket.uri("exp")]) == 0
        return rows, experiment

    return run


def test_ppo_continues_from_its_checkpoint_and_keeps_three(kill_and_resume, bucket):
    before, experiment = kill_and_resume("ppo", 4)
    rows = experiment.results()
    assert list(rows["training_iteration"]) == [1, 2, 3, 4, 5, 6]
    assert rows["pid"][0] == before["pid"][0] != rows["pid"][5]
    assert list(rows["num_env_steps_sampled_lifetime"]) == [1000 * n for n in range(1, 7)]
    assert len({key.split("/")[1] for key in bucket.contents("exp/") if "/checkpoint_" in key}) == 3


def test_ppo_that_has_never_saved_does_so_on_notice_and_redoes_no_step(kill_and_resume, bucket):
    before, experiment = kill_and_resume("ppo-unsaved", 3, signal.SIGTERM)
    rows, reached = experiment.results(), len(before)
    assert reached in (3, 4)  # The next step may have begun.
    assert list(rows["training_iteration"]) == [1, 2, 3, 4, 5, 6]
    assert list(rows["pid"] == before["pid"][0]) == [True] * reached + [False] * (6 - reached)
    assert list(rows["num_env_steps_sampled_lifetime"]) == [1000 * n for n in range(1, 7)]
    assert not [key for key in bucket.contents("exp/") if key.endswith("set_aside.jsonl")]


def test_a_pytorch_population_goes_on_exploiting(kill_and_resume, bucket):
    before, experiment = kill_and_resume("pbt", 22)
    assert len(before) > 0
    assert [trial.last_result["step"] for trial in experiment.trials] == [12] * 3
    assert bucket.contents("exp/")["pbt_global.txt"]
    assert experiment.best_trial().last_result["loss"] < before["loss"].min()

"""The example, with Tune's side of it played by hand, and then as a user runs it."""

import contextlib
import runpy
import signal
import subprocess
import sys

from ray import tune

import tune_durable
from tests.support.drivers import ROOT, environment, ray_cluster, wait_until
from tune_durable.errors import NoExperimentError

EXAMPLE = ROOT / "examples/lightning_on_notice.py"


def test_lightning_saves_on_notice_and_goes_on_from_that_epoch(monkeypatch, tmp_path):
    train = runpy.run_path(str(EXAMPLE))["train"]
    rows, saved = [], {}

    def report(metrics, checkpoint=None):
        rows.append(metrics)
        if checkpoint:
            saved[metrics["epoch"]] = checkpoint.to_directory(tmp_path / str(len(rows)))

    monkeypatch.setattr(tune, "report", report)
    monkeypatch.setattr(tune, "get_checkpoint", lambda: None)
    monkeypatch.setattr(tune_durable, "checkpoint_requested", lambda: len(rows) == 16)
    train({"lr": 1e-4})
    assert list(saved) == [10, 17, 20]
    monkeypatch.setattr(tune, "get_checkpoint", lambda: tune.Checkpoint.from_directory(saved[17]))
    train({"lr": 1e-4})
    assert rows[20:] == rows[17:20]


def test_the_example_given_sigterm_and_run_again_ends_as_if_undisturbed(monkeypatch, tmp_path):
    def rows():
        with contextlib.suppress(NoExperimentError):
            return [*tune_durable.open_experiment(tmp_path / "lightning").rows().values()]
        return []

    command = [sys.executable, EXAMPLE, tmp_path]
    with ray_cluster() as address:
        settings = {"env": environment(RAY_ADDRESS=address), "cwd": tmp_path}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings) as first:
            try:
                wait_until(lambda: any(rows()), "an epoch")
            finally:
                first.terminate()
            log = first.communicate()[1]
        assert first.returncode == signal.SIGTERM, log
        assert "Saved on notice: train_" in log
        [before] = rows()
        subprocess.run(command, check=True, **settings)
    [after] = rows()
    assert 0 < len(before) < len(after)
    assert after[: len(before)] == before

    calm = []
    monkeypatch.setattr(tune, "report", lambda metrics, checkpoint=None: calm.append(metrics))
    monkeypatch.setattr(tune, "get_checkpoint", lambda: None)
    runpy.run_path(str(EXAMPLE))["train"]({"lr": 1e-4})
    assert [{key: row[key] for key in ("epoch", "loss")} for row in after] == calm

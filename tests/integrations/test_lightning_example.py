"""The example's training function, with Tune's side of it played by hand."""

import runpy

from ray import tune

import tune_durable
from tests.support.drivers import ROOT


def test_lightning_saves_on_notice_and_goes_on_from_that_epoch(monkeypatch, tmp_path):
    train = runpy.run_path(str(ROOT / "examples/lightning_on_notice.py"))["train"]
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

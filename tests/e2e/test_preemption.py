"""On SIGTERM the trials save, and the driver is done within its grace."""

import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

import tune_durable
from tests.support import checks, preemptible, searches
from tests.support.drivers import wait_until
from tests.support.proxy import Proxy
from tests.support.s3 import Server
from tune_durable import DurableSyncConfig
from tune_durable.journal.lease import Claim
from tune_durable.storage.backends.local import LocalStore

#: A driver that waited for all of this would fail its test.
ENDLESS = {"preemption_grace": 3600}


def resume(monkeypatch, trainable, spec, path, **options):
    monkeypatch.setattr(searches, "train", getattr(preemptible, trainable))
    assert searches.restore(spec, path, **options).fit().num_errors == 0


@pytest.mark.parametrize(
    ("trainable", "other", "background"),
    [
        ("Patient", 0.5, False),
        pytest.param("Patient", 0.5, True, marks=pytest.mark.variant),
        ("polling", preemptible.DEAF, True),
    ],
)
def test_a_trial_that_can_save_redoes_no_step_and_none_waits_for_one_that_cannot(
    here, drive, tmp_path, monkeypatch, trainable, other, background
):
    spec = preemptible.spec_of(tmp_path, [0.3, other])
    durable = {**ENDLESS, "background_uploads": background}
    first = drive(spec, tmp_path, trainable=trainable, durable=durable)
    first.await_steps_of_each(2, 15)
    first.process.terminate()

    assert first.finish().status == signal.SIGTERM, first.log
    assert Claim.newest(LocalStore(tmp_path / "exp")).released
    [(saved, unsaved)] = re.findall(r"Saved on notice: (.*)\. Not saved: (.*)\.", first.log)
    reached = dict(first.steps)
    for trial in tune_durable.open_experiment(tmp_path / "exp").trials:
        if trial.config["x"] == preemptible.DEAF:
            assert f"{trial.id} ({reached[trial.id]} step(s) to redo)" in unsaved
        else:
            assert trial.id in saved
            assert [each.metrics["step"] for each in trial.checkpoints] == [reached[trial.id]]
    preemptible.let_finish(tmp_path)
    resume(monkeypatch, trainable, spec, tmp_path / "exp")
    preemptible.assert_each_step_once(tmp_path / "exp", trials=2)
    assert len(list(tmp_path.glob("exp/*/set_aside.jsonl"))) == (other == preemptible.DEAF)


class TwoPreemptions(searches.Watcher):
    """Each comes once all trials have made ten more steps, and so does the end."""

    def __init__(self, folder, trials):
        self._folder, self._trials, self._steps = folder, trials, Counter()
        self._is_due, self.handled = True, 0

    def handler(self, number, frame):
        self._is_due, self.handled = True, self.handled + 1
        self._steps.clear()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self._steps[trial] += 1
        if self._is_due and sum(count >= 10 for count in self._steps.values()) == self._trials:
            self._is_due = False
            if self.handled < 2:
                signal.raise_signal(signal.SIGTERM)
            else:
                preemptible.let_finish(self._folder)


@pytest.mark.parametrize(
    ("trainable", "others"),
    [
        (
            "Patient",
            [preemptible.RAISES, preemptible.WRITES_NOTHING, preemptible.RETURNS_EMPTY_DICT],
        ),
        ("polling", []),
    ],
)
def test_the_search_goes_on_if_a_handler_returns_and_a_useless_save_fails_no_trial(
    here, tmp_path, monkeypatch, trainable, others
):
    monkeypatch.setattr(searches, "train", getattr(preemptible, trainable))
    spec, watcher = (
        preemptible.spec_of(tmp_path, [0.3, *others]),
        TwoPreemptions(tmp_path, 1 + len(others)),
    )
    before = signal.signal(signal.SIGTERM, watcher.handler)
    try:
        tuner = searches.tuner_of(spec, tmp_path, DurableSyncConfig(**ENDLESS), None, [watcher])
        results = tuner.fit()
        assert signal.getsignal(signal.SIGTERM) == watcher.handler
    finally:
        signal.signal(signal.SIGTERM, before)

    assert (watcher.handled, results.num_errors) == (2, 0)
    kept = {result.config["x"]: len(result.best_checkpoints) for result in results}
    at_end = int(trainable == "Patient")  # Tune saves a class that has finished.
    assert kept == {0.3: 2 + at_end, **dict.fromkeys(others, at_end)}
    assert len(list(tmp_path.glob("exp/*/checkpoint_*"))) == sum(kept.values())
    for rows in preemptible.assert_each_step_once(tmp_path / "exp", trials=len(kept)):
        assert len({row["pid"] for row in rows}) == 1


@pytest.mark.parametrize(
    ("signals", "grace"),
    [
        ([signal.SIGTERM], 3),
        pytest.param([signal.SIGTERM] * 2, 3600, marks=pytest.mark.variant),
        ([signal.SIGINT] * 2, 3600),
    ],
    ids=["the grace", "a second SIGTERM", "a second Ctrl-C"],
)
def test_the_wait_for_a_silent_store_ends_and_the_next_resume_stores_what_was_left(
    here, drive, bucket, tmp_path, monkeypatch, signals, grace
):
    spec = preemptible.spec_of(tmp_path, [0.3])
    with Proxy(bucket.server.port) as proxy:
        job = {"filesystem": "pyarrow", "port": proxy.port, "durable": {"preemption_grace": grace}}
        first = drive(spec, bucket.name, trainable="Patient", **job)
        first.await_steps(1)
        proxy.latency = 3600
        first.await_steps(len(first.steps_so_far()) + 3)
        for number in signals:
            first.process.send_signal(number)
            time.sleep(2)  # Two signals in quick succession count as one.
        wait_until(lambda: first.process.poll() is not None, "the driver's end", timeout=30)

    assert first.finish().status == {signal.SIGTERM: 15, signal.SIGINT: 130}[signals[0]], first.log
    rescue = Path(re.search(r"missing commits are in (\S+)\. ", first.log)[1])
    assert len(tune_durable.open_experiment(bucket.uri("exp")).results()) < len(first.steps)
    preemptible.let_finish(tmp_path)
    filesystem = Server(bucket.server.port).pyarrow()
    resume(monkeypatch, "Patient", spec, f"{bucket.name}/exp", storage_filesystem=filesystem)
    assert not rescue.exists()
    [folder] = checks.trial_folders(checks.write_files(bucket.contents("exp/"), tmp_path / "end"))
    assert len(checks.rows_of(folder, "set_aside.jsonl")) == len(first.steps)
    preemptible.assert_each_step_once(tmp_path / "end", trials=1)

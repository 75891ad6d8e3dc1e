"""Commits are spaced out only where that saves the loop some time."""

import time

import pytest

from tests.support.driven import Driven
from tune_durable import DurableSyncConfig
from tune_durable.tune.state.trials import TrialRegistry


@pytest.fixture
def driven(tmp_path, monkeypatch):
    """Capturing a trial takes a second of CPU time."""
    spent, capture = [], TrialRegistry.capture
    monkeypatch.setattr(TrialRegistry, "capture", lambda *given: spent.append(capture(*given)))
    monkeypatch.setattr(time, "thread_time", lambda: len(spent))
    driven = Driven(tmp_path, DurableSyncConfig())
    yield driven
    driven.manager.abandon()


def test_trials_that_end_quickly_do_not_stretch_the_period(driven):
    for _ in range(3):
        driven.finish_trials(10)
        driven.flush()
    assert driven.manager.stage.capture.least_period < 50


def test_running_trials_that_are_dear_to_capture_do(driven):
    trials = [driven.start_trial() for _ in range(10)]
    for _ in range(3):
        for trial in trials:
            driven.report(trial)
        driven.flush()
    assert driven.manager.stage.capture.least_period >= 500

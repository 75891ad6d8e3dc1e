"""Python runs no signal handler while the main thread waits for Ray's head in native code."""

import os
import signal
import threading

import pytest
import ray
from ray.air.execution.resources.placement_group import PlacementGroupResourceManager
from ray.tune.utils.resource_updater import _ResourceUpdater

from tests.support.driven import Driven
from tune_durable import DurableSyncConfig

CALLS = {
    "free_resources": lambda c: c._actor_manager._resource_manager.free_resources("group"),
    "update_avail_resources": lambda controller: controller.on_step_begin(),
}


@pytest.fixture
def controller_whose_head(monkeypatch, tmp_path):
    made = []
    before = signal.signal(signal.SIGTERM, lambda *_: None)

    def build(answers):
        def ask(*_):
            if made:
                answers()

        monkeypatch.setattr(PlacementGroupResourceManager, "free_resources", ask)
        monkeypatch.setattr(_ResourceUpdater, "update_avail_resources", ask)
        made.append(Driven(tmp_path, DurableSyncConfig()).controller)
        made[0]._checkpoint_manager.signals.catch()
        return made[0]

    yield build
    made[0]._checkpoint_manager.signals.put_back()
    made[0]._checkpoint_manager.abandon()
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("call", CALLS)
def test_a_notice_ends_the_wait_for_the_head(controller_whose_head, call):
    is_over, answered = threading.Event(), []

    def hangs():
        os.kill(os.getpid(), signal.SIGTERM)
        answered.append(is_over.wait(20))

    CALLS[call](controller := controller_whose_head(hangs))
    assert controller._checkpoint_manager.signals.termination_requested and not answered
    is_over.set()


@pytest.mark.parametrize("call", CALLS)
def test_without_a_notice_the_heads_error_is_raised(controller_whose_head, call):
    with pytest.raises(ZeroDivisionError):
        CALLS[call](controller_whose_head(lambda: 1 / 0))


def test_resources_are_freed_once_a_notice_is_over(controller_whose_head):
    freed = []
    controller = controller_whose_head(lambda: freed.append(True))
    signal.raise_signal(signal.SIGTERM)
    CALLS["free_resources"](controller)
    controller._preemption.free_resources()
    assert not freed
    controller._checkpoint_manager.signals.pass_on_termination()
    controller._preemption.free_resources()
    assert freed == [True]


def test_no_thread_calls_ray_once_the_script_has_shut_it_down(controller_whose_head):
    before = set(threading.enumerate())
    controller_whose_head(lambda: None).on_step_begin()

    def callers():
        names = {each.name for each in set(threading.enumerate()) - before}
        return names & {f"tune-durable-{name}" for name in ("ray-head", "ping", "watchdog")}

    assert len(callers()) == 3
    ray.shutdown()
    assert not callers()

"""Which settings of a script that is run again have changed, on plain data."""

import pickle
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tune_durable.tune.rules import settings

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a", "b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


class Base:
    def __init__(self, metric):
        self._metric = metric


class Scheduler(Base):
    def __init__(self, grace=1, inner=None, **rest):
        super().__init__(**rest)
        self._grace, self.inner, self.results_seen = grace, inner, 0


def differs(old, new):
    return bool(settings.changed(settings.of_values({"s": old}), settings.of_values({"s": new})))


def test_a_setting_that_only_one_side_knows_proves_no_change():
    assert settings.changed({"a": "1", "b": "1", "c": "1"}, {"b": "2", "c": "1", "d": "1"}) == ["b"]


@pytest.mark.parametrize(
    ("old", "new"),
    [(1, 1.0), ([1, 2], (1, 2)), ({"a": 1, "b": 2}, {"b": 2, "a": 1}), (object(), object())],
)
def test_the_same_setting_typed_another_way_is_no_change(old, new):
    assert not differs(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"epoch": 5}, {"epoch": 6}),
        ({"epoch": 5}, {"step": 5}),
        (1, "1"),
        (None, 0),
        (timedelta(hours=1), timedelta(hours=2)),
        (lambda result: result["loss"] < 0.1, lambda result: result["loss"] < 0.2),
    ],
)
def test_another_value_is_a_change(old, new):
    assert differs(old, new)


@hypothesis_settings(derandomize=True, max_examples=60, deadline=None)
@given(values)
def test_a_setting_equals_its_stored_copy(value):
    assert not differs(value, pickle.loads(pickle.dumps(value)))


def test_a_setting_that_holds_itself_is_compared():
    circle = [1]
    circle.append(circle)
    assert not differs(circle, circle)
    assert differs(circle, [2, circle])


def test_of_an_object_only_what_its_constructors_take_counts():
    def changes(other):
        stored = settings.of_object("scheduler", Scheduler(metric="loss", inner=Base("a")))
        return settings.changed(stored, settings.of_object("scheduler", other))

    used = Scheduler(metric="loss", inner=Base("a"))
    used.results_seen = 40
    assert changes(used) == []
    assert changes(Scheduler(2, Base("b"), metric="score")) == [
        "the scheduler's metric",
        "the scheduler's grace",
        "the scheduler's inner",
    ]
    assert settings.of_object("stopper", None) == {}


def test_each_setting_of_a_trial_is_named_and_unset_equals_empty():
    def of(stop=None, max_failures=0, log_to_file=None, num_to_keep=None, at_end=None):
        checkpointing = SimpleNamespace(
            num_to_keep=num_to_keep,
            checkpoint_score_attribute=None,
            checkpoint_score_order="max",
            checkpoint_frequency=0,
            checkpoint_at_end=at_end,
        )
        return settings.of_trials(stop, checkpointing, max_failures, log_to_file)

    assert settings.changed(of(), of(stop={}, log_to_file=(), at_end=False)) == []
    asked = {"num_to_keep": 2, "stop": {"epoch": 3}, "max_failures": 1, "log_to_file": ("a", "b")}
    assert settings.changed(of(), of(**asked)) == list(asked)

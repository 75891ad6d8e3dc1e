"""The rule for a trial that starts again, on plain data."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_durable.tune.rules.restart import (
    Evidence,
    History,
    Restart,
    decide,
    iteration_offset,
    repeats_after,
)


def epochs(*numbers, name="epoch"):
    return [{name: number, "loss": 1 / (1 + number)} for number in numbers]


def after(rows, first, **history):
    return decide(History(rows, **{"delivered": len(rows), **history}), first)


def withheld(restart, results):
    repeats, verdicts = restart.repeats, []
    for result in results:
        to_come = repeats_after(repeats, result)
        verdicts.append(to_come is not None)
        repeats = to_come or []
    return verdicts


@pytest.mark.parametrize("name", ["epoch", "step", "global_step", "training_iteration"])
def test_a_trainable_that_goes_on_loses_no_row_and_is_heard_at_once(name):
    restart = after(epochs(1, 2, 3, name=name), {name: 4})
    assert restart == Restart(Evidence.COUNTER, kept=3)


def test_only_the_steps_since_its_own_last_save_are_cut_and_withheld():
    restart = after(epochs(*range(1, 16)), {"epoch": 13, "loss": 99})
    assert restart.kept == 12
    assert withheld(restart, epochs(13, 14, 15, 16)) == [True, True, True, False]


def test_steps_that_no_commit_held_are_counted():
    assert after(epochs(10, 20, 30), {"epoch": 60}).missing == 2
    assert after(epochs(10, 25, 30), {"epoch": 60}).missing == 0


def test_a_step_at_another_count_is_no_repeat():
    restart = after(epochs(100, 230, 310), {"epoch": 205})
    assert (restart.kept, withheld(restart, epochs(205, 310))) == (1, [False, False])


def test_a_step_that_begins_anew_each_epoch_counts_together_with_it():
    rows = [{"epoch": epoch, "step": step} for epoch in range(3) for step in range(3)]
    restart = after(rows, {"epoch": 2, "step": 1})
    assert (restart.kept, withheld(restart, rows[7:])) == (7, [True, True])


def test_the_first_step_of_the_second_epoch_repeats_none_of_the_first():
    rows = [{"epoch": 0, "step": step} for step in range(3)]
    assert after(rows, {"epoch": 1, "step": 0}) == Restart(Evidence.COUNTER, kept=3)


def test_a_result_that_follows_the_counted_steps_keeps_them():
    assert after(epochs(1, 2, 3), {"test_loss": 1}) == Restart(Evidence.COUNTER, kept=3)


def test_an_epoch_with_several_rows_shows_the_place_and_proves_no_repeat():
    assert after(epochs(0, 0, 1, 1, 2), {"epoch": 1}) == Restart(Evidence.COUNTER, kept=2)


@pytest.mark.parametrize("values", [[5, 5, 5], [3, 9, 4], ["a", "b", "c"], [math.nan] * 3])
def test_a_value_that_did_not_rise_is_no_counter(values):
    assert after([{"step": v} for v in values], {"step": 7}) == Restart(Evidence.NOTHING, kept=0)


def test_a_first_row_that_comes_again_shows_a_fresh_start():
    rows = [{"loss": math.nan, "added": 1}, {"loss": 2, "added": 1}]
    restart = after(rows, {"loss": math.nan})
    assert (restart.kept, withheld(restart, [*rows, {"loss": 2}])) == (0, [True, True, False])


def test_a_row_that_equals_the_first_by_chance_hides_no_later_result():
    restart = after([{"score": n} for n in (5, 6, 7)], {"score": 5})
    assert withheld(restart, [{"score": n} for n in (5, 7, 6)]) == [True, False, False]


@pytest.mark.parametrize(
    ("counts", "reported", "offset"), [([1, 2, 3], 1, 5), ([1, 1, 2], 2, 0), ([1, 1], 1, 0)]
)
def test_only_tunes_own_count_is_carried_on(counts, reported, offset):
    rows = [{"training_iteration": count} for count in counts]
    assert iteration_offset(rows, missing=2, reported=reported, tunes_next=1) == offset


def test_ray_train_goes_on_from_its_own_state():
    restart = after([{"loss": 3}, {"loss": 2}], {"loss": 1}, under_ray_train=True)
    assert restart == Restart(Evidence.RAY_TRAIN, kept=2)


def test_a_checkpoint_proves_the_steps_after_it_to_be_repeats():
    restart = after([{"loss": n} for n in range(6)], {"loss": 77}, at_checkpoint=4)
    assert (restart.kept, withheld(restart, [{}] * 3)) == (4, [True, True, False])


def test_a_state_that_is_newer_than_the_checkpoint_keeps_its_rows():
    assert after(epochs(1, 2, 3, 4), {"epoch": 5}, at_checkpoint=2).kept == 4
    assert after(epochs(10, 21, 30, 44), {"epoch": 45}, at_checkpoint=2).kept == 2


def test_a_trainable_that_ignores_its_checkpoint_is_heard():
    restart = after(epochs(1, 2, 3, 4), {"epoch": 1}, at_checkpoint=2)
    assert (restart.kept, withheld(restart, epochs(1, 2, 3))) == (2, [False] * 3)


def test_nothing_is_withheld_that_nobody_has_seen():
    assert after(epochs(1, 2, 3), {"epoch": 1}, delivered=0) == Restart(Evidence.COUNTER, kept=0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 6), st.booleans(), st.lists(st.integers(1, 9), max_size=6))
def test_however_often_it_dies_each_step_is_logged_and_delivered_once(every, by_tune, lives):
    rows, repeats, delivered, saved = [], [], [], 0
    for life in [*lives, 30]:
        for epoch in range(saved + 1, min(saved + life, 30) + 1):
            [result] = epochs(epoch)
            if epoch == saved + 1:
                at = saved if by_tune and saved else None
                restart = decide(History(rows, len(delivered), at, repeats), result)
                rows, repeats = rows[: restart.kept], restart.repeats
            rows.append(result)
            if (to_come := repeats_after(repeats, result)) is None:
                delivered.append(epoch)
            repeats = to_come or []
        saved = len(rows) // every * every
    assert [row["epoch"] for row in rows] == delivered == list(range(1, 31))

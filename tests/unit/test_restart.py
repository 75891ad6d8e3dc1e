"""The rule for a trial that starts again, on plain data."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tune_durable.tune.rules.restart import (
    Evidence,
    History,
    Restart,
    awaited_rows,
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


@pytest.mark.parametrize("name", ["epoch", "global_step", "training_iteration", "iter", "Runde"])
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
    assert (restart.kept, withheld(restart, epochs(205, 310))) == (3, [False, False])


def test_a_step_that_begins_anew_each_epoch_counts_together_with_it():
    rows = [{"epoch": epoch, "step": step} for epoch in range(3) for step in range(3)]
    restart = after(rows, {"epoch": 2, "step": 1})
    assert (restart.kept, withheld(restart, rows[7:])) == (7, [True, True])


def test_the_first_step_of_the_second_epoch_repeats_none_of_the_first():
    rows = [{"epoch": 0, "step": step} for step in range(3)]
    assert after(rows, {"epoch": 1, "step": 0}) == Restart(Evidence.COUNTER, kept=3)


def test_a_result_that_follows_the_counted_steps_keeps_them():
    assert after(epochs(1, 2, 3), {"test_loss": 1}) == Restart(Evidence.COUNTER, kept=3)


def test_a_count_that_several_rows_share_proves_no_repeat():
    assert after(epochs(0, 0, 1, 1, 2), {"epoch": 1}) == Restart(Evidence.NOTHING, kept=5)


def test_folds_without_a_number_are_not_taken_for_each_other():
    assert after(epochs(0, 1, 2, 0, 1), *epochs(2)) == Restart(Evidence.COUNTER, kept=5)


def test_labels_that_take_turns_tell_the_rows_of_one_epoch_apart():
    rows = [{"epoch": epoch, "split": split} for epoch in range(3) for split in ("train", "test")]
    assert after(rows, rows[3]).kept == 3


@pytest.mark.parametrize("at_checkpoint", [None, 1])
@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"fold": 0}, {"fold": 1}),
        ({"phase": "warm"}, {"phase": "fit"}),
        ({"lr": 0.1}, {"lr": 0.01}),
        ({"cv": {"held out": [0, 1]}}, {"cv": {"held out": [2, 3]}}),
        ({"warm": True}, {}),
        ({}, {"fine_tuning_loss": 0.5}),
    ],
)
def test_an_equal_counter_proves_no_repeat_where_a_steady_value_has_changed(
    before, now, at_checkpoint
):
    rows = [{**before, **row} for row in epochs(0, 1, 2)]
    for row in epochs(0, 1, 2):
        restart = after(rows, {**now, **row}, at_checkpoint=at_checkpoint)
        assert restart == Restart(Evidence.NOTHING, kept=3)


def test_a_steady_value_that_changes_among_the_repeats_ends_them():
    rows = [{"fold": 0, **row} for row in epochs(0, 1, 2)]
    assert withheld(after(rows, rows[0]), [rows[0], {**rows[1], "fold": 1}]) == [True, False]


def test_a_count_of_attempts_does_not_show_that_the_trial_goes_on():
    rows = [{"attempt": attempt, **row} for attempt in (0, 1, 2) for row in epochs(0, 1)]
    assert after(rows, {**rows[0], "attempt": 3}).evidence is Evidence.NOTHING


@pytest.mark.parametrize("values", [[3, 9, 4], ["a", "b", "c"], [math.nan] * 3])
def test_a_value_that_did_not_rise_is_no_counter(values):
    assert after([{"step": v} for v in values], {"step": 7}) == Restart(Evidence.NOTHING, kept=3)


@pytest.mark.parametrize(
    "values", [[1.0, 2.0, 3.0, 4.0], [9, 8, 7, 6], [10, 25, 31, 40], [5, 6, 7], [0, 1], [1]]
)
def test_a_measurement_that_moves_steadily_is_no_counter(values):
    rows = [{"score": value} for value in values]
    for row in rows:
        assert after(rows, row) == Restart(Evidence.NOTHING, kept=len(rows))


SCORES = [0.11, 0.52, 0.99, 0.63, 0.34, 0.45, 0.56, 0.67, 0.78]


def scored(rows):
    return [{**row, "acc": score} for row, score in zip(rows, SCORES, strict=False)]


def series(key, *values):
    return scored({key: value} for value in values)


#: The rows of trainables that keep their own state, and fail after four.
GOING_ON = {
    "a step a second": series("iter", 1, 2, 3, 4, 5),
    "uneven count": series("tokens", 510, 1030, 1490, 2050, 2570),
    "count in floats": series("tokens", 510.0, 1030.0, 1490.0, 2050.0, 2570.0),
    "countdown": series("left", 9, 8, 7, 6, 5),
    "fraction": series("progress", 0.1, 0.2, 0.3, 0.4, 0.5),
    "names": series("dataset", "mnist", "cifar", "svhn", "stl", "flowers"),
    "files": series("dataset", *(f"/tmp/tmpab12cd_4/{name}" for name in "abcde")),
    "past days": series("until", *(f"2020-01-0{day} 00:00" for day in range(1, 6))),
    "fold in its last row": scored([*epochs(0, 1, 2), {"epoch": 3, "fold": 0}, *epochs(0)]),
    "unnamed fold": series("epoch", 0, 1, 2, 3, 0),
    "unnamed fold of any counter": series("iter", 1, 2, 3, 4, 1),
}


@pytest.mark.parametrize("seconds", [0.01, 1, 60])
@pytest.mark.parametrize("at_checkpoint", [None, 1, 2, 3])
@pytest.mark.parametrize("name", GOING_ON)
def test_a_trainable_with_its_own_state_hides_nothing_at_any_speed(name, at_checkpoint, seconds):
    *rows, first = GOING_ON[name]
    history = {"durations": [seconds] * 4, "circumstances": TUNES, "at_checkpoint": at_checkpoint}
    restart = after(rows, first, **history)
    assert (restart.kept, restart.repeats) == (4, [])


@pytest.mark.parametrize("at_checkpoint", [1, 2, 3])
@pytest.mark.parametrize("name", GOING_ON)
def test_the_same_rows_count_once_if_it_does_go_back_to_its_checkpoint(name, at_checkpoint):
    rows = GOING_ON[name][:4]
    redone = [{**row, "acc": row["acc"] + 0.013} for row in rows[at_checkpoint:]]
    restart = after(rows, redone[0], at_checkpoint=at_checkpoint, durations=[1] * 4)
    assert (restart.kept, withheld(restart, redone)) == (at_checkpoint, [True] * len(redone))


def test_a_counter_that_begins_anew_counts_at_a_step_a_second_too():
    *rows, first = series("iter", 1, 2, 3, 1, 2, 3)
    restart = after(rows, first, at_checkpoint=3, durations=[1] * 5)
    assert (restart.kept, restart.repeats) == (5, [])


def test_a_counter_that_begins_anew_with_other_scores_may_be_a_new_fold():
    rows = series("epoch", 0, 1, 2, 3)
    assert after(rows, {"epoch": 0, "acc": 0.12}) == Restart(Evidence.NOTHING, kept=4)
    restart = after(rows, rows[0])
    assert (restart.kept, withheld(restart, rows)) == (0, [True] * 4)
    assert withheld(restart, [rows[0], {"epoch": 1, "acc": 0.53}]) == [True, False]
    assert withheld(restart, [*rows[:2], {"epoch": 2, "acc": 0.98}]) == [True] * 3


def test_a_checkpoint_between_unnamed_folds_does_not_show_which_of_them_begins():
    *rows, first = series("epoch", 0, 1, 2, 0, 1, 2, 0)
    assert after(rows, first, at_checkpoint=3) == Restart(Evidence.NOTHING, kept=6)
    assert after(rows, rows[3], at_checkpoint=3).kept == 3
    assert after(rows[:5], first, at_checkpoint=3).kept == 3


def test_a_steady_value_that_the_old_row_lacks_shows_another_step():
    rows = [{"epoch": 0}, {"epoch": 1}, {"epoch": 2, "fold": 0}]
    assert after(rows, {"epoch": 1, "fold": 1}) == Restart(Evidence.NOTHING, kept=3)


def test_an_uneven_count_shows_a_save_of_its_own_between_the_checkpoint_and_the_last_row():
    rows = GOING_ON["uneven count"][:4]
    assert after(rows, {"tokens": 1485}, at_checkpoint=1) == Restart(Evidence.NOTHING, kept=4)


def test_one_stray_count_among_several_does_not_refute_the_checkpoint():
    keys = "moves", "samples", "episodes"
    *rows, first = (
        dict(zip(keys, counts, strict=True))
        for counts in [(410, 820, 9), (805, 1610, 12), (1230, 2460, 20), (1244, 2488, 23)]
    )
    restart = after(rows, first, at_checkpoint=2)
    assert (restart.kept, withheld(restart, [first])) == (2, [True])


NOW = 1_750_000_000  # 15 June 2025
TUNES = {"timestamp": NOW, "hostname": "node-b", "node_ip": "10.0.0.2", "pid": 812}
#: Its values in three rows, and in the first result after them.
CIRCUMSTANCES = {
    "time": [NOW - 9.5, NOW - 8.4, NOW - 7.1, NOW + 0.2],
    "whole seconds": [NOW - 3, NOW - 2, NOW - 1, NOW],
    "milliseconds": [1000 * NOW + lag for lag in (-9100, -8000, -7300, 5)],
    "date": [f"2025-06-15T15:06:{second}" for second in (31, 32, 33, 40)],
    "host": ["node-a"] * 3 + ["node-b"],
    "worker_pid": [77] * 3 + [812],
    "folder": ["/tmp/tmpab12cd_4"] * 3 + ["/tmp/tmpzz12cd_9"],
    "file": [f"/tmp/tmpab12cd_{n}/model.pt" for n in range(4)],
    "model": ["<Net object at 0x7f01>"] * 3 + ["<Net object at 0x7fa2>"],
    "elapsed": [2.01, 4.02, 6.04, 2.07],
}


@pytest.mark.parametrize("counter", [None, "epoch"])
@pytest.mark.parametrize("at_checkpoint", [None, 1])
@pytest.mark.parametrize("key", CIRCUMSTANCES)
def test_where_and_when_a_step_is_redone_does_not_make_it_another(key, at_checkpoint, counter):
    *values, now = CIRCUMSTANCES[key]
    rows = series(key, *values)
    if counter:
        rows = [{**row, counter: n} for n, row in enumerate(rows)]
    start = at_checkpoint or 0
    redone = [{**row, key: now} for row in rows[start:]]
    history = {"durations": [2] * 3, "circumstances": TUNES, "at_checkpoint": at_checkpoint}
    restart = after(rows, redone[0], **history)
    assert (restart.kept, withheld(restart, redone)) == (start, [True] * len(redone))


@pytest.mark.parametrize(("stride", "seconds"), [(1, 1.05), (30, 29.8), (2, 121)])
def test_an_elapsed_time_that_rises_evenly_proves_no_repeat_and_refutes_no_counter(stride, seconds):
    rows = series("elapsed", *(stride * n for n in range(1, 6)))
    first, durations = {"elapsed": stride, "acc": 0.2}, [seconds] * 5
    assert after(rows, first, durations=durations) == Restart(Evidence.NOTHING, kept=5)
    rows = [{**row, "images": 64 * n} for n, row in enumerate(rows)]
    assert after(rows, {**first, "images": 192}, durations=durations).kept == 3


def test_a_count_since_the_start_does_not_overrule_one_that_goes_on():
    rows = [{"mine": n, "iter": n} for n in (1, 2, 3)]
    assert after(rows, {"mine": 1, "iter": 4}) == Restart(Evidence.COUNTER, kept=3)


def test_a_nested_counter_counts():
    rows = [{"seen": {"images": 64 * n}} for n in (1, 2, 3)]
    restart = after(rows, rows[1])
    assert (restart.kept, withheld(restart, rows[1:])) == (1, [True, True])


def test_a_trial_that_shows_nothing_keeps_its_rows_and_is_heard():
    assert after([{"loss": 0.9}, {"loss": 0.7}], {"loss": 0.8}) == Restart(Evidence.NOTHING, kept=2)


def test_a_first_row_that_comes_again_shows_a_fresh_start():
    rows = [{"loss": 0.9, "norm": math.nan}, {"loss": 0.7, "norm": 2}]
    restart = after(rows, rows[0])
    assert (restart.kept, withheld(restart, [*rows, rows[1]])) == (0, [True, True, False])


def test_a_first_row_that_comes_again_after_its_checkpoint_was_lost_shows_a_fresh_start():
    rows = [{"t": 1, "loss": 0.7}]
    restart = after(rows, rows[0], lost_checkpoint=True)
    assert (restart.kept, withheld(restart, [*rows, {"t": 2}])) == (0, [True, False])
    assert after(rows, rows[0]).kept == 1
    assert after(rows, {"t": 2, "loss": 0.7}, lost_checkpoint=True).kept == 1
    assert after(rows, {"t": 1, "loss": 0.6}, lost_checkpoint=True).kept == 1


def test_a_row_that_equals_the_first_by_chance_hides_no_later_result():
    restart = after([{"score": n} for n in (0.5, 0.6, 0.7)], {"score": 0.5})
    assert withheld(restart, [{"score": n} for n in (0.5, 0.7, 0.6)]) == [True, False, False]


@pytest.mark.parametrize(
    "rows",
    [
        [{"accuracy": 0.1}],
        [{"accuracy": 0.1}, {"accuracy": 0.3}, {"accuracy": 0.1}],
        [{"errors": 3}, {"errors": 7}],
        [{"baseline": 0.1}, {"loss": 0.3}],
        [{"loss": 2.3}, *epochs(1, 2)],
    ],
)
def test_a_plateau_or_a_baseline_shows_no_fresh_start(rows):
    assert after(rows, rows[0]) == Restart(Evidence.NOTHING, kept=len(rows))


def test_the_repeats_that_format_2_stored_are_still_withheld():
    stored = [{"epoch": 3}, {"epoch": 4}]
    restart = after(epochs(1, 2), *epochs(2), delivered=4, repeats=stored)
    assert (restart.kept, withheld(restart, epochs(2, 3, 4, 5))) == (1, [True, True, True, False])
    restart = after(epochs(1, 2), *epochs(4), delivered=4, repeats=stored)
    assert (restart.missing, withheld(restart, epochs(4, 5))) == (1, [True, False])


@pytest.mark.parametrize("stored", [[], [{}, {}]])
def test_repeats_of_which_only_the_number_was_stored_are_still_withheld(stored):
    restart = after(epochs(1, 2), *epochs(3), delivered=4, at_checkpoint=2, repeats=stored)
    assert (restart.kept, withheld(restart, epochs(3, 4, 5))) == (2, [True, True, False])


def test_the_rows_that_await_their_repeat_are_found_among_all_that_were_set_aside():
    aside = [{"training_iteration": n, "fold": 0, "try": t} for t, n in enumerate((3, 4, 5, 4, 3))]
    last = {"training_iteration": 3}
    assert awaited_rows([{"fold": 0}, {}], aside, last) == [aside[3], aside[2]]
    assert awaited_rows([{"fold": 0}, {"fold": 1}], aside, last) == []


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
    restart = after([{"loss": loss} for loss in SCORES[:6]], {"loss": 77.0}, at_checkpoint=4)
    assert (restart.kept, withheld(restart, [{}] * 3)) == (4, [True, True, False])


def test_a_state_that_is_newer_than_the_checkpoint_keeps_its_rows():
    assert after(epochs(1, 2, 3, 4), {"epoch": 5}, at_checkpoint=2).kept == 4
    assert after(epochs(10, 21, 30, 44), {"epoch": 45}, at_checkpoint=2).kept == 4


def test_an_uneven_count_may_come_out_differently_after_a_checkpoint():
    restart = after(epochs(10, 21, 30, 44), {"epoch": 33}, at_checkpoint=2)
    assert (restart.kept, withheld(restart, epochs(33, 41, 50))) == (2, [True, True, False])


def test_a_trainable_that_ignores_its_checkpoint_is_heard():
    restart = after(epochs(1, 2, 3, 4), {"epoch": 1}, at_checkpoint=2)
    assert (restart.kept, withheld(restart, epochs(1, 2, 3))) == (2, [False] * 3)


def test_nothing_is_withheld_that_nobody_has_seen():
    assert after(epochs(1, 2, 3), {"epoch": 1}, delivered=0) == Restart(Evidence.COUNTER, kept=0)


seeded = settings(derandomize=True, max_examples=200, deadline=None)
names = st.sampled_from(["epoch", "step", "iter", "loss", "n"])
STEPS = 20


def live(result_of, lives, every, by_tune=False):
    """Dies after so many steps each time, and goes on from its last save.

    Returns the steps that have a row, those that were delivered, and all that were reported.
    """
    rows, logged, repeats, count, delivered, reported, saved = [], [], [], 0, [], [], 0
    for attempt, life in enumerate([*lives, STEPS]):
        for step in range(saved + 1, min(saved + life, STEPS) + 1):
            result = result_of(step, attempt)
            if step == saved + 1:
                at = len(logged) - logged[::-1].index(saved) if by_tune and saved else None
                restart = decide(History(rows, count, at, repeats), result)
                rows, logged = rows[: restart.kept], logged[: restart.kept]
                repeats = restart.repeats
            rows.append(result)
            logged.append(step)
            reported.append(step)
            if (to_come := repeats_after(repeats, result)) is None:
                delivered.append(step)
            repeats = to_come or []
            count = len(rows) + len(repeats)
        saved = logged[-1] // every * every
    return logged, delivered, reported


def noise(step, attempt):
    return random.Random(f"{step}/{attempt}").random()


@seeded
@given(st.integers(1, 6), st.booleans(), st.lists(st.integers(1, 9), max_size=6))
def test_however_often_it_dies_each_step_is_logged_and_delivered_once(every, by_tune, lives):
    logged, delivered, _ = live(lambda step, _: epochs(step)[0], lives, every, by_tune)
    assert logged == delivered == list(range(1, STEPS + 1))


@seeded
@given(
    names,
    st.sampled_from([1, 2, 64]),
    st.sampled_from([3, 4, 5, STEPS]),
    st.sampled_from([int, str, float]),
    st.integers(1, 6),
    st.booleans(),
    st.lists(st.integers(3, 9), max_size=5),
)
def test_each_step_counts_once_whatever_the_counters_name_and_however_the_folds_fall(
    name, stride, per_fold, label, every, by_tune, lives
):
    def result_of(step, attempt):
        fold, done = divmod(step - 1, per_fold)
        # Before its first save, only equal measurements tell a fresh start from a new fold.
        error = noise(step, attempt if step > every else 0)
        return {"fold": label(fold), name: (done + 1) * stride, "error": error}

    logged, delivered, _ = live(result_of, lives, every, by_tune)
    assert logged == delivered == list(range(1, STEPS + 1))


@seeded
@given(st.integers(1, STEPS + 1), st.lists(st.integers(1, 9), max_size=6))
def test_without_any_proof_every_result_is_logged_and_delivered_as_on_plain_ray(every, lives):
    def result_of(step, attempt):
        return {"loss": noise(step, attempt), "elapsed": 0.5 * step, "model": "small"}

    logged, delivered, reported = live(result_of, lives, every)
    assert logged == delivered == reported


@seeded
@given(names, st.integers(1, 5), st.integers(1, 6), st.lists(st.integers(1, 9), max_size=6))
def test_no_step_is_ever_hidden_however_little_the_trial_has_shown(name, per_fold, every, lives):
    def result_of(step, _):
        fold, done = divmod(step - 1, per_fold)
        return {"fold": fold, name: done, "error": 1 / (2 + done)}

    logged, delivered, _ = live(result_of, lives, every)
    assert set(logged) == set(delivered) == set(range(1, STEPS + 1))

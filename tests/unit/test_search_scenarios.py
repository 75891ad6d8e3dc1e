"""Scripted searches on the simulation, each under many orders of its workers, uploads and commits.

The simulation checks its own promises after each step, and at the end that each step has one row.
"""

import pytest

from tests.simulation.search.schedule import Script, SearchSchedule
from tune_durable.tune.trial_lifecycle import State

pytestmark = pytest.mark.parametrize("is_class", [False, True], ids=["function", "class"])
ORDERS = 25


def searches(**script):
    return (SearchSchedule(seed, Script(**script)) for seed in range(ORDERS))


def trial_of(search):
    return search.driver.trials[0]


def run_to(search, step, is_stored=False):
    """Until the trial has reported `step`, and is to make the next."""

    def is_there():
        trial = trial_of(search)
        is_training = trial.lifecycle.state is State.TRAINING and not trial.is_saving
        return len(trial.rows) == step and is_training

    search.run(until=is_there)
    assert is_there()
    if is_stored:
        search.driver.commit()
    return trial_of(search)


def assert_each_step_once(search):
    for trial in search.driver.trials:
        steps = list(range(1, search.script.steps + 1))
        assert [row["epoch"] for row in trial.rows] == steps
        assert [row["epoch"] for row in trial.delivered] == steps


def redone(search):
    return sorted(step for (_, step), times in search.steps.items() if times > 1)


def test_a_trainable_that_raises_first_finishes_its_uploads(is_class):
    met_an_upload = 0
    for search in searches(is_class=is_class, in_background=True):
        trial = run_to(search, 2)
        met_an_upload += bool(trial.worker.uploads)
        search.force("a step raises")

        search.run()

        assert trial.failures == 1
        assert_each_step_once(search)
        assert redone(search) == []
    assert met_an_upload


def test_a_worker_that_is_lost_with_its_uploads_leaves_nothing_behind(is_class):
    for search in searches(is_class=is_class, in_background=True, num_to_keep=1):
        search.run(until=lambda search=search: search.bucket.marks)
        assert not search.bucket.models
        trial_of(search).worker.die()

        search.run()

        assert_each_step_once(search)
        assert list(search.bucket.marks) == [trial_of(search).latest]


def test_an_upload_that_fails_for_good_is_the_trials_error(is_class):
    for search in searches(is_class=is_class, in_background=True, steps=1):
        search.force("an upload fails")

        search.run(until=lambda search=search: trial_of(search).failures)

        trial = trial_of(search)
        assert (trial.failures, trial.latest, list(trial.listed)) == (1, None, [])
        search.run()
        assert_each_step_once(search)


def test_a_damaged_checkpoint_is_neither_loaded_nor_deleted(is_class):
    for search in searches(is_class=is_class, steps=8, every=2, num_to_keep=2):
        damaged = run_to(search, 5, is_stored=True).latest
        search.kill()
        search.damage(damaged)

        search.run()

        assert trial_of(search).failures == 0
        assert_each_step_once(search)
        assert redone(search) == [3, 4, 5]
        assert damaged in search.bucket.models
        assert search.driver.references.damaged == {damaged}


def test_with_no_good_checkpoint_the_trial_fails_and_goes_on_from_the_newest_once_mended(is_class):
    for search in searches(is_class=is_class, steps=5):
        listed = list(run_to(search, 3, is_stored=True).listed)
        assert len(listed) == 3
        search.kill()
        for path in listed:
            search.damage(path)

        search.run(until=lambda search=search: trial_of(search).failures)

        trial = trial_of(search)
        assert [row["epoch"] for row in trial.rows] == [1, 2, 3]
        assert (list(trial.listed), trial.latest) == (listed, listed[-1])
        search.bucket.damaged.clear()

        search.run()

        assert_each_step_once(search)
        assert redone(search) == []
        assert not search.driver.references.damaged


@pytest.mark.parametrize("in_background", [False, True])
def test_a_trial_that_can_save_redoes_no_step_after_a_preemption(is_class, in_background):
    for search in searches(is_class=is_class, in_background=in_background, steps=9, every=99):
        run_to(search, 4)
        search.preempt()

        search.run(until=lambda search=search: not search.driver.is_preempted)

        trial = trial_of(search)
        assert [trial.epochs[path] for path in trial.listed] == [len(trial.rows)]
        search.run()
        assert_each_step_once(search)
        assert (redone(search), trial_of(search).failures) == ([], 0)


def test_the_steps_after_the_last_checkpoint_are_redone_and_not_heard_again(is_class):
    for search in searches(is_class=is_class, steps=7, every=4):
        run_to(search, 6, is_stored=True)
        search.kill()

        search.run()

        assert_each_step_once(search)
        assert (redone(search), search.seen["Replay"]) == ([5, 6], 2)

"""PBT pauses trials and lends their checkpoints, and a preemption may come in between."""

import json
import signal

import pytest

from tests.support import checks
from tests.support.drivers import environment
from tests.support.population import INTERVAL, STEPS
from tests.support.searches import advance

#: During an exploit and after it; `make soak` runs each with a class and with a function.
CASES = [
    ("Member", INTERVAL),
    pytest.param("member", INTERVAL + 2, marks=pytest.mark.variant),
    pytest.param("member", INTERVAL, marks=pytest.mark.variant),
    pytest.param("Member", INTERVAL + 2, marks=pytest.mark.variant),
]


def undisturbed():
    """Each trial's `x`, step and score under synchronous PBT: the worse copies the better."""
    members, rows = [(0.25, 0.0), (0.75, 0.0)], [[], []]
    for step in range(1, STEPS + 1):
        members = [(x, advance(value, step, {"x": x})) for x, value in members]
        for own, (x, value) in zip(rows, members, strict=True):
            own.append((x, step, value))
        if step % INTERVAL == 0:
            x, value = best = max(members, key=lambda each: each[1])
            members = [each if each is best else (x + 0.125, value) for each in members]
    return rows


@pytest.fixture
def interrupted(cluster, launch, tmp_path):
    """Returns the rows at the end, and how many steps left no row."""

    def rows():
        return [
            [(row["config"]["x"], row["step"], row["score"]) for row in checks.rows_of(folder)]
            for folder in checks.trial_folders(tmp_path / "exp")
        ]

    def run(status, **job):
        job = json.dumps({"root": str(tmp_path), "begun": str(tmp_path / "begun"), **job})
        with (log := tmp_path / "log").open("wb") as file:
            arguments = ["tests.support.population", job]
            driver = launch(arguments, environment(RAY_ADDRESS=cluster), file)
        try:
            assert driver.wait(180) == status, log.read_text()
        finally:
            driver.kill()
        return log.read_text()

    def interrupted(preempt_at, **job):
        assert "step(s) to redo" not in run(signal.SIGTERM, preempt_at=preempt_at, **job)
        run(0, **job)
        assert not list(tmp_path.glob("exp/*/set_aside.jsonl"))
        return rows(), len((tmp_path / "begun").read_text()) - sum(map(len, rows()))

    return interrupted


@pytest.mark.parametrize(("trainable", "preempt_at"), CASES)
def test_a_population_in_lockstep_ends_as_if_undisturbed(interrupted, trainable, preempt_at):
    rows, redone = interrupted(preempt_at, trainable=trainable, synch=True)
    assert rows == undisturbed()
    assert redone <= len(rows)


def test_in_a_free_population_each_step_follows_from_one_before_it(interrupted):
    rows, redone = interrupted(INTERVAL + 2, trainable="Member", synch=False)
    known = {(0, 0.0)} | {row[1:] for own in rows for row in own}
    for own in rows:
        assert own[-1][1] == STEPS
        for x, step, score in own:
            assert score in {advance(value, step, {"x": x}) for n, value in known if n == step - 1}
    assert redone <= len(rows)

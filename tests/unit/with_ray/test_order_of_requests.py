"""A search's last requests keep the order of docs/architecture.md, however long each one takes."""

import itertools
import random
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from ray import tune

from tests.support import checks
from tests.support.driven import Driven
from tune_durable import DurableSyncConfig, open_experiment
from tune_durable.checkpoints.upload_marks import MARKS, UploadMark
from tune_durable.errors import StorageError
from tune_durable.journal.lease import Lease
from tune_durable.journal.names import BEATS, CLAIMS
from tune_durable.model.summary import SUMMARY_FILE
from tune_durable.storage.backends.local import LocalStore


class Request(NamedTuple):
    verb: str
    path: str
    sent: int
    answered: int


def last_requests(folder, monkeypatch, seed):
    driven = Driven(folder, DurableSyncConfig(), {"x": tune.grid_search([1, 2])}, keep=1)
    trials = [driven.start_trial() for _ in range(2)]
    driven.flush()
    for _ in range(12 * (seed % 2)):  # A long run also ends with a snapshot.
        driven.report(trials[0])
        driven.flush()
    for trial, number in itertools.product(trials, range(2)):
        driven.report(trial)
        Path(trial.path, f"checkpoint_{number:06d}").mkdir(parents=True)
        driven.checkpoint(trial)
    for trial in trials:
        driven.controller.stop_trial(trial)
    assert not driven.controller._update_trial_queue()
    requests, ticks, draw = [], itertools.count(), random.Random(seed)

    def delayed(verb, real):
        def request(store, path="", *arguments, **options):
            sent = next(ticks)
            time.sleep(draw.random() ** 3 / 20)
            answer = real(store, path, *arguments, **options)
            requests.append(Request(verb, str(path), sent, next(ticks)))
            return answer

        return request

    for verb in "put", "list", "delete", "delete_folder":
        monkeypatch.setattr(LocalStore, verb, delayed(verb, getattr(LocalStore, verb)))
    driven.manager.seal()
    driven.manager.close()
    return sorted(requests, key=lambda each: each.sent)


def check_order(requests):
    def among(verb, text):
        return [each for each in requests if each.verb == verb and text in each.path]

    def follows(later, earlier):
        return min(each.sent for each in later) > max(each.answered for each in earlier)

    last_state, second, *_, finished = among("put", ".commit")
    lease_checks, deletes = among("list", CLAIMS), among("delete_folder", "checkpoint_")
    view = among("put", "result.json") + among("put", "experiment_state")
    assert (len(deletes), len(view)) == (2, 3)
    assert follows(view, [last_state]), "Tune's files show what is not committed"
    assert any(follows(view, [each]) for each in lease_checks), "Tune's files go without a check"
    assert any(follows([each], [second]) and follows(deletes, [each]) for each in lease_checks), (
        "a deletion has no check after two commits"
    )
    assert follows([finished], view + deletes), "it is called finished too soon"
    assert follows(among("put", SUMMARY_FILE)[-1:], [finished])
    *writes, release = (each for each in requests if each.verb != "list")
    assert release.path.startswith(BEATS)
    assert follows([release], writes), "a write may land after a successor's"


@pytest.mark.parametrize("seed", range(8))
def test_what_safety_needs_goes_in_turn(tmp_path, monkeypatch, seed):
    check_order(last_requests(tmp_path, monkeypatch, seed))


def test_the_check_of_the_order_can_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(Lease, "check", lambda _: None)
    with pytest.raises(AssertionError, match="without a check"):
        check_order(last_requests(tmp_path, monkeypatch, 0))


def test_a_search_that_may_not_delete_its_marks_still_finishes(tmp_path, monkeypatch, caplog):
    def denied(store, folder):
        raise StorageError("Access denied.")

    driven = Driven(tmp_path, DurableSyncConfig(), {"x": tune.grid_search([1])})
    driven.finish_trials(1)
    assert not driven.controller._update_trial_queue()
    checks.write_files({UploadMark("trial/checkpoint_000000", 1).path: b""}, tmp_path / "exp")
    monkeypatch.setattr(LocalStore, "delete_folder", denied)

    driven.controller.cleanup()

    assert open_experiment(tmp_path / "exp").finished
    assert f"Some empty files remain in {MARKS}/. Access denied." in caplog.messages

"""A resume lists what its unfinished trials need, and looks at the others later."""

import pytest
from ray import tune

from tests.support import by_hand, checks
from tune_durable.storage.backends.local import LocalStore

SPACE = {"x": tune.grid_search([0.1, 0.2, 0.3, 0.4, 0.5])}


@pytest.fixture
def listed(monkeypatch):
    """The folders that are listed with all below them."""
    folders, real = [], LocalStore.list

    def noted(store, folder="", recursive=False):
        folders.extend([folder] * recursive)
        return real(store, folder, recursive)

    monkeypatch.setattr("tune_durable.tune.resume.listing.FEWEST_LEFT_OUT", 3)
    monkeypatch.setattr(LocalStore, "list", noted)
    return folders


def test_finished_trials_are_not_listed_and_yet_mended_before_the_end(tmp_path, listed):
    by_hand.search(tmp_path, SPACE, until=3)
    finished = checks.trial_folders(tmp_path / "exp")
    (finished[0] / "result.json").unlink()
    (tmp_path / "exp/notes").mkdir()
    listed.clear()
    assert len(by_hand.search(tmp_path, SPACE, until=1)) == 1
    assert "notes" in listed
    assert not {"", *(folder.name for folder in finished)} & set(listed)
    assert len(by_hand.search(tmp_path, SPACE)) == 1
    assert [len(checks.rows_of(each)) for each in finished] == [1, 1, 1]


def test_after_an_edit_everything_is_listed_since_any_trial_may_go_on(tmp_path, listed):
    by_hand.search(tmp_path, SPACE, until=3)
    listed.clear()
    by_hand.search(tmp_path, SPACE, samples=2, until=1)
    assert "" in listed

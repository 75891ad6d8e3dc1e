"""Each way that a reader gets a checkpoint back finds a turned bit."""

import pytest

from tests.support.stored import RELEASED, command, files_in, small_search
from tune_durable import DamagedCheckpointError, open_experiment
from tune_durable.storage.location import locate

BEST = "train_a/checkpoint_000000"


@pytest.fixture
def run(tmp_path):
    return small_search(tmp_path / "exp").finish()


@pytest.fixture
def damaged(run, tmp_path):
    run.store.put(f"{BEST}/model.pt", b"model a1")
    return tmp_path / "exp"


def test_pull_names_the_damaged_file_and_leaves_nothing_of_its_checkpoint(damaged, tmp_path):
    error = command("pull", damaged, tmp_path / "best").error
    assert f"{BEST} is damaged: 'model.pt' does not hold the bytes that were saved" in error
    assert [name for name in files_in(tmp_path / "best") if name.endswith(".pt")] == []

    assert "All whole checkpoints" in command("pull", damaged, tmp_path / "all", "--all").error
    pulled = [name for name in files_in(tmp_path / "all") if name.endswith("model.pt")]
    assert len(pulled) == 5
    assert f"{BEST}/model.pt" not in pulled


def test_download_refuses_a_damaged_file(damaged, tmp_path):
    experiment = open_experiment(damaged)
    with pytest.raises(DamagedCheckpointError, match=r"model\.pt"):
        experiment.download(experiment.best_checkpoint(), tmp_path / "best")
    assert not (tmp_path / "best/model.pt").exists()


def test_only_a_deep_check_finds_a_turned_bit(damaged):
    assert command("verify", damaged).code == 0
    checked = command("verify", damaged, "--deep", "--json")
    assert checked.code == 1
    problem = "model.pt does not hold the bytes that were saved"
    assert checked.json["damage"] == [{"part": "checkpoint", "path": BEST, "problem": problem}]
    assert (checked.json["bytes_read"], checked.json["without_checksums"]) == (120, 0)


def test_files_and_metadata_that_are_added_later_are_no_damage(run, tmp_path):
    run.store.put(f"{BEST}/.metadata.json", b"{}")
    run.store.put(f"{BEST}/notes.txt", b"mine")
    assert command("verify", tmp_path / "exp", "--deep").code == 0
    assert command("pull", tmp_path / "exp", tmp_path / "best").code == 0
    assert files_in(tmp_path / "best")["notes.txt"] == b"mine"


def test_a_deep_check_says_which_checkpoints_it_has_no_checksums_for():
    checked = command("verify", RELEASED / "finished", "--deep")
    assert checked.code == 0
    assert "3 checkpoints without checksums" in checked.out


def test_an_upload_counts_as_abandoned_once_nothing_is_writing(bucket):
    run = small_search(bucket.uri("exp"))
    path = "train_a/checkpoint_000002/model.pt"
    locate(bucket.uri("exp")).open().parts.begin(path)
    locate(bucket.uri("exp2")).open().parts.begin("another")

    def uploads():
        checked = command("verify", bucket.uri("exp"), "--json")
        assert checked.code == 0
        return [each["path"] for each in checked.json["notes"] if each["part"] == "upload"]

    assert uploads() == []
    run.finish()
    assert uploads() == [path]

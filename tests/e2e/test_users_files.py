"""What a trial writes reaches storage, and is there again when the trial goes on."""

import os
import shutil
from pathlib import Path

import pytest
from ray import tune

from tests.support import formats, searches
from tests.support.searches import api
from tune_durable import DurableSyncConfig
from tune_durable.errors import StorageError
from tune_durable.session import staging
from tune_durable.storage.retry import RetryingStore
from tune_durable.tune.state import capture

LONG = "first life\n" * 100


def run(trainable, path, **options):
    options = {"name": "exp", "sync_config": DurableSyncConfig(), "verbose": 0, **options}
    return tune.run(trainable, storage_path=str(path), raise_on_failed_trial=False, **options)


def appending(tried):
    def train(config):
        own = Path(api.get_context().get_trial_dir())
        for path in own / "log", own.parent / "shared log", Path("artifact"):
            with path.open("a") as file:
                file.write("second life\n" if tried.exists() else LONG)
        api.report({"folders": [os.getcwd(), str(own.parent)], "staged": os.listdir(own)})
        assert tried.exists() or tried.touch()

    return train


@pytest.mark.parametrize("first", ["durable", "with no list of bulky files", "plain Ray"])
def test_a_failed_trial_appends_to_its_files_on_another_machine(here, tmp_path, monkeypatch, first):
    monkeypatch.setattr(staging, "JOURNAL_SHARE", 400)
    train, durable = appending(tmp_path / "tried"), DurableSyncConfig(sync_artifacts=True)
    with monkeypatch.context() as patch:
        if first == "with no list of bulky files":
            patch.setattr(capture, "LISTS_BULKY", "other")
            patch.setattr("tune_durable.session.committer.BULKY", "other/")
        config = api.SyncConfig(sync_artifacts=True) if first == "plain Ray" else durable
        [trial] = run(train, tmp_path / "a", sync_config=config).trials
    for folder in trial.last_result["folders"]:
        shutil.rmtree(folder)
    (tmp_path / "a").rename(tmp_path / "b")

    [trial] = run(train, tmp_path / "b", sync_config=durable, resume="AUTO+ERRORED").trials

    for name in "log", "../shared log", "artifact":
        assert Path(trial.path, name).read_text() == LONG + "second life\n"
    assert not list(tmp_path.rglob("*.earlier-*"))
    assert Path(trial.storage._get_session_path()).stat().st_mode & 0o077 == 0
    if first == "durable":
        assert "artifact" not in trial.last_result["staged"]


def test_a_trial_whose_file_cannot_be_fetched_fails_alone(here, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "JOURNAL_SHARE", 400)
    train, download = appending(tmp_path / "tried"), RetryingStore.download
    [trial] = run(train, tmp_path).trials

    def refusing(store, path, target):
        if path.endswith("/log"):
            raise StorageError("It is denied.")
        download(store, path, target)

    monkeypatch.setattr(RetryingStore, "download", refusing)
    trials = run(train, tmp_path, resume="AUTO+ERRORED", num_samples=2).trials

    assert sorted(each.status for each in trials) == ["ERROR", "TERMINATED"]
    assert Path(trial.path, "log").read_text() == LONG
    assert "could not be fetched" in Path(trial.path, "error.txt").read_text()


@pytest.mark.parametrize("reuse", [False, True])
def test_what_a_trial_writes_as_it_ends_reaches_storage(here, tmp_path, reuse):
    class Exporting(tune.Trainable):
        def step(self):
            return {"done": True}

        def reset_config(self, config):
            return True

        def _export_model(self, export_formats, export_dir):
            with Path(export_dir, "model").open("a") as file:  # A second export would show.
                file.write(self.trial_id)
            return {}

        def cleanup(self):
            Path(self.logdir, "farewell").write_text(self.trial_id)

    class AtTheEnd(searches.Watcher):
        def on_trial_complete(self, trial, **info):
            stored.append(Path(trial.path, "model").exists())

    stored = []
    trials = run(
        Exporting,
        tmp_path,
        sync_config=DurableSyncConfig(sync_artifacts=True),
        export_formats=["model"],
        callbacks=[AtTheEnd()],
        num_samples=2,
        max_concurrent_trials=1,
        reuse_actors=reuse,
    ).trials

    assert stored == [True, True]
    for name, writers in ("model", trials), ("farewell", trials[-1:] if reuse else trials):
        assert [Path(t.path, name).read_text() for t in writers] == [t.trial_id for t in writers]


def test_a_large_file_of_a_killed_search_in_format_2_goes_on(here, tmp_path):
    experiment = formats.copy_of("large-file", tmp_path, 2)

    def write_a_large_file(config):
        with Path(api.get_context().get_trial_dir(), formats.LARGE_FILE).open("ab") as file:
            file.write(b"more")

    assert not tune.Tuner.restore(str(experiment), write_a_large_file).fit().errors

    (file,) = experiment.glob(f"*/{formats.LARGE_FILE}*")
    is_whole = file.read_bytes() == formats.large_content() + b"more"  # A diff would take minutes.
    assert is_whole


def test_a_trial_on_a_reused_actor_has_its_files_stored_too(here, tmp_path):
    def train(config):
        Path(api.get_context().get_trial_dir(), "notes").write_text("kept")
        api.report({})

    trials = run(train, tmp_path, num_samples=2, max_concurrent_trials=1, reuse_actors=True).trials

    assert len({trial.last_result["pid"] for trial in trials}) == 1
    assert [Path(trial.path, "notes").read_text() for trial in trials] == ["kept", "kept"]

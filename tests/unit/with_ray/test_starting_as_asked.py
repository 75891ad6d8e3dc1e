"""What a script asks for is done, or refused before anything is written."""

import pytest
from ray import tune

from tests.support import checks, formats, searches
from tests.support.driven import never_runs
from tests.support.multi_experiment import experiment
from tests.support.s3 import SECRET_KEY
from tests.support.stored import command
from tune_durable import (
    DurableCallback,
    DurableSyncConfig,
    Fork,
    LeaseHeldError,
    OptionError,
    ResumeError,
    open_experiment,
)
from tune_durable.journal.lease import Lease
from tune_durable.storage.backends.local import LocalStore
from tune_durable.tune.controller import DurableController
from tune_durable.tune.resume import generated_names

SECOND = "2030-01-01_00-00-00"
NAME = f"never_runs_{SECOND}"


class Started(BaseException):
    """The search has been let in, and has stored its first snapshot."""


@pytest.fixture(autouse=True)
def _in_place_of_a_cluster(monkeypatch):
    def start_and_stop(controller, **_):
        controller._checkpoint_manager.start()
        controller._checkpoint_manager.abandon()
        raise Started(controller.experiment_path)

    monkeypatch.setattr("ray.tune.tune._ray_auto_init", lambda **_: None)
    monkeypatch.setattr("ray.tune.tune._setup_signal_catching", lambda: None)
    monkeypatch.setattr("ray.cluster_resources", dict)
    monkeypatch.setattr("ray.tune.utils.date_str", lambda: SECOND)
    monkeypatch.setattr(DurableController, "setup_experiments", start_and_stop)


def folder_of(start, *given, **named):
    with pytest.raises(Started) as started:
        start(*given, **named)
    return str(started.value).rpartition("/")[2]


def run(root, way="function", name=None, resume=None, **options):
    place = {"storage_path": str(root), "sync_config": DurableSyncConfig(**options)}
    if way == "Tuner":
        run_config = searches.api.RunConfig(name=name, **place)
        return tune.Tuner(never_runs, run_config=run_config).fit()
    if way == "Experiment":
        return tune.run(tune.Experiment(name, never_runs, **place), resume=resume)
    trainable = [never_runs] if way == "list" else never_runs
    return tune.run(trainable, name=name, resume=resume, **place)


@pytest.mark.parametrize("way", ["function", "list", "Experiment"])
@pytest.mark.parametrize(
    "asked",
    [{"resume": "AUTO"}, {"resume": "AUTO+ERRORED"}, {"resume": True}, {"auto_resume": True}],
)
def test_a_resume_without_a_name_is_refused(tmp_path, way, asked):
    with pytest.raises(OptionError, match="finds the experiment by its name"):
        run(tmp_path, way, **asked)
    assert not list(tmp_path.iterdir())


def test_an_experiment_object_brings_its_own_name(tmp_path):
    assert folder_of(run, tmp_path, "Experiment", "mine", auto_resume=True) == "mine"


@pytest.mark.parametrize("way", ["function", "Tuner"])
def test_a_name_that_ray_does_not_date_is_found_again(tmp_path, monkeypatch, way):
    monkeypatch.setenv("TUNE_DISABLE_DATED_SUBDIR", "1")
    assert [folder_of(run, tmp_path, way, auto_resume=True) for _ in "12"] == ["never_runs"] * 2


@pytest.mark.parametrize("way", ["function", "list", "Experiment", "Tuner"])
def test_unnamed_jobs_of_the_same_second_get_a_folder_each(tmp_path, way):
    Lease.acquire(LocalStore(tmp_path / NAME), 15)
    assert [folder_of(run, tmp_path, way) for _ in "23"] == [f"{NAME}_2", f"{NAME}_3"]


def test_the_loser_of_a_race_for_a_generated_name_restores_under_its_own(tmp_path, monkeypatch):
    def after_our_look(store):
        if store.label.endswith(NAME):
            lease = Lease.acquire(store, 1)
            monkeypatch.setattr("tune_durable.clock.Clock.sleep", lambda *_: lease.beat())
        return []

    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(generated_names, "list_claims", after_our_look)
        assert folder_of(run, tmp_path, "Tuner") == f"{NAME}_2"
    restored = tune.Tuner.restore(str(tmp_path / f"{NAME}_2"), never_runs)
    assert folder_of(restored.fit) == f"{NAME}_2"


def test_a_given_name_is_never_changed(tmp_path, monkeypatch):
    lease = Lease.acquire(LocalStore(tmp_path / NAME), 1)
    monkeypatch.setattr("tune_durable.clock.Clock.sleep", lambda *_: lease.beat())
    with pytest.raises(LeaseHeldError):
        run(tmp_path, name=NAME)


def test_a_fork_onto_a_search_in_plain_rays_layout_is_refused(tmp_path):
    source, root = formats.copy_of("finished", tmp_path), tmp_path / "plain"
    assert command("export", source, root / "exp").code == 0
    before = checks.files_of(root)
    with pytest.raises(ResumeError, match="no fork"):
        run(root, name="exp", fork=Fork(source, best=1), auto_resume=True)
    assert checks.files_of(root) == before


@pytest.mark.parametrize(
    ("root", "options", "cause"),
    [
        ("other", {}, "side by side"),
        ("", {"sync_artifacts": True}, "sync_artifacts"),
        ("", {"mirrors": ["copy"]}, "'two' has a `mirrors`"),
        ("", {"keep_best": 1}, "'two' has a `keep_best`"),
    ],
)
def test_experiments_that_one_journal_cannot_serve_are_refused(tmp_path, root, options, cause):
    first = experiment("one", tmp_path, sync_config=DurableSyncConfig())
    second = experiment("two", tmp_path / root, sync_config=DurableSyncConfig(**options))
    with pytest.raises(OptionError, match=f"{cause}.*concurrent=False"):
        tune.run([first, second])
    assert not list(tmp_path.iterdir())


def test_a_durable_experiment_behind_a_plain_one_is_refused(tmp_path):
    second = experiment("two", tmp_path, sync_config=DurableSyncConfig())
    with pytest.raises(OptionError, match="the first has no DurableSyncConfig"):
        tune.run([experiment("one", tmp_path), second])
    assert not (tmp_path / "two").exists()


def test_no_version_of_the_tuner_file_that_plain_ray_wrote_keeps_the_key(bucket):
    def tuner():
        run_config = searches.api.RunConfig(
            name="exp",
            storage_path=bucket.name,
            storage_filesystem=bucket.server.pyarrow(),
            callbacks=[DurableCallback()],
        )
        return tune.Tuner(never_runs, run_config=run_config)

    def versions():
        listed = client.list_object_versions(Bucket=bucket.name)["Versions"]
        named = ({"Key": each["Key"], "VersionId": each["VersionId"]} for each in listed)
        return {
            str(each): client.get_object(Bucket=bucket.name, **each)["Body"].read()
            for each in named
        }

    client = bucket.server.client()
    client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    client.put_object(Bucket=bucket.name, Key="exp/tuner.pkl", Body=b"harmless")
    tuner()  # A job that is killed at its start.
    second = tuner()
    assert len(checks.files_holding(versions(), SECRET_KEY)) == 2

    assert folder_of(second.fit) == "exp"

    checks.assert_no_credentials(left := versions())
    assert b"harmless" in left.values()


def test_a_fork_that_plain_ray_has_continued_is_still_its_scripts_fork(tmp_path):
    options = {"fork": Fork(formats.copy_of("finished", tmp_path), best=1), "auto_resume": True}
    folder_of(run, root := tmp_path / "fork", name="exp", **options)
    assert command("export", root / "exp").code == 0
    state = max(root.glob("exp/experiment_state-*.json"))
    state.rename(state.with_name(f"experiment_state-{SECOND}.json"))

    for _ in "adopted", "resumed":
        assert folder_of(run, root, name="exp", **options) == "exp"

    assert open_experiment(root / "exp").forked_from

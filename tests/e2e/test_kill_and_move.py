"""The main job: run, kill, move, resume."""

import shutil
from collections import Counter

import pytest

import tune_durable
from tests.support import checks
from tests.support.s3 import SECRET_KEY
from tune_durable.journal.reader import read_files, read_state
from tune_durable.storage.backends.local import LocalStore
from tune_durable.storage.local_files import TEMPORARY_PREFIX

GRID = {"grid": [0.1, 0.2, 0.3, 0.4], "at_once": 2, "config": {"steps": 6, "pause": 0.15}}
KILL = {"after": 8, "delay": 0.1}
QUICK = {"commit_period": 0.1}


def test_a_bare_restore_on_a_new_machine_loses_at_most_three_steps(start, tmp_path):
    spec = {**GRID, "name": "résumé des essais", "keep": 1, "config": {"steps": 8, "pause": 0.5}}
    old, new = tmp_path / "old mount", tmp_path / "nouveau dépôt"
    first = start("local", spec, old, kill={"after": 11, "delay": 0.2}).die()
    old.rename(new)
    experiment = new / "résumé des essais"
    state = read_state(LocalStore(experiment))
    assert not [key for key, data in state.records.items() if b"old mount" in data]

    second = start("local", spec, experiment, mode="restore", durable=None).succeed()

    assert not old.exists()
    checks.assert_each_step_once(experiment, trials=4, steps=8)
    redone = Counter(trial for trial, _ in set(first.steps) & set(second.steps))
    assert max(redone.values(), default=0) <= 3
    assert len(second.steps) < 4 * 8
    assert [len(checks.checkpoints_of(each)) for each in checks.trial_folders(experiment)] == [
        1
    ] * 4
    assert second.log.count("continuing from a checkpoint") == 1
    assert second.summary["tally"] == 4 * 8


def test_tune_run_resumes_a_class_trainable_after_a_move(drive, tmp_path):
    spec = {**GRID, "class": True, "config": {"steps": 9, "every": 4, "pause": 0.15}}
    job = {"mode": "run", "resume": "AUTO", "durable": QUICK}
    drive(spec, tmp_path / "a", kill_at="steps past a checkpoint", **job).die()
    (tmp_path / "a").rename(tmp_path / "b")

    second = drive(spec, tmp_path / "b", **{**job, "resume": True, "install": True}).succeed()

    assert not (tmp_path / "a").exists()
    checks.assert_each_step_once(tmp_path / "b/exp", trials=4, steps=9)
    assert len(second.steps) < 4 * 9
    aside = [checks.rows_of(f.parent, f.name) for f in tmp_path.glob("b/exp/*/set_aside.jsonl")]
    assert aside
    assert all(rows[0]["step"] in (1, 5) for rows in aside)


@pytest.mark.parametrize("stage", ["flush_deletes", "tuner.pkl"])
def test_a_resume_completes_a_final_flush_that_was_killed(drive, tmp_path, stage):
    spec, experiment = {"grid": [0.1, 0.2], "at_once": 1, "keep": 1}, tmp_path / "exp"
    drive(spec, tmp_path, kill_before=stage).die()
    assert b"load_tuner" in (experiment / "tuner.pkl").read_bytes()
    (half_written := checks.trial_folders(experiment)[0] / f"{TEMPORARY_PREFIX}0123").touch()

    second = drive(spec, experiment, mode="restore", durable=None).succeed()

    assert second.steps == []
    assert not half_written.exists()
    checks.assert_each_step_once(experiment, trials=2, steps=4)
    assert [len(checks.checkpoints_of(each)) for each in checks.trial_folders(experiment)] == [1, 1]
    checks.assert_is_finished_tuner((experiment / "tuner.pkl").read_bytes())


@pytest.mark.parametrize(
    "form",
    ["pyarrow", *(pytest.param(each, marks=pytest.mark.variant) for each in ("s3fs", "uri"))],
)
def test_a_bucket_holds_no_key_and_moves_to_a_folder(drive, bucket, tmp_path, form):
    spec = {**GRID, "name": "essai é"}
    job = {"filesystem": form, "port": bucket.server.port} if form != "uri" else {}
    place = f"{bucket.name}/runs" if job else bucket.uri("runs")
    first = drive(spec, place, kill=KILL, durable=QUICK, **job).die()
    files = bucket.contents("runs/essai é/")
    checks.assert_no_credentials(files)
    assert SECRET_KEY not in first.log
    experiment = checks.write_files(files, tmp_path / "moved")

    drive(spec, experiment, mode="restore", durable=None).succeed()

    checks.assert_each_step_once(experiment, trials=4, steps=6)
    assert bucket.contents("runs/essai é/").keys() >= files.keys()
    assert len(tune_durable.open_experiment(bucket.uri("runs/essai é")).trials) < 4


def test_a_folder_moves_to_a_bucket_and_the_finished_view_holds_no_key(drive, bucket, tmp_path):
    spec = {**GRID, "searcher": "optuna", "samples": 4}
    del spec["grid"]
    drive(spec, tmp_path / "local", kill=KILL, durable=QUICK).die()
    client = bucket.server.client()
    for name, data in checks.files_of(tmp_path / "local/exp").items():
        client.put_object(Bucket=bucket.name, Key=f"new name é/{name}", Body=data)
    shutil.rmtree(tmp_path / "local")

    drive(spec, bucket.uri("new name é"), mode="restore", durable=None).succeed()

    assert not (tmp_path / "local").exists()
    files = bucket.contents("new name é/")
    assert len(files) == len(bucket.contents())
    checks.assert_no_credentials(files)
    checks.assert_is_finished_tuner(files["tuner.pkl"])
    checks.assert_each_step_once(checks.write_files(files, tmp_path / "end"), trials=4, steps=6)


@pytest.mark.parametrize("scheduler", [pytest.param("pbt", marks=pytest.mark.variant), "pb2"])
def test_borrowed_checkpoints_survive_a_kill_and_a_move(drive, tmp_path, scheduler):
    config = {"steps": 10, "pause": 0.1}
    spec = {"grid": [0.01, 0.02, 0.9, 0.95], "scheduler": scheduler, "keep": 1, "config": config}
    drive(spec, tmp_path / "a", kill_at="borrowed checkpoint").die()
    (tmp_path / "a").rename(tmp_path / "b")
    store = LocalStore(tmp_path / "b/exp")
    policy = read_files(store, read_state(store))["pbt_global.txt"]
    trials = tune_durable.open_experiment(tmp_path / "b/exp").trials
    assert any(not (t.latest_checkpoint or t.folder).startswith(t.folder) for t in trials)

    second = drive(spec, tmp_path / "b/exp", mode="restore", durable=None).succeed()

    assert second.summary["errors"] == 0
    assert not (tmp_path / "a").exists()
    assert [trial["steps"][-1] for trial in second.summary["trials"]] == [10] * 4
    assert sum(len(trial["steps"]) for trial in second.summary["trials"]) == second.summary["tally"]
    assert store.get("pbt_global.txt").startswith(policy)
    for folder in checks.trial_folders(tmp_path / "b/exp"):
        checks.assert_logs_agree(folder)

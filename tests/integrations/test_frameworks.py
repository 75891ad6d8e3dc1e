"""Other frameworks inside and beside a search that is killed. Run with `make test-integrations`."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.fs
import pytest

from tests.integrations.work import ENDS_WITH
from tests.support.drivers import ROOT, environment, ray_cluster
from tests.support.stored import command, files_in
from tune_durable import open_experiment
from tune_durable.storage.location import locate

STEPS = [1, 2, 3, 4, 5, 6]
_NO_REPORTS_HOME = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


@pytest.fixture(scope="module")
def search(moto):
    def run(work, root, **job):
        status = ENDS_WITH[job.get("by", signal.SIGKILL)] if "kill" in job else 0
        job = json.dumps({"work": work, "root": str(root), **job})
        done = subprocess.run(
            [sys.executable, "-m", "tests.integrations.frameworks", job],
            env=environment(RAY_ADDRESS=address),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout[-5000:]
        return done.stdout

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**moto.environment(), **_NO_REPORTS_HOME}.items():
            patch.setenv(name, value)
        with ray_cluster(cpus=3) as address:
            yield run


@pytest.fixture(scope="module")
def calm(search, tmp_path_factory):
    """The storage root of an undisturbed search with Ray Train."""
    search("launch_train", root := tmp_path_factory.mktemp("calm"))
    return root


def outcome(root, name="exp"):
    """Each trial's rows and status. Where its rows end is the scheduler's decision."""
    experiment = open_experiment(f"{root}/{name}")
    rows, keys = experiment.rows(), ("training_iteration", "epoch", "loss", "done")
    return {
        trial.config["lr"]: (trial.status, [[row.get(k) for k in keys] for row in rows[trial.id]])
        for trial in experiment.trials
    }


def move(old, new):
    source, target = locate(old), locate(new)
    if target.filesystem.type_name == "local":
        for each in source.filesystem.get_file_info(
            pyarrow.fs.FileSelector(source.path, True, True)
        ):
            Path(new, each.path.removeprefix(f"{source.path}/")).parent.mkdir(0o777, True, True)
    pyarrow.fs.copy_files(
        source.path,
        target.path,
        source_filesystem=source.filesystem,
        destination_filesystem=target.filesystem,
        use_threads=False,
    )
    source.filesystem.delete_dir(source.path)


def pulled(experiment, folder):
    assert command("pull", experiment, folder).code == 0
    return {name: data for name, data in files_in(folder).items() if not name.startswith(".")}


def test_ray_train_killed_and_moved_ends_as_if_undisturbed(search, calm, bucket, tmp_path):
    old, new = (f"s3://{bucket.name}/{name}" for name in "ab")
    expected, model = outcome(calm), pulled(calm / "exp", tmp_path / "model")
    assert [len(rows) for _, rows in expected.values()] == [6, 4]
    assert list(model) == ["model.json"]

    search("launch_train", old, kill=4)
    assert len(open_experiment(f"{old}/exp").results()) < 4
    move(old, new)
    trains = {key for key in bucket.contents("b/") if "/checkpoint_2" in key}
    log = search("launch_train", new, copies=str(tmp_path))
    assert outcome(new) == expected
    assert "results lack" not in log
    assert trains and trains <= bucket.contents("b/").keys()
    assert files_in(tmp_path / "local/best") == model
    assert pulled(tmp_path / "mirror", tmp_path / "from-mirror") == model

    move(new, last := tmp_path / "last")
    experiment = open_experiment(last / "exp")
    assert pulled(last / "exp", tmp_path / "pulled") == model
    assert files_in(experiment.download(experiment.best_checkpoint(), tmp_path / "best")) == model
    paths = list(experiment.results()["checkpoint_path"])
    assert all(path.startswith(str(last)) and Path(path, "model.json").exists() for path in paths)
    assert f"BEST {paths[5]}" in search("launch_train", last)


def test_ray_train_given_notice_goes_on_from_a_mirror_alone(search, calm, tmp_path):
    lost, mirror = tmp_path / "lost", tmp_path / "mirror"
    search("launch_train", lost, copies=str(tmp_path), kill=5, by=signal.SIGTERM)
    shutil.rmtree(lost)
    before = open_experiment(mirror).results()
    search("launch_train", tmp_path, name="mirror", train_root=str(mirror / "ray_train"))
    assert outcome(tmp_path, "mirror") == outcome(calm)
    after = open_experiment(mirror).results()
    assert before["pid"][0] == after["pid"][0] != after["pid"][5]
    assert all(Path(path, "model.json").exists() for path in after["checkpoint_path"])
    assert pulled(mirror, tmp_path / "pulled") == pulled(calm / "exp", tmp_path / "model")


def test_ray_train_loses_no_row_though_no_commit_knew_of_it(search, tmp_path):
    search("launch_torch_workers", tmp_path, rates=[0.1], commit_period=1000, kill=3)
    assert open_experiment(tmp_path / "exp").results().empty
    search("launch_torch_workers", tmp_path, rates=[0.1])
    rows = open_experiment(tmp_path / "exp").results()
    assert list(rows["epoch"]) == list(rows["training_iteration"]) == STEPS


@pytest.mark.parametrize("work", ["fit_with_lightning", "fit_with_xgboost"])
def test_a_framework_killed_on_s3_ends_as_if_undisturbed(search, bucket, tmp_path, work):
    root = f"s3://{bucket.name}"
    search(work, tmp_path)
    search(work, root, kill=4)
    before = open_experiment(f"{root}/exp").results()
    search(work, root)
    assert outcome(root) == outcome(tmp_path)
    assert [len(rows) for _, rows in outcome(root).values()] == [6, 4]
    processes = open_experiment(f"{root}/exp").results()["pid"]
    assert before["pid"][0] == processes[0] != processes[5]
    assert command("verify", "--deep", f"{root}/exp").code == 0


def test_mlflow_has_one_closed_run_a_trial_with_all_its_steps(search, tmp_path):
    import mlflow

    job = {"mlflow": f"sqlite:///{tmp_path}/mlflow.db", "rates": [0.1, 0.2, 0.3]}
    client = mlflow.MlflowClient(job["mlflow"])
    tracked = client.create_experiment("exp", str(tmp_path / "artifacts"))
    search("count", tmp_path / "old", **job, kill=3)
    # This driver commits only at its start, so the second trial begins after the last commit.
    search("count", tmp_path / "old", **job, commit_period=1000, kill=8)
    assert [run.info.status for run in client.search_runs([tracked])] == ["RUNNING", "FINISHED"]
    (tmp_path / "old").rename(tmp_path / "new")  # This changes one of the parameters.
    search("count", tmp_path / "new", **job)
    runs = client.search_runs([tracked])
    assert sorted(float(run.data.params["lr"]) for run in runs) == job["rates"]
    for run in runs:
        assert run.info.status == "FINISHED"
        history = client.get_metric_history(run.info.run_id, "epoch")
        assert {(each.step, each.value) for each in history} == {(n, n) for n in STEPS}


def test_offline_weights_and_biases_is_given_the_same_run_again(search, tmp_path):
    job = {"wandb": str(tmp_path), "rates": [0.1]}
    search("count", tmp_path, **job, kill=6)
    search("count", tmp_path, **job)
    [trial] = open_experiment(tmp_path / "exp").trials
    assert list(open_experiment(tmp_path / "exp").results()["epoch"]) == STEPS
    assert {file.name for file in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{trial.id}.wandb"
    }
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2

"""A user's script: `python -m tests.stores.search start|resume|read FOLDER CLIENT PORT SCRATCH`."""

import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import ray
from ray import tune

from tests.stores import clients
from tests.support.s3 import Server

STEPS, LAST_BEFORE_THE_KILL = 6, 3
RATES = [2, 3]


def checkpoint_files(step, total):
    return {"step": str(step), "model/layers/total": str(total), "model/empty": ""}


def files_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def train(config):
    done, total = 0, 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            files = files_of(folder)
        done, total = int(files["step"]), int(files["model/layers/total"])
    for step in range(done + 1, STEPS + 1):
        if step > LAST_BEFORE_THE_KILL and os.environ["STAGE"] == "start":
            threading.Event().wait()
        total = total * config["rate"] + step
        with tempfile.TemporaryDirectory() as folder:
            for name, text in checkpoint_files(step, total).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text)
            metrics = {"step": step, "total": total, "began_after": done}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def filesystem_of(client, port):
    if client == "s3":
        return Server(port).pyarrow()
    return None if client == "folder" else getattr(clients, client)(port)


def run(stage, folder, filesystem):
    import tune_durable

    for_workers = {"PYTHONPATH": os.environ["PYTHONPATH"], "STAGE": stage}
    ray.init(os.environ["RAY_ADDRESS"], runtime_env={"env_vars": for_workers})
    if stage == "resume":
        tuner = tune.Tuner.restore(f"{folder}/exp", train, storage_filesystem=filesystem)
    else:
        config = tune.RunConfig(
            name="exp",
            storage_path=folder,
            storage_filesystem=filesystem,
            sync_config=tune_durable.DurableSyncConfig(commit_period=0.2),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
            verbose=0,
        )
        tuner = tune.Tuner(train, param_space={"rate": tune.grid_search(RATES)}, run_config=config)
    assert tuner.fit().num_errors == 0


def read_with_plain_ray(folder, filesystem, scratch):
    sys.modules["tune_durable"] = None
    found = {}
    analysis = tune.ExperimentAnalysis(f"{folder}/exp", storage_filesystem=filesystem)
    for result in tune.ResultGrid(analysis):
        rows = result.metrics_dataframe[["step", "total", "began_after"]].to_numpy().tolist()
        with result.checkpoint.as_directory() as checkpoint:
            found[result.config["rate"]] = {"rows": rows, "checkpoint": files_of(checkpoint)}
    Path(scratch, "found").write_text(json.dumps(found))


if __name__ == "__main__":
    stage, folder, client, port, scratch = sys.argv[1:]
    if stage == "read":
        read_with_plain_ray(folder, filesystem_of(client, int(port)), scratch)
    else:
        run(stage, folder, filesystem_of(client, int(port)))

"""One timed `fit()`, or one timed opening of its results, in a process of its own."""

import base64
import json
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

import psutil
import ray
from ray import tune

from tests.support.s3 import Server

SHAPES = {
    "many trials": {"trials": 200, "steps": 10, "metrics": 20, "pause": 0.05},
    "frequent checkpoints": {"trials": 16, "steps": 10, "metrics": 100, "pause": 0.5, "files": 11},
    "slow link": {
        "trials": 2,
        "steps": 16,
        "metrics": 1,
        "pause": 2.5,
        "files": 1,
        "bytes": 25_000_000,
    },
    "large results": {"trials": 1, "steps": 20, "metrics": 1, "pause": 0.5, "files": 1},
    "50 trials": {"trials": 50, "steps": 5, "metrics": 20, "pause": 0.1},
    "500 trials": {"trials": 500, "steps": 5, "metrics": 20, "pause": 0.1},
    "wide log": {"trials": 1, "steps": 120, "metrics": 200, "pause": 0},
    "wide log, 10 times as long": {"trials": 1, "steps": 1200, "metrics": 200, "pause": 0},
}
AT_ONCE = 4
CHECKPOINT_BYTES = 200_000
LARGE_CHECKPOINT_MIB = 1024
LARGE_RESULT_BYTES = 5_000_000


def wait_for_the_other_actors(gate):
    """If a trial ends while an actor is still starting, Tune drops that actor and starts another.

    With short trials that repeats for minutes, whatever the storage, and would drown its cost.
    """
    Path(gate, str(os.getpid())).touch()
    while len(os.listdir(gate)) < AT_ONCE:
        time.sleep(0.01)


def train(config):
    if "gate" in config:
        wait_for_the_other_actors(config["gate"])
    in_report, began = 0.0, time.time()
    for _ in range(config["steps"]):
        time.sleep(config["pause"])
        metrics = {f"metric_{n}": random.random() for n in range(config["metrics"])}
        if "text_bytes" in config:
            metrics["text"] = base64.b64encode(os.urandom(config["text_bytes"] * 3 // 4)).decode()
        if not config.get("files"):
            tune.report(metrics)
            continue
        with tempfile.TemporaryDirectory() as folder:
            for n in range(config["files"]):
                Path(folder, f"part_{n}").write_bytes(
                    os.urandom(config.get("bytes", CHECKPOINT_BYTES) // config["files"])
                )
            started = time.perf_counter()
            metrics |= {"report_seconds": in_report, "began": began, "reported": time.time()}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
            in_report += time.perf_counter() - started


def save_large(config):
    process, block = psutil.Process(), os.urandom(1 << 20)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "weights").open("wb") as file:
            file.writelines([block] * LARGE_CHECKPOINT_MIB)
            os.fsync(file.fileno())
        memory, done = [process.memory_info().rss], threading.Event()

        def watch():
            while not done.wait(0.02):
                memory.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        started = time.perf_counter()
        tune.report({}, checkpoint=tune.Checkpoint.from_directory(folder))
        seconds = time.perf_counter() - started
        done.set()
    tune.report({"upload_seconds": seconds, "extra_mib": (max(memory) - memory[0]) / (1 << 20)})


def tuner_for(job, **run_config):
    if job["work"] == "large checkpoint":
        return tune.Tuner(save_large, run_config=tune.RunConfig(**run_config))
    if job["work"] == "PPO":
        from tests.integrations.work import ppo_tuner

        return ppo_tuner(iterations=10, **run_config)
    shape = SHAPES[job["work"]]
    if job["work"].endswith(" trials"):
        shape = {**shape, "gate": job["gate"]}
    if job["work"] == "large results":
        shape = {**shape, "text_bytes": LARGE_RESULT_BYTES}
    return tune.Tuner(
        train,
        param_space=shape,
        tune_config=tune.TuneConfig(
            num_samples=shape["trials"], max_concurrent_trials=AT_ONCE, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            checkpoint_config=tune.CheckpointConfig(num_to_keep=2), **run_config
        ),
    )


def check_complete(job, frames):
    shape = SHAPES.get(job["work"], {"trials": 1, "steps": 10 if job["work"] == "PPO" else 2})
    assert [len(frame) for frame in frames] == [shape["steps"]] * shape["trials"]


def profile(last_results, began, seconds):
    """Splits the time of `fit()` into four parts, each a mean over the actors."""
    by_actor = defaultdict(list)
    for result in last_results:
        by_actor[result["pid"]].append((result["began"] - began, result["reported"] - began))
    parts = {
        "before the first step": mean(min(spans)[0] for spans in by_actor.values()),
        "in trials": mean(sum(b - a for a, b in spans) for spans in by_actor.values()),
        "after the last step": mean(seconds - max(spans)[1] for spans in by_actor.values()),
    }
    return parts | {"between trials": seconds - sum(parts.values())}


class LoopStart(tune.Callback):
    """Tune asks Ray for the first actors in the first step of its loop."""

    at = None

    def on_step_begin(self, iteration, trials, **info):
        LoopStart.at = LoopStart.at or time.time()


def peak_mib():
    """`getrusage` would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fit(job, filesystem):
    ray.init(address=job["address"], log_to_driver=False)
    config = None
    if job["durable"]:
        import tune_durable

        config = tune_durable.DurableSyncConfig(**job.get("options", {}))
    started, began, cpu_before = time.perf_counter(), time.time(), time.process_time()
    results = tuner_for(
        job,
        name="exp",
        storage_path=job["path"],
        storage_filesystem=filesystem,
        sync_config=config,
        callbacks=[LoopStart()],
        verbose=0,
    ).fit()
    measured = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_before,
        "peak_mib": peak_mib(),
    }
    assert not results.errors
    check_complete(job, [result.metrics_dataframe for result in results])
    if job["work"] == "frequent checkpoints":
        assert {len(result.best_checkpoints) for result in results} == {2}
        measured |= profile([result.metrics for result in results], began, measured["seconds"])
        last_step = max(result.metrics["reported"] for result in results)
        measured["spans"] = {
            "trips_before": (began, LoopStart.at),
            "trips_after": (last_step, began + measured["seconds"]),
        }
    extras = ("upload_seconds", "extra_mib", "report_seconds")
    return measured | {name: value for name, value in results[0].metrics.items() if name in extras}


def open_results(job, filesystem):
    if job["durable"]:
        import tune_durable

        tune_durable.install()
    path, started = f"{job['path']}/exp", time.perf_counter()
    if job["open"] == "tuner":
        results = tune.Tuner.restore(path, train, storage_filesystem=filesystem).get_results()
    else:
        results = tune.ResultGrid(tune.ExperimentAnalysis(path, storage_filesystem=filesystem))
    seconds = time.perf_counter() - started
    check_complete(job, [result.metrics_dataframe for result in results])
    return {"seconds": seconds}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    filesystem = job.get("client") and getattr(Server(job["port"]), job["client"])()
    print("\n" + json.dumps((open_results if job.get("open") else fit)(job, filesystem)))

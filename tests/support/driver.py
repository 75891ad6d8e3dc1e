"""A user's script, run as `python -m tests.support.driver JOB.json`. See `drivers.Driver`."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback

from tests.support import preemptible, searches
from tests.support.s3 import Server


def announce_steps(job):
    """Writes a line for each logged row, and signals this process after a number of them."""
    log_result = JsonLoggerCallback.log_trial_result
    rows = 0

    def hit():
        time.sleep(job["kill"].get("delay", 0))
        Path(job["out"], "dying").touch()
        if job["kill"].get("by_parent"):
            return
        os.kill(os.getpid(), getattr(signal, job["kill"].get("signal", "SIGKILL")))

    def logged(self, iteration, trial, result):
        nonlocal rows
        log_result(self, iteration, trial, result)
        with Path(job["out"], "steps").open("a") as file:
            print(trial.trial_id, result["step"], file=file)
        rows += 1
        if job.get("kill") and rows == job["kill"]["after"]:
            threading.Thread(target=hit, daemon=True).start()

    JsonLoggerCallback.log_trial_result = logged


KILL_POINTS = {
    "borrowed checkpoint": lambda trial: not trial.checkpoint.path.startswith(trial.path),
    "steps past a checkpoint": lambda trial: (
        trial.status == "RUNNING"
        and trial.last_result["step"] == trial.latest_checkpoint_result.metrics["step"] + 2
    ),
}


def die_once_committed(is_due):
    """For a test that needs the kill to leave one kind of state, however busy the machine is."""
    from tune_durable.tune.controller import DurableController

    step = DurableController.step

    def watched(self):
        step(self)
        if any(trial.checkpoint and is_due(trial) for trial in self._trials):
            self._checkpoint_manager.flush_journal(60)
            os.kill(os.getpid(), signal.SIGKILL)

    DurableController.step = watched


def die_in_the_final_flush(before):
    """`before` is a method of the session that only the final flush calls, or its last file."""
    from tune_durable.session.writer_session import CommitPipeline
    from tune_durable.storage.backends.local import LocalStore
    from tune_durable.tune.state.tuner import is_finished_file

    def put(store, path, data, usual=LocalStore.put):
        if path == before and is_finished_file(data):
            os.kill(os.getpid(), signal.SIGKILL)
        usual(store, path, data)

    if before == "tuner.pkl":
        LocalStore.put = put
        return
    assert hasattr(CommitPipeline, before)
    setattr(CommitPipeline, before, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def main(job):
    if job.get("durable") is None:  # A fork has the package imported, and this script must not.
        for name in [name for name in sys.modules if name.partition(".")[0] == "tune_durable"]:
            del sys.modules[name]
    if stage := job.get("kill_before"):
        die_in_the_final_flush(stage)
    if state := job.get("kill_at"):
        die_once_committed(KILL_POINTS[state])
    if job.get("without_package"):
        sys.modules["tune_durable"] = None
    if name := job.get("trainable"):
        searches.train = getattr(preemptible, name)
    announce_steps(job)
    ray.init(address=job["address"], **job.get("init", {}))
    spec, mode, config = job["spec"], job.get("mode", "fit"), None
    filesystem = None
    if kind := job.get("filesystem"):
        filesystem = getattr(Server(job["port"]), kind)(**job.get("keys", {}))
    if job.get("durable") is not None:
        import tune_durable

        config = tune_durable.DurableSyncConfig(**job["durable"])
        if job.get("install"):
            tune_durable.install(config)
            config = None
    callbacks = []
    if job.get("with_callback"):
        from tune_durable import DurableCallback

        callbacks.append(DurableCallback())
    if job.get("user_handler"):

        def handler(number, frame):
            Path(job["out"], "handled").touch()
            sys.exit(7)

        signal.signal(getattr(signal, job["user_handler"]), handler)

    tally = None
    if mode == "run":
        searches.seed(spec)
        analysis = tune.run(
            searches.trainable_of(spec),
            name=spec.get("name", "exp"),
            config=searches.space_of(spec),
            storage_path=job["path"],
            storage_filesystem=filesystem,
            sync_config=config,
            checkpoint_config=searches.checkpoint_config_of(spec),
            metric="score",
            mode="max",
            reuse_actors=True,
            resume=job.get("resume"),
            verbose=0,
        )
        results = tune.ResultGrid(analysis)
    else:
        if mode == "fit":
            tuner = searches.tuner_of(spec, job["path"], config, filesystem, callbacks)
        else:
            assert tune.Tuner.can_restore(job["path"], filesystem)
            trainable = searches.trainable_of(spec)
            errored = job.get("resume_errored", False)
            tuner = tune.Tuner.restore(
                job["path"], trainable, storage_filesystem=filesystem, resume_errored=errored
            )
        results = tuner.fit()
        if not ray.util.client.ray.is_connected():
            tally = tuner._local_tuner._run_config.callbacks[0].results
    summary = {
        "errors": results.num_errors,
        "best": results.get_best_result().metrics["score"],
        "tally": tally,
        "trials": [
            {
                "x": result.config["x"],
                "scores": list(result.metrics_dataframe.get("score", [])),
                "steps": [int(step) for step in result.metrics_dataframe.get("step", [])],
                "done": [bool(done) for done in result.metrics_dataframe.get("done", [])],
                "kept": [metrics["step"] for _, metrics in result.best_checkpoints],
            }
            for result in results
        ],
    }
    Path(job["out"], "summary").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

"""Runs scripts on one shared cluster: on plain Ray, with the package, and killed and resumed."""

import contextlib
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.differential import warm
from tests.differential.stage import KILLED, SIDES, VARIABLE, Stage
from tests.support.drivers import ROOT, kill_family, short_temp_folder, wait_until
from tests.support.s3 import HERMETIC_ENVIRONMENT

_DRIVER = str(Path(__file__).with_name("driver.py"))
_PATIENCE = 400
#: Ray starts its workers with `sys.executable`, which is how they come to be forked.
_PYTHON = """#!/bin/sh
case "$1" in *setup_worker.py) exec {python} -IS {warm} run {socket} "$@";; esac
exec {python} "$@"
"""
_HEAD = """
import os, sys, threading, ray
folder = sys.argv[1]
sys.executable = folder + "/python"
context = ray.init(address="local", include_dashboard=False, _temp_dir=folder, num_cpus=16,
                   object_store_memory=100 << 20, log_to_driver=False)
with open(folder + "/address", "w") as file:
    print(context.address_info["address"], file=file)
threading.Event().wait()
"""
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


@dataclass
class Cluster:
    socket: str
    environment: dict
    #: The folder of the package under test.
    package: str

    def outcomes(self, script, folder):
        """By side. A side that did not come to its end has the end of its log instead."""
        stages = [Stage(script, side, folder / side) for side in SIDES]
        with ThreadPoolExecutor() as pool:
            return dict(zip(SIDES, pool.map(self._outcome, stages), strict=True))

    def _outcome(self, stage):
        stage.folder.mkdir(parents=True)
        first_place = stage.storage
        self._drive(stage)
        if stage.side == KILLED:
            if not stage.was_killed:
                return f"It never came to the kill.\n{_log_of(stage)}"
            first_place.rename(stage.storage)
            self._drive(stage)
        return stage.noted("outcome") or _log_of(stage)

    def _drive(self, stage):
        environment = {**self.environment, VARIABLE: str(stage)}
        with (
            (stage.folder / "log").open("a") as log,
            warm.start(self.socket, [_DRIVER], environment, [log.fileno()] * 2) as driver,
        ):
            driver.settimeout(_PATIENCE)
            try:
                driver.recv(1)
            except TimeoutError:
                print(f"It did not end within {_PATIENCE} s.", file=log)


def _log_of(stage):
    return (stage.folder / "log").read_text(errors="replace")[-3000:]


@contextlib.contextmanager
def shared_cluster(checkout=ROOT):
    """`checkout` holds the `tune_durable` to test; the tests are always this one's."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(short_temp_folder()))
        socket, address = str(folder / "warm"), folder / "address"
        (folder / "path").mkdir()
        (folder / "path/tune_durable").symlink_to(Path(checkout, "tune_durable").resolve(True))
        (folder / "path/tests").symlink_to(ROOT / "tests")
        words = {"python": sys.executable, "warm": warm.__file__, "socket": socket}
        (folder / "python").write_text(_PYTHON.format(**{k: shlex.quote(words[k]) for k in words}))
        (folder / "python").chmod(0o700)
        (folder / "head.py").write_text(_HEAD)
        environment = {
            **os.environ,
            **HERMETIC_ENVIRONMENT,
            **_NO_IDLE_WORKERS,
            "PYTHONPATH": str(folder / "path"),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
        }
        server = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", warm.__name__, "serve", socket],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder,
                env=environment,
                text=True,
            )
        )
        stack.callback(kill_family, server.pid)
        package = os.path.realpath(server.stdout.readline().strip())
        head = warm.start(socket, [str(folder / "head.py"), str(folder)], environment)
        stack.callback(head.close)
        stack.callback(kill_family, server.pid)
        wait_until(lambda: address.exists() and address.read_text().endswith("\n"), "Ray")
        yield Cluster(socket, {**environment, "RAY_ADDRESS": address.read_text().strip()}, package)

"""`python -m MODULE`, without the seconds that importing Tune takes each time.

The process is forked from one that has imported Tune and this package, and switched nothing on. It
is a real one all the same: it takes signals, runs its exit hooks, and has the kernel's status.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys

from tests.support.drivers import ROOT, environment

_IMPORTS = ("ray.tune", "ray.dag", "tensorboardX", "tune_durable.tune.hooks.switch")


class ForkServers(contextlib.ExitStack):
    """Two take turns. Forks share the order of their sets and the addresses of their objects, and
    a driver that resumes must not have those of the one that was killed.
    """

    def __init__(self):
        super().__init__()
        self._servers = itertools.cycle([self._start_server(), self._start_server()])

    def _start_server(self):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__]
            env = environment(PYTHONHASHSEED="random")
            self.enter_context(subprocess.Popen(command, stdin=theirs, cwd=ROOT, env=env))
        return self.enter_context(ours)

    def start(self, arguments, env, log):
        """Runs the module that `arguments` begin with. All its output goes to the file `log`."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(next(self._servers), [b"."], [theirs.fileno(), log.fileno()])
        ours.sendall(json.dumps([arguments, env]).encode() + b"\n")
        return ForkedProcess(arguments, ours)


class ForkedProcess:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, connection):
        self.args, self.returncode = arguments, None
        with connection:
            self._reports = connection.makefile("rb", buffering=0)
        self.pid = int(self._reports.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Returns in each process that is asked for, with its two descriptors."""
    for name in _IMPORTS:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):  # Where it is installed, each driver of Ray's loads it.
        importlib.import_module("pydantic.v1")
    gc.freeze()  # Or each fork's collections would walk, and so copy, all that was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        while descriptors := socket.recv_fds(requests, 1, 2)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _fork_and_report(descriptor):
    """Returns the request in the child. Only a parent learns a status, so one stays to tell it."""
    with socket.socket(fileno=descriptor) as connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        if not (pid := os.fork()):
            return request
        try:
            connection.sendall(b"%d\n" % pid)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def _main():
    connection, log = _serve()
    sys.argv, variables = _fork_and_report(connection)
    for number in 1, 2:
        os.dup2(log, number)
    os.close(log)
    os.environ.clear()
    os.environ.update(variables)
    # A shell makes its background jobs ignore Ctrl-C, and a suite may be run as one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()  # Or every fork would draw the same numbers.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()

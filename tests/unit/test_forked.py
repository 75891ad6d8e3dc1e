"""The drivers of the end-to-end tests are forked. Their kills and their ends must be real."""

import atexit
import os
import signal
import sys

import pytest

from tests.support.drivers import environment, wait_until
from tests.support.forked import ForkServers


@pytest.fixture(scope="module")
def servers():
    with ForkServers() as servers:
        yield servers


@pytest.fixture
def run(servers, tmp_path):
    """Runs a program in this module. Returns the process, and a function that reads its output."""

    def run(program):
        with (tmp_path / "log").open("wb") as log:
            process = servers.start(["tests.unit.test_forked", program], environment(A="b"), log)
        return process, (tmp_path / "log").read_text

    return run


def test_a_kill_reaches_the_process_itself_and_runs_no_exit_hook(run):
    process, output = run("os.write(1, b'%d' % os.getpid()); signal.pause()")
    assert wait_until(output, "its id") == str(process.pid)
    assert process.poll() is None
    process.kill()
    assert (process.wait(), output()) == (-signal.SIGKILL, str(process.pid))


def test_it_has_the_given_variables_and_ends_with_its_hooks_and_its_status(run):
    is_hooked = "'open' in vars(sys.modules['ray.tune.experiment.trial'])"
    process, output = run(f"print(os.environ['A'], {is_hooked}); sys.exit(7)")
    assert (process.wait(), output()) == (7, "b False\nexit hook\n")


def test_two_processes_in_a_row_order_their_sets_differently(run):
    hashes = set()
    for _ in range(2):
        process, output = run("print(hash('trial'))")
        assert process.wait() == 0
        hashes.add(output())
    assert len(hashes) == 2


if __name__ == "__main__":
    atexit.register(os.write, 1, b"exit hook\n")
    sys.stdout.reconfigure(line_buffering=True)
    exec(sys.argv[1])

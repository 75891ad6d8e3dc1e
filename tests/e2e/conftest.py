import functools
import logging

import pytest
import ray

import tune_durable
from tests.support.drivers import Driver, kill_family
from tests.support.warm_cluster import warm_cluster


@pytest.fixture(scope="session")
def cluster():
    with warm_cluster(cpus=2) as (_, environment, _):
        yield environment["RAY_ADDRESS"]


@pytest.fixture
def start():
    """Starts drivers in processes of their own, and ends any that a failed test leaves."""
    drivers = []

    def start(*arguments, **job):
        drivers.append(Driver(*arguments, **job))
        return drivers[-1]

    yield start
    for driver in drivers:
        if driver.process.poll() is None:
            kill_family(driver.process.pid)


@pytest.fixture
def drive(cluster, start):
    return functools.partial(start, cluster)


@pytest.fixture(scope="session")
def _connection(cluster):
    ray.init(address=cluster)
    yield
    ray.shutdown()


@pytest.fixture
def here(_connection):
    """For experiments that run in the test's own process."""
    yield
    tune_durable.uninstall()


@pytest.fixture
def messages():
    """What the package logs."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("tune_durable").addHandler(handler)
    yield lines
    logging.getLogger("tune_durable").removeHandler(handler)

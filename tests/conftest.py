import gc
import os

import pytest

from tests.support.s3 import moto_server

# The threads of NumPy's libraries spin while they wait, on cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "variant: one more case of what another test shows; `make soak-kills` runs it"
    )


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk Ray, pandas and every test.


@pytest.fixture(scope="session", autouse=True)
def _each_session_has_rescue_folders_of_its_own(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def moto():
    with moto_server() as server:
        yield server


@pytest.fixture
def bucket(moto):
    return moto.new_bucket()

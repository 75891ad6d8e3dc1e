import os

import pytest

from tests.support.s3 import HERMETIC_ENVIRONMENT, moto_server

os.environ.update(HERMETIC_ENVIRONMENT)


@pytest.fixture(scope="session", autouse=True)
def _rescue_folders_stay_out_of_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def moto():
    with moto_server() as server:
        yield server


@pytest.fixture
def bucket(moto):
    return moto.new_bucket()

import secrets

import pyarrow.fs
import pytest

from tests.stores.components import gcs_emulator
from tests.support.conformance import StoreConformance
from tune_durable.storage.location import locate


@pytest.fixture(scope="module")
def filesystem():
    with gcs_emulator("bucket") as address:
        yield pyarrow.fs.GcsFileSystem(anonymous=True, endpoint_override=address, scheme="http")


class TestGcsEmulator(StoreConformance):
    @pytest.fixture
    def parent(self, filesystem):
        return locate(f"bucket/{secrets.token_hex(4)}", filesystem)

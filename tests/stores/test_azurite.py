import base64
import secrets
import traceback

import pyarrow.fs
import pytest

from tests.stores.components import AZURE_ACCOUNT, AZURE_KEY, azurite, import_adlfs
from tests.support.conformance import StoreConformance
from tune_durable.errors import StorageError
from tune_durable.storage.location import locate


@pytest.fixture(scope="module")
def address():
    with azurite() as address:
        yield address


def through_pyarrow(address, key=AZURE_KEY):
    return pyarrow.fs.AzureFileSystem(
        AZURE_ACCOUNT,
        account_key=key,
        blob_storage_authority=address,
        dfs_storage_authority=address,
        blob_storage_scheme="http",
        dfs_storage_scheme="http",
    )


def through_adlfs(address, key=AZURE_KEY):
    return import_adlfs().AzureBlobFileSystem(
        connection_string=f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};"
        f"AccountKey={key};BlobEndpoint=http://{address}/{AZURE_ACCOUNT};"
    )


@pytest.fixture(params=[through_pyarrow, through_adlfs])
def connect(request):
    return request.param


@pytest.fixture
def container(address):
    name = f"container-{secrets.token_hex(4)}"
    through_pyarrow(address).create_dir(name)
    return name


class TestAzurite(StoreConformance):
    @pytest.fixture
    def parent(self, address, connect, container):
        return locate(f"{container}/some root", connect(address))


def test_a_wrong_key_fails_without_a_retry_and_is_not_shown(address, connect, container):
    wrong = base64.b64encode(b"a wrong key that must not be shown").decode()
    store = locate(f"{container}/exp", connect(address, wrong)).open()
    with pytest.raises(StorageError, match="Check the credentials") as failure:
        store.put("file", b"x")
    assert wrong not in "".join(traceback.format_exception(failure.value))
    assert store.meter.read().retries == 0


def test_a_missing_container_fails_without_a_retry(address, connect):
    store = locate("no-container-here/exp", connect(address)).open()
    with pytest.raises(StorageError, match="The bucket does not exist"):
        store.put("file", b"x")
    assert store.meter.read().retries == 0

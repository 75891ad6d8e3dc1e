import traceback

import pytest

from tests.support.conformance import (
    S3_FORMS,
    StoreConformance,
    files_in,
    race_for_the_lease,
    s3_location,
)
from tests.support.s3 import SECRET_KEY, Bucket, minio_server
from tests.support.transfers import TransferPromises
from tune_durable.errors import StorageError
from tune_durable.journal.lease import Lease
from tune_durable.storage.location import locate
from tune_durable.threads import parallel_map

CONTENDERS = 12


@pytest.fixture(scope="module")
def minio():
    with minio_server() as server:
        yield server


@pytest.fixture(params=S3_FORMS)
def form(request):
    return request.param


@pytest.fixture
def parent(minio, form):
    return s3_location(minio.new_bucket(), form)


class TestMinio(StoreConformance):
    pass


class TestTransfers(TransferPromises):
    @pytest.fixture
    def server(self, minio):
        return minio

    @pytest.fixture(params=["pyarrow", "s3fs"])
    def form(self, request):
        return request.param


def requests_to(store):
    return [
        store.check_root,
        lambda: store.get("file"),
        lambda: store.put("file", b"x"),
        lambda: store.create("file", b"x"),
        lambda: store.delete(["file"]),
    ]


def test_of_many_simultaneous_newcomers_exactly_one_gets_the_lease(parent):
    stores = [parent.open() for _ in range(CONTENDERS)]
    for epoch in range(1, 16):
        (winner,) = race_for_the_lease(stores)
        assert winner.driver.epoch == epoch
        winner.check()
        winner.release()


def test_a_wrong_key_fails_without_a_retry_and_is_not_shown(minio, form, monkeypatch):
    bucket, wrong = minio.new_bucket(), "AKIAWRONGKEYNOTTOSHOW"
    monkeypatch.setattr("tests.support.s3.ACCESS_KEY", wrong)
    store = s3_location(bucket, form).open()
    for request in [store.list, *requests_to(store)]:
        with pytest.raises(StorageError, match="Check the credentials") as failure:
            request()
        shown = "".join(traceback.format_exception(failure.value))
        assert wrong not in shown
        assert "This takes" not in shown  # No policy would help.
        assert SECRET_KEY not in shown
    assert store.meter.read().retries == 0


def test_a_wrong_secret_fails_at_the_claim_without_a_retry_and_is_not_shown(minio, form):
    bucket, wrong = minio.new_bucket(), "aWrongSecretThatMustNotBeShown"
    if form == "uri":
        store = locate(bucket.uri("exp").replace(SECRET_KEY, wrong)).open()
    else:
        store = locate(f"{bucket.name}/exp", getattr(minio, form)(wrong)).open()
    with pytest.raises(StorageError, match="Check the credentials") as failure:
        Lease.acquire(store, timeout=15)
    assert wrong not in "".join(traceback.format_exception(failure.value))
    assert "This takes" not in str(failure.value)
    assert store.meter.read().retries == 0
    assert bucket.contents() == {}


def test_a_missing_bucket_fails_without_a_retry_and_is_not_created(minio, form):
    store = s3_location(Bucket(minio, "no-bucket-here"), form).open()
    for request in requests_to(store):
        with pytest.raises(StorageError, match="The bucket does not exist: create it"):
            request()
    assert store.meter.read().retries == 0
    assert "no-bucket-here" not in str(minio.client().list_buckets()["Buckets"])


def test_a_folder_of_more_than_one_page_is_listed_and_deleted_whole(parent):
    store, paths = parent.open(), [f"wide/{number}" for number in range(1010)]
    parallel_map(lambda path: store.put(path, b""), paths)
    assert sorted(entry.path for entry in store.list("wide")) == sorted(paths)
    store.delete_folder("wide")
    assert files_in(store) == {}


@pytest.mark.parametrize("client", ["pyarrow", "s3fs"])
def test_a_tuner_with_a_wrong_key_is_refused_with_nothing_stored(minio, client):
    from ray import tune

    import tune_durable

    bucket, filesystem = minio.new_bucket(), getattr(minio, client)("a-wrong-secret-key")
    config = tune_durable.DurableSyncConfig()
    run_config = tune.RunConfig("exp", bucket.name, filesystem, sync_config=config)
    try:
        with pytest.raises(StorageError, match="Check the credentials") as refusal:
            tune.Tuner(lambda config: None, run_config=run_config)
    finally:
        tune_durable.uninstall()
    assert "a-wrong-secret-key" not in "".join(traceback.format_exception(refusal.value))
    assert not bucket.contents()

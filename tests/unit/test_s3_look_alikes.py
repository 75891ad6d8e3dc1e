"""Stores that lack something, and settings that only one of two clients would heed."""

import os
import re
import ssl
import subprocess
import sys
from dataclasses import replace

import pyarrow.fs
import pytest

from tests.support.conformance import files_in, s3_location
from tests.support.fakes import FakeClock
from tests.support.link import Link, refusal
from tests.support.s3 import ACCESS_KEY, REGION, SECRET_KEY, Bucket
from tests.support.transfers import LARGE
from tune_durable.checkpoints.transfer import check_checkpoint, upload_checkpoint
from tune_durable.errors import StorageError
from tune_durable.storage.backends import s3_clients
from tune_durable.storage.backends.s3_bucket import Bucket as Root
from tune_durable.storage.backends.s3_versions import S3Versions
from tune_durable.storage.filesystems import native_options
from tune_durable.storage.location import locate

ALONE = "All S3 requests go through your pyarrow filesystem"


@pytest.fixture
def link(bucket):
    s3_clients.note_pyarrow_alone.cache_clear()
    with Link(bucket.server) as link:
        yield link


@pytest.fixture(params=["pyarrow", "s3fs"])
def store(bucket, link, request):
    place = s3_location(Bucket(link.server, bucket.name), request.param, "exp")
    return replace(place.open(), clock=FakeClock())


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/hollow").mkdir(parents=True)
    (tmp_path / "source/weights").write_bytes(LARGE[:9_000_000])
    return tmp_path / "source"


def through(link, bucket, **options):
    options = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY, "region": REGION, **options}
    filesystem = pyarrow.fs.S3FileSystem(endpoint_override=link.server.endpoint, **options)
    return locate(f"{bucket.name}/exp", filesystem).open()


def is_derived(request):
    return "botocore" in request.headers["User-Agent"].lower()


def use_every_ability(store, source=None):
    store.check_root()
    assert store.create("claims/1", b"mine")
    assert not store.create("claims/1", b"yours")
    store.put("file", b"0123456789")
    assert store.get("file") == b"0123456789"
    assert [store.get_range("file", start, 4) for start in (2, 8, 10)] == [b"2345", b"89", b""]
    if source:
        first = upload_checkpoint(source, store, "t/first")
        second = upload_checkpoint(source, store, "t/second", first)
        assert check_checkpoint(store, second).checksums == first.checksums
    store.delete_folder("t")
    store.delete(["file", "absent"])
    assert files_in(store) == {"claims/1": 4}
    assert store.meter.read().retries == 0


@pytest.mark.parametrize("status", [400, 405, 501])
def test_a_store_without_batch_deletes_or_conditions_is_asked_once(store, link, status):
    def is_extra(request):
        return "delete" in request.query or "If-None-Match" in request.headers

    link.answer = lambda request: is_extra(request) and refusal(status, "NotSupported")
    use_every_ability(store)
    assert store.inner.lacks == {"batch delete", "create-if-absent"}
    link.forget()
    store.create("claims/2", b"mine")
    store.delete(["claims/2"])
    assert not any(map(is_extra, link.requests))


def test_a_store_that_knows_only_md5_gets_that(store, link, source):
    def answer(request):
        if is_derived(request) and re.search("checksum|aws-chunked", str(request.headers), re.I):
            return refusal(400, "InvalidArgument")

    link.answer = answer
    use_every_ability(store, source)
    parts = [r for r in link.requests if "partNumber" in r.query and not r.is_copy]
    assert parts
    assert all("Content-MD5" in part.headers for part in parts)


def test_a_store_that_lists_only_whole_folders_works(store, link):
    link.answer = lambda r: r.query.get("prefix", "/")[-1] != "/" and refusal(400, "InvalidRequest")
    use_every_ability(store)
    assert store.inner._bucket.is_usable


def test_a_cache_that_ignores_ranges_changes_no_byte(store, link, source):
    link.answer = lambda request: request.headers.__delitem__("Range")
    use_every_ability(store, source)


def test_a_key_that_may_not_list_is_told_which_right_it_lacks(store, link):
    link.answer = lambda request: request.method != "PUT" and refusal(403, "AccessDenied")
    for request in store.check_root, store.list, lambda: store.get("beats/absent"):
        with pytest.raises(StorageError, match="s3:ListBucket"):
            request()


def test_a_versioned_bucket_works_and_can_be_told(store, bucket, source):
    store.put("file", b"x")
    assert not S3Versions(store, "file").current()
    bucket.server.client().put_bucket_versioning(
        Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"}
    )
    use_every_ability(store, source)
    assert S3Versions(store, "claims/1").current()
    store.delete(["claims/1"])
    assert store.create("claims/1", b"again")


@pytest.mark.parametrize(
    "name",
    [
        "bucket",
        "arn:aws:s3:us-west-2:123456789012:accesspoint/team",
        "arn:aws:s3:us-west-2:123456789012:accesspoint:team",
        "arn:aws-cn:s3-outposts:cn-north-1:123456789012:outpost/op-1/accesspoint/team",
    ],
)
def test_an_access_point_stands_for_the_bucket(name):
    inner, top = Root(None, f"{name}/accesspoint/exp/", None), Root(None, name, None)
    assert (inner.name, inner.key("file")) == (name, "accesspoint/exp/file")
    assert (top.name, top.key("file"), top.prefix()) == (name, "file", "")


@pytest.mark.parametrize("setting", ["HTTP_PROXY", "AWS_PROFILE"])
def test_a_setting_that_pyarrow_passes_over_is_passed_over(link, bucket, monkeypatch, setting):
    for name in "NO_PROXY", "no_proxy", "http_proxy":
        monkeypatch.delenv(name, raising=False)
    with Link(bucket.server) as proxy:
        monkeypatch.setenv(setting, proxy.server.endpoint if "PROXY" in setting else "stale")
        use_every_ability(through(link, bucket))
    assert not proxy.requests
    assert any(map(is_derived, link.requests))


def test_both_clients_sign_for_the_region_of_the_environment(link, bucket, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    use_every_ability(through(link, bucket, region=None))
    regions = {(is_derived(r), r.headers["Authorization"].split("/")[2]) for r in link.requests}
    assert regions == {(False, "eu-north-1"), (True, "eu-north-1")}


def test_every_new_object_gets_the_filesystems_default_metadata(link, bucket, source):
    (source / "vocabulary").write_bytes(LARGE[:100_000])
    store = through(link, bucket, default_metadata={"ACL": "bucket-owner-full-control"})
    use_every_ability(store, source)
    new = [r for r in link.requests if "uploads" in r.query or (r.method == "PUT" and not r.query)]
    assert {request.headers["x-amz-acl"] for request in new} == {"bucket-owner-full-control"}
    assert {request.is_copy for request in new if is_derived(request)} == {True, False}


def test_an_authority_that_only_ssl_cert_file_names_is_trusted(bucket, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    make = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -days 2 -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    program = (
        "import sys; from tune_durable.storage.location import locate;"
        "store = locate(sys.argv[1]).open();"
        "store.put('a', bytes(2 << 20)); store.create('b', b'2')"  # pyarrow makes the larger write.
    )
    with Link(bucket.server, tls=tls) as link:
        uri = Bucket(link.server, bucket.name).uri("exp").replace("=http&", "=https&")
        # pyarrow reads the variable when it is imported.
        environment = {**os.environ, "SSL_CERT_FILE": str(certificate)}
        subprocess.run([sys.executable, "-c", program, uri], env=environment, check=True)
    assert bucket.contents("exp/") == {"a": bytes(2 << 20), "b": b"2"}
    assert [is_derived(request) for request in link.requests] == [False, True]
    assert "aws-chunked" not in str(link.requests[-1].headers)


@pytest.mark.parametrize(
    ("config", "derived"),
    [("[default]\nendpoint_url={}", False), ("[profile other]\nendpoint_url={}", True)],
)
def test_an_endpoint_that_pyarrow_may_or_may_not_heed_leaves_all_to_pyarrow(
    link, tmp_path, monkeypatch, caplog, config, derived
):
    options = {**native_options(link.server.pyarrow()), "endpoint_override": ""}
    (tmp_path / "config").write_text(config.format(link.server.endpoint))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    assert [s3_clients.can_derive_client(options) for _ in range(2)] == [derived] * 2
    assert caplog.text.count(ALONE) == (not derived)


def test_a_second_client_that_does_worse_gives_way_with_one_warning(link, bucket, source, caplog):
    link.answer = lambda request: is_derived(request) and refusal(403, "AccessDenied")
    use_every_ability(through(link, bucket), source)
    assert caplog.text.count(ALONE) == 1
    assert sum(map(is_derived, link.requests)) == 2


def test_a_store_that_is_busy_does_not_cost_the_second_client(link, bucket, caplog):
    refusals = [refusal(503, "SlowDown")] * 3
    link.answer = lambda request: is_derived(request) and refusals and refusals.pop()
    assert replace(through(link, bucket), clock=FakeClock()).create("claims/1", b"mine")
    assert "If-None-Match" in link.requests[-1].headers
    assert ALONE not in caplog.text

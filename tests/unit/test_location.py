import pickle
import traceback

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.support.pickles import pickled_without_keys
from tests.support.s3 import ACCESS_KEY, REGION, SECRET_KEY, Server
from tune_durable.errors import OptionError
from tune_durable.storage.credentials import holds_credentials, redact
from tune_durable.storage.location import locate

# Nothing is sent to it.
UNUSED = Server(port=9)
QUERY = f"endpoint_override=127.0.0.1:9&scheme=http&region={REGION}"


class Keyed(MemoryFileSystem):
    def __init__(self, region=None, password=None, **options):
        super().__init__()


@pytest.mark.parametrize(
    "place",
    ["my exp", "./my exp/", "x/../my exp", "~/my exp", "{}//my exp/", "file://{}/my%20exp"],
)
def test_every_spelling_of_a_folder_leads_to_it(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    location = locate(place.format(tmp_path))
    assert (location.path, location.name) == (f"{tmp_path}/my exp", "my exp")
    assert location.parent.path == str(tmp_path)


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("s3://{}@b/exp/", "b/exp"),
        (" S3://{}@b/my exp é", "b/my exp é"),
        ("s3://{}@b/my%20exp", "b/my exp"),
        ("s3://{}@b/50%/#1", "b/50%/#1"),
        ("s3://{}@b", "b"),
    ],
)
def test_a_uri_gives_its_path_and_a_label_without_credentials(typed, path):
    location = locate(f"{typed.format(f'{ACCESS_KEY}:{SECRET_KEY}')}?{QUERY}")
    assert (location.path, location.open().label) == (path, f"s3://{path}")


@pytest.mark.parametrize("place", ["b/exp/", "s3://b/exp", f"s3://id:{SECRET_KEY}@b/exp?{QUERY}"])
@pytest.mark.parametrize("filesystem", [UNUSED.pyarrow, UNUSED.s3fs])
def test_with_a_filesystem_only_the_path_of_a_place_counts(place, filesystem):
    assert locate(place, filesystem()).open().label == "s3://b/exp"


def test_an_endpoint_can_be_given_beside_the_uri(bucket):
    uri = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{bucket.name}/exp?region={REGION}"
    locate(uri, endpoint_url=bucket.server.endpoint).open().put("file", b"x")
    assert bucket.contents() == {"exp/file": b"x"}


def test_a_local_folder_inside_another_filesystem_is_still_written_atomically(tmp_path):
    subtree = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    for location in locate("exp", subtree), locate(tmp_path / "exp", fsspec.filesystem("file")):
        assert location.open().inner.root == tmp_path / "exp"


@pytest.mark.parametrize(
    "arguments", [("",), ("  ",), (None,), (7,), (b"exp",), ("exp", "s3"), ("nonsense://b/exp",)]
)
def test_what_is_no_place_is_an_option_error(arguments):
    with pytest.raises(OptionError):
        locate(*arguments)


@pytest.mark.parametrize("secret", ["PRIVATE", "PRIVATE/PRIVATE", "PRIVATE@PRIVATE"])
def test_a_mistyped_uri_is_quoted_without_its_secret(secret):
    uri = f"s4://id:{secret}@bucket/exp"
    with pytest.raises(OptionError, match="bucket/exp") as failure:
        locate(uri)
    assert "PRIVATE" not in "".join(traceback.format_exception(failure.value))


def test_only_a_uri_with_a_secret_counts_as_holding_credentials():
    assert holds_credentials("s3://id:secret@b/exp")
    assert holds_credentials("az://c/exp?sv=1&sig=abc")
    assert not holds_credentials(f"s3://b/exp?{QUERY}")
    assert not holds_credentials("abfs://container@account/exp")


def test_the_key_of_a_filesystem_is_masked_wherever_it_is_quoted():
    secrets = [f"unseen-secret-{number}" for number in range(4)]
    locate("b/exp", UNUSED.pyarrow(secrets[0]))
    locate("b/exp", UNUSED.s3fs(secrets[1]))
    locate("exp", pyarrow.fs.SubTreeFileSystem("b", UNUSED.pyarrow(secrets[2])))
    locate("exp", Keyed("north", secrets[3]))
    assert redact(" ".join(secrets)) == "*** *** *** ***"


@pytest.mark.parametrize(
    "build",
    [
        UNUSED.pyarrow,
        UNUSED.s3fs,
        lambda: pyarrow.fs.SubTreeFileSystem("bucket", UNUSED.pyarrow()),
        lambda: pyarrow.fs.AzureFileSystem(
            "account", account_key=SECRET_KEY, blob_storage_authority="127.0.0.1:9"
        ),
        lambda: Keyed("north", SECRET_KEY),
        lambda: Keyed(client={"url": f"http://id:{SECRET_KEY}@127.0.0.1", "token": SECRET_KEY}),
        lambda: Keyed(url=f"http://127.0.0.1/container?sig={SECRET_KEY}"),
        pyarrow.fs.LocalFileSystem,
    ],
)
def test_a_keyless_pickle_loads_and_holds_no_credential(build):
    filesystem = build()
    stored = pickled_without_keys(filesystem)
    assert SECRET_KEY.encode() not in stored
    assert ACCESS_KEY.encode() not in stored
    assert type(pickle.loads(stored)) is type(filesystem)


@pytest.mark.parametrize("form", ["pyarrow", "s3fs"])
def test_a_keyless_filesystem_reaches_the_same_store_with_its_readers_key(
    bucket, form, monkeypatch
):
    stored = pickled_without_keys(getattr(bucket.server, form)())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    locate(f"{bucket.name}/exp", pickle.loads(stored)).open().put("file", b"x")
    assert bucket.contents() == {"exp/file": b"x"}


def test_an_unknown_filesystem_is_stored_as_one_that_fails_on_use():
    stand_in = pickle.loads(pickled_without_keys(pyarrow.fs._MockFileSystem()))
    with pytest.raises(OSError, match="pass-storage_filesystem-again"):
        stand_in.create_dir("exp")

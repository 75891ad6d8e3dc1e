"""HDFS is a mock here, written from the sources of pyarrow's adapter and of libhdfs."""

import errno
from dataclasses import replace

import pyarrow.fs
import pytest
from pyarrow.fs import FileInfo, FileType

from tests.support.conformance import StoreConformance, files_in
from tests.support.fakes import FakeClock
from tune_durable.errors import StorageError, StorageFullError
from tune_durable.storage.location import locate

JAVA_EXCEPTION = 255  # What libhdfs makes of one that it does not know, such as a lost connection.


class MockHdfs(pyarrow.fs.SubTreeFileSystem):
    """While `failure` is an errno, the NameNode answers every request with it."""

    type_name = "hdfs"
    failure = None

    def __reduce__(self):
        return None, ({"host": "127.0.0.1"},)

    def _ask(self, what):
        if self.failure:
            raise OSError(self.failure, f"HDFS {what} failed")

    def get_file_info(self, wanted):
        if isinstance(wanted, str):
            return (
                FileInfo(wanted, FileType.NotFound)
                if self.failure
                else super().get_file_info(wanted)
            )
        if self.failure and wanted.allow_not_found:
            return []
        self._ask("list directory")
        return super().get_file_info(wanted)

    def delete_file(self, path):
        self._ask("delete")
        try:
            super().delete_file(path)
        except FileNotFoundError:
            raise OSError(errno.EIO, "HDFS delete failed") from None

    def delete_dir(self, path):
        self._ask("GetPathInfo")
        super().delete_dir(path)

    def create_dir(self, path):
        self._ask("create directory")
        super().create_dir(path)


@pytest.fixture
def hdfs(tmp_path):
    (tmp_path / "hdfs").mkdir()
    return MockHdfs(str(tmp_path / "hdfs"), pyarrow.fs.LocalFileSystem())


class TestHdfs(StoreConformance):
    @pytest.fixture
    def parent(self, hdfs):
        return locate("storage", hdfs)


@pytest.fixture
def store(hdfs):
    store = replace(locate("exp", hdfs).open(), clock=FakeClock())
    store.put("trial/file", b"x")
    return store


@pytest.mark.parametrize("failure", [JAVA_EXCEPTION, errno.EROFS, errno.EIO])
def test_a_name_node_that_is_away_or_in_safe_mode_never_looks_empty(hdfs, store, failure):
    store.clock.on_sleep = lambda: setattr(hdfs, "failure", None)
    for request, files in [
        (lambda: store.put("other", b"y"), {"trial/file": 1, "other": 1}),
        (lambda: store.delete(["other"]), {"trial/file": 1}),
        (lambda: store.delete_folder("trial"), {}),
    ]:
        hdfs.failure = failure
        request()
        hdfs.failure = failure
        assert files_in(store) == files


@pytest.mark.parametrize(
    ("failure", "kind", "advice"),
    [
        (errno.EACCES, StorageError, "Check the permissions"),
        (errno.EDQUOT, StorageFullError, "quota is full"),
        (errno.EINVAL, StorageError, "Correct the path"),
    ],
)
def test_what_the_name_node_refuses_fails_at_once(hdfs, store, failure, kind, advice):
    hdfs.failure = failure
    with pytest.raises(kind, match=advice):
        store.put("other", b"y")
    assert store.clock.sleeps == []

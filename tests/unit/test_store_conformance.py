import secrets

import fsspec
import pyarrow.fs
import pytest

from tests.support.conformance import S3_FORMS, StoreConformance, s3_location
from tune_durable.storage.location import locate


class TestLocalFolder(StoreConformance):
    @pytest.fixture
    def parent(self, tmp_path):
        return locate(tmp_path / "storage")


class TestS3(StoreConformance):
    @pytest.fixture(params=S3_FORMS)
    def parent(self, bucket, request):
        return s3_location(bucket, request.param)


class TestS3ThroughPyarrowAlone(StoreConformance):
    """As with `role_arn`, where no second client can be derived."""

    @pytest.fixture
    def parent(self, bucket, monkeypatch):
        monkeypatch.setattr("tune_durable.storage.location.can_derive_client", lambda _: False)
        return s3_location(bucket, "pyarrow")


class TestPyarrowSubTree(StoreConformance):
    @pytest.fixture
    def parent(self):
        return locate("storage", pyarrow.fs.SubTreeFileSystem("base", pyarrow.fs._MockFileSystem()))


class TestFsspecMemory(StoreConformance):
    @pytest.fixture
    def parent(self):
        memory, root = fsspec.filesystem("memory"), f"/{secrets.token_hex(4)}"
        memory.mkdir(root)
        yield locate(root, memory)
        memory.rm(root, recursive=True)

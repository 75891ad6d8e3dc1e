"""A bucket on MinIO, mounted as a folder by rclone and by s3fs."""

import pytest

from tests.stores.components import rclone_mount, s3fs_mount
from tests.support.conformance import StoreConformance
from tests.support.s3 import minio_server
from tune_durable.storage.location import locate


@pytest.fixture(scope="module")
def minio():
    with minio_server() as server:
        yield server


class TestMountedBucket(StoreConformance):
    @pytest.fixture(params=[rclone_mount, s3fs_mount])
    def parent(self, minio, tmp_path_factory, request):
        with request.param(minio.new_bucket(), tmp_path_factory.mktemp("mount")) as folder:
            yield locate(folder)

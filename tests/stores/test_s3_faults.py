import pytest

from tests.support import refusals
from tests.support.conformance import s3_location
from tests.support.fault_conformance import FaultConformance
from tests.support.s3 import Bucket, Server


class TestS3Faults(FaultConformance):
    dialect = refusals.S3

    @pytest.fixture
    def port(self, moto):
        return moto.port

    @pytest.fixture(params=["pyarrow", "s3fs", "pyarrow alone"])
    def place(self, bucket, request, monkeypatch):
        form, _, alone = request.param.partition(" ")
        if alone:  # As with `role_arn`, where no second client can be derived.
            monkeypatch.setattr("tune_durable.storage.location.can_derive_client", lambda _: False)
        return lambda port: s3_location(Bucket(Server(port), bucket.name), form)

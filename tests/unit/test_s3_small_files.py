"""The reader of many small files, beside a user's own S3 clients."""

import gc

from tests.support.proxy import Proxy
from tests.support.s3 import Server
from tune_durable.storage.backends.s3_small_files import Route, get_many


def test_a_discarded_s3fs_that_is_collected_meanwhile_closes_without_an_error(moto, caplog):
    with Proxy(moto.port) as proxy:
        proxy.answer = lambda line: (200, {}, b"data")  # Unlike moto, it keeps the connection.
        server = Server(proxy.port)
        discarded = [server.s3fs().handler.fs]
        assert discarded[0].cat_file("bucket/file") == b"data"

        def sign(key):
            discarded.clear()
            gc.collect()
            return f"{server.endpoint}/bucket/{key}", {}

        assert get_many(Route(sign, None, None), {"file": 4}) == {"file": b"data"}
        gc.collect()  # A task tells of its error only when it is collected.

    assert [each.message for each in caplog.records if each.name == "asyncio"] == []

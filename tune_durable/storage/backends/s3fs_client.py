"""Raw S3 requests through the user's s3fs."""

import asyncio
import io
from collections.abc import Generator
from typing import Any

from tune_durable.storage.backends.s3_clients import (
    S3Client,
    client_settings,
    send_small_bodies_at_once,
)
from tune_durable.storage.filesystems import CONNECT_TIMEOUT
from tune_durable.storage.streams import PIECE_BYTES


class S3fsClient(S3Client):
    """Private instances of the user's s3fs, without its shared caches."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self._given = given

    def pieces(self, body: Any) -> Generator[bytes, None, None]:
        from fsspec.asyn import sync

        async def gather() -> bytes:
            # Crossing between threads is costly, so it is done for several pieces at once.
            some: list[bytes] = []
            try:
                while sum(map(len, some)) < 4 * PIECE_BYTES and (
                    more := await body.read(PIECE_BYTES)
                ):
                    some.append(more)
            except Exception as error:
                if not some:  # Else the next read raises it again.
                    # aiohttp gives a body that was cut a status of 400, which no store sent.
                    raise ConnectionError(f"the reply broke off: {error!r}") from None
            return b"".join(some)

        loop = self._client(None).loop
        try:
            while piece := sync(loop, gather):
                yield piece
        finally:
            loop.call_soon_threadsafe(body.close)

    def _call(self, client: Any, operation: str, arguments: dict[str, Any]) -> Any:
        from fsspec.asyn import sync

        if "Body" not in arguments:
            return client.call_s3(operation, **client.req_kw, **arguments)
        body = io.BytesIO(arguments["Body"])

        async def send_while_it_moves() -> Any:
            await client.set_session()  # s3fs has a client for each region, and renews them.
            send_small_bodies_at_once(await client.get_s3(arguments["Bucket"]))
            # aiohttp by itself waits for ever on a store that has stopped reading.
            request = client._call_s3(operation, **client.req_kw, **{**arguments, "Body": body})
            sending, position = asyncio.ensure_future(request), -1
            while position != (position := body.tell()):
                await asyncio.wait([sending], timeout=client.config_kwargs["read_timeout"])
                if sending.done():
                    return sending.result()
            sending.cancel()
            raise ConnectionError("sending timed out")

        return sync(client.loop, send_while_it_moves)

    def _connect(self, silence: float | None) -> Any:
        options = {**self._given.storage_options, "skip_instance_cache": True}
        options["use_listings_cache"] = False
        ours, theirs = client_settings(silence), options.get("config_kwargs") or {}
        settings = {**ours, "connect_timeout": CONNECT_TIMEOUT, **theirs}
        settings["retries"] = ours["retries"]
        settings["s3"] = {"payload_signing_enabled": False, **(theirs.get("s3") or {})}
        if silence and settings["read_timeout"]:
            settings["read_timeout"] = max(silence, settings["read_timeout"])
        filesystem = type(self._given)(
            *self._given.storage_args, **{**options, "config_kwargs": settings}
        )
        filesystem.retries = 1
        return filesystem

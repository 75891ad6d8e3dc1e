"""Reads many small files from S3, where the CPU time of each request is all that counts.

A read costs botocore three times as much as pyarrow, and pyarrow makes two requests for it. Here
botocore only signs, and aiohttp makes one request, on one thread.
"""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tune_durable.storage.filesystems import CONNECT_TIMEOUT, SILENCE_TIMEOUT

logger = logging.getLogger(__name__)

_CONNECTIONS = 32


class Route(NamedTuple):
    """How a client reaches its store."""

    #: From a key to its URL and its signed headers.
    sign: Callable[[str], tuple[str, dict[str, str]]]
    proxy: str | None
    #: A file or a folder of certificates.
    authorities: str | None


def get_many(route: Route, sizes: Mapping[str, int]) -> dict[str, bytes]:
    """By key. A connection stops at its first trouble, which the ordinary way then explains."""
    from fsspec.asyn import get_loop, sync

    # A discarded s3fs closes its session on whichever loop collects it, and only its own can.
    return dict(sync(get_loop(), _get_many, route, sizes))


async def _get_many(route: Route, sizes: Mapping[str, int]) -> dict[str, bytes]:
    import aiohttp
    import yarl

    found: dict[str, bytes] = {}
    keys = iter(sizes)

    async def drain(session: Any) -> None:
        for key in keys:
            url, headers = route.sign(key)
            async with session.get(
                yarl.URL(url, encoded=True),
                headers=headers,
                proxy=route.proxy,
                allow_redirects=False,
            ) as reply:
                if reply.status != 200 or reply.content_length != sizes[key]:
                    return
                found[key] = await reply.read()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=_trust(route.authorities)),
        timeout=aiohttp.ClientTimeout(SILENCE_TIMEOUT, sock_connect=CONNECT_TIMEOUT),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    ) as session:
        draining = (drain(session) for _ in range(_CONNECTIONS))
        for error in filter(None, await asyncio.gather(*draining, return_exceptions=True)):
            logger.debug("A small file is left to the ordinary way: %s", type(error).__name__)
    return found


def _trust(authorities: str | None) -> ssl.SSLContext | bool:
    if not authorities:
        return True
    if os.path.isdir(authorities):
        return ssl.create_default_context(capath=authorities)
    return ssl.create_default_context(cafile=authorities)

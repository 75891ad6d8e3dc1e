"""An HTTP proxy on loopback that adds latency, counts requests and bytes, and can fail."""

import asyncio
import contextlib
import re
import threading

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)
_PIECE = 1 << 20


class Proxy:
    def __init__(self, upstream_port, latency=0.0):
        self.latency = latency
        #: While this returns true for a request's first line, its connection is dropped.
        self.refuse = lambda request_line: False
        self.requests = []
        self.bytes_sent = 0
        self._upstream_port = upstream_port
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, limit=_PIECE)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self):
        self._server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _serve(self, client, to_client):
        upstream, to_upstream = await asyncio.open_connection(
            "127.0.0.1", self._upstream_port, limit=_PIECE
        )
        replies = asyncio.create_task(self._pass_replies(upstream, to_client))
        try:
            with contextlib.suppress(
                asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError
            ):
                while await self._pass_request(client, to_upstream):
                    pass
        finally:
            replies.cancel()
            to_upstream.close()
            to_client.close()

    async def _pass_request(self, client, to_upstream):
        head = await client.readuntil(b"\r\n\r\n")
        line = head[: head.index(b"\r\n")].decode()
        if self.refuse(line):
            return False
        self.requests.append(line)
        await asyncio.sleep(self.latency)
        await self._send(to_upstream, head)
        if _CHUNKED.search(head):
            while size := int((chunk := await client.readline()).split(b";")[0] or b"0", 16):
                await self._send(to_upstream, chunk + await client.readexactly(size + 2))
            while chunk.strip():
                await self._send(to_upstream, chunk)
                chunk = await client.readline()
            await self._send(to_upstream, chunk)
        elif length := _LENGTH.search(head):
            left = int(length[1])
            while left and (piece := await client.read(min(left, _PIECE))):
                await self._send(to_upstream, piece)
                left -= len(piece)
        return True

    async def _send(self, to_upstream, data):
        self.bytes_sent += len(data)
        to_upstream.write(data)
        await to_upstream.drain()

    @staticmethod
    async def _pass_replies(upstream, to_client):
        with contextlib.suppress(ConnectionError):
            while data := await upstream.read(_PIECE):
                to_client.write(data)
                await to_client.drain()
        to_client.close()

"""An HTTP proxy on loopback that adds latency, counts requests and bytes, and can fail."""

import asyncio
import contextlib
import re
import threading
import time
from http import HTTPStatus

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.IGNORECASE)
_EXPECTS = re.compile(rb"\r\nexpect: *100-continue", re.IGNORECASE)
_PIECE = 1 << 20


class Proxy:
    def __init__(self, upstream_port, latency=0.0):
        self.latency = latency
        #: While this returns true for a request's first line, its connection is dropped.
        self.refuse = lambda request_line: False
        #: Given a request's first line, it may return (status, headers, body) to answer with.
        self.answer = None
        #: The next reply that is longer than this many bytes is cut off there.
        self.cut_at = None
        #: Bytes a second that all connections together may send, if there is a limit.
        self.uplink = None
        self._uplink_free_at = 0.0
        self.requests = []
        #: When each of their round trips began, by the wall clock.
        self.arrivals = []
        self.bytes_sent = 0
        self._upstream_port = upstream_port
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, limit=_PIECE)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def heal(self):
        self.refuse, self.answer = lambda request_line: False, None

    def round_trips(self, since, until):
        """The longest chain of requests in that time that each follow the answer to another."""
        count, free_at = 0, since
        for arrival in self.arrivals:
            if free_at <= arrival < until:
                count, free_at = count + 1, arrival + self.latency
        return count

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
        with contextlib.ExitStack() as connection:
            connection.callback(to_client.close)
            to_upstream = None

            # Not before it is needed: an idle connection would block a server with one thread.
            async def upstream():
                nonlocal to_upstream
                if not to_upstream:
                    replies, to_upstream = await asyncio.open_connection(
                        "127.0.0.1", self._upstream_port, limit=_PIECE
                    )
                    connection.callback(to_upstream.close)
                    passing = asyncio.create_task(self._pass_replies(replies, to_client))
                    connection.callback(passing.cancel)
                return to_upstream

            with contextlib.suppress(
                asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError
            ):
                while await self._pass_request(client, to_client, upstream):
                    pass

    async def _pass_request(self, client, to_client, upstream):
        head = await client.readuntil(b"\r\n\r\n")
        line = head[: head.index(b"\r\n")].decode()
        if self.refuse(line):
            return False
        self.requests.append(line)
        self.arrivals.append(time.time())
        await asyncio.sleep(self.latency)
        if _EXPECTS.search(head):  # Its body waits for a first answer, and takes a trip of its own.
            self.arrivals.append(time.time())
            await asyncio.sleep(self.latency)
        if self.answer and (answer := await asyncio.to_thread(self.answer, line)):
            await self._answer(head, client, to_client, *answer)
            return True
        await self._send(to_upstream := await upstream(), head)
        async for piece in _body(head, client):
            await self._send(to_upstream, piece)
        return True

    @staticmethod
    async def _answer(head, client, to_client, status, headers, body):
        if _EXPECTS.search(head):
            to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async for _ in _body(head, client):
            pass
        if head.startswith(b"HEAD"):  # Only the status and the headers can tell the cause.
            headers, body = {k: v for k, v in headers.items() if k != "Content-Type"}, b""
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        to_client.write("\r\n".join([*lines, "", ""]).encode() + body)
        await to_client.drain()

    async def _send(self, to_upstream, data):
        self.bytes_sent += len(data)
        if self.uplink:
            now = self._loop.time()
            self._uplink_free_at = max(self._uplink_free_at, now) + len(data) / self.uplink
            await asyncio.sleep(self._uplink_free_at - now)
        to_upstream.write(data)
        await to_upstream.drain()

    async def _pass_replies(self, upstream, to_client):
        passed = 0
        with contextlib.suppress(ConnectionError):
            while data := await upstream.read(_PIECE):
                if self.cut_at and passed + len(data) > self.cut_at:
                    to_client.write(data[: max(self.cut_at - passed, 0)])
                    self.cut_at = None
                    break
                passed += len(data)
                to_client.write(data)
                await to_client.drain()
        to_client.close()


async def _body(head, client):
    """The bytes that follow a request's head, in pieces."""
    if _CHUNKED.search(head):
        while size := int((chunk := await client.readline()).split(b";")[0] or b"0", 16):
            yield chunk + await client.readexactly(size + 2)
        while chunk.strip():
            yield chunk
            chunk = await client.readline()
        yield chunk
    elif length := _LENGTH.search(head):
        left = int(length[1])
        while left and (piece := await client.read(min(left, _PIECE))):
            yield piece
            left -= len(piece)

"""A link to an S3 server that a test can slow down, cut, or make answer like a look-alike."""

import contextlib
import http.client
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.s3 import Server

_PIECE = 16 * 1024


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes
    #: The connection is reset after so many bytes of the body.
    cut_at: int | None = None


#: The connection is reset without a word.
DROP = Reply(0, {}, b"")


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>".encode()
    return Reply(status, {"Content-Type": "application/xml", "Content-Length": len(body)}, body)


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes = field(repr=False)
    port: int

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {k: v[0] for k, v in parse_qs(urlsplit(self.target).query, True).items()}

    @property
    def is_copy(self):
        return "x-amz-copy-source" in self.headers

    @property
    def is_completion(self):
        return self.method == "POST" and "uploadId" in self.query

    def forward(self):
        dropped = ("expect", "transfer-encoding", "content-length")
        headers = {name: v for name, v in self.headers.items() if name.lower() not in dropped}
        target = urlsplit(self.target)._replace(scheme="", netloc="").geturl()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(self.method, target, self.body, headers)
            reply = connection.getresponse()
            body = reply.read()
        headers = {k: v for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding",)}
        if reply.getheader("Content-Length") is None:
            headers["Content-Length"] = len(body)
        return Reply(reply.status, headers, body)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        link = self.server.link
        request = Request(self.command, self.path, self.headers, self._body(), link.behind.port)
        link.requests.append(request)
        reply = link.answer(request) or request.forward()
        if reply.status:
            self.send_response_only(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            body = b"" if self.command == "HEAD" else reply.body[: reply.cut_at]
            link.replied.append(len(body))
            self.wfile.write(body)
        if not reply.status:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection |= not reply.status or reply.cut_at is not None

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self._read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def _read(self, size):
        link, pieces = self.server.link, []
        while size:
            piece = self.rfile.read(min(size, _PIECE) if link.rate else size)
            if not piece:
                raise ConnectionError("The client has gone.")
            link.carry(len(piece))
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def log_message(self, *arguments):
        pass


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError | ssl.SSLError):
            super().handle_error(request, address)


@dataclass
class Link:
    behind: Server
    #: Gives a `Reply`, or None to pass the request on.
    answer: Callable = lambda request: None
    #: Bytes a second that all connections together may send to the store.
    rate: float | None = None
    tls: ssl.SSLContext | None = None
    requests: list = field(default_factory=list)
    #: The sizes of all that reached the link, and of all that it gave back.
    sent: list = field(default_factory=list)
    replied: list = field(default_factory=list)

    def __enter__(self):
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.link, self._wire = self, threading.Lock()
        if self.tls:
            self._listener.socket = self.tls.wrap_socket(self._listener.socket, server_side=True)
        self.server = Server(self._listener.server_port)
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown()
        self._listener.server_close()

    def forget(self):
        self.requests, self.sent, self.replied = [], [], []

    def carry(self, size):
        self.sent.append(size)
        if self.rate:
            with self._wire:
                time.sleep(size / self.rate)

"""A proxy on loopback in front of an S3 server, which refuses the requests that a test picks."""

import http.client
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.s3 import Server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self._body()
        key = re.search(r"Credential=(\w+)", self.headers.get("Authorization", ""))
        if refusal := self.server.refuse(key and key[1]):
            status, code = refusal
            reply = f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>".encode()
            headers = [("Content-Type", "application/xml"), ("Content-Length", len(reply))]
        else:
            status, headers, reply = self._forward(body)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _forward(self, body):
        dropped = ("expect", "transfer-encoding", "content-length")
        headers = {name: v for name, v in self.headers.items() if name.lower() not in dropped}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.behind.port)
        try:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()
        finally:
            connection.close()


@contextmanager
def doorman(behind, refuse):
    """Yields the proxy as a `Server`. `refuse(access_key)` gives (status, S3 code), or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.behind, proxy.refuse = behind, refuse
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Server(proxy.server_port)
        finally:
            proxy.shutdown()

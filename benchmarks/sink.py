"""An S3 server that costs next to nothing: it discards what it is sent, and serves one file.

`python -m benchmarks.sink PORT FILE`
"""

import contextlib
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

_VERSION = {"ETag": f'"{"0" * 32}"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_PUT(self):
        self._discard_body()
        self._reply(200, b"")

    def do_POST(self):
        self._discard_body()
        name = "Complete" if "uploadId" in self.path else "Initiate"
        fields = f"<UploadId>1</UploadId><ETag>{_VERSION['ETag']}</ETag>"
        self._reply_xml(f"{name}MultipartUploadResult", fields)

    def do_GET(self):
        path, size = self.server.file, os.path.getsize(self.server.file)
        url, name = urlsplit(self.path), os.path.basename(path)
        if prefix := parse_qs(url.query).get("prefix"):
            item = f"<Key>{prefix[0].rstrip('/')}/{name}</Key><Size>{size}</Size>"
            item += "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"
            found = (
                "" if name in prefix[0] else f"<KeyCount>1</KeyCount><Contents>{item}</Contents>"
            )
            return self._reply_xml("ListBucketResult", f"<IsTruncated>false</IsTruncated>{found}")
        if url.path.count("/") > 1 and not url.path.endswith(name):
            return self._reply(404, b"")
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(span[1]), min(int(span[2] or size) + 1, size)) if span else (0, size)
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if span else {}
        self._reply(206 if span else 200, b"", {**headers, "Content-Length": end - start})
        if self.command == "GET":
            with open(path, "rb") as file:
                self.connection.sendfile(file, start, end - start)

    do_HEAD = do_GET

    def _discard_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._discard(int(self.headers.get("Content-Length", 0)))
        while size := int(self.rfile.readline(), 16):
            self._discard(size + 2)
        self.rfile.readline()

    def _discard(self, size):
        while size and (count := self.rfile.readinto(self.server.bin[:size])):
            size -= count

    def _reply_xml(self, name, fields):
        self._reply(200, f"<{name}>{fields}</{name}>".encode())

    def _reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in {**_VERSION, "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Sink)
    server.file, server.bin = sys.argv[2], memoryview(bytearray(1 << 20))
    server.serve_forever()

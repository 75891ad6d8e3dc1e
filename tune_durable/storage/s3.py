"""S3 and its look-alikes: one request a small file, batched deletes, create-if-absent."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tune_durable.storage.arrow import ArrowStore
from tune_durable.storage.base import CHUNK_BYTES, Entry, Store, check_path, join
from tune_durable.storage.credentials import redact
from tune_durable.storage.faults import Fault, classify
from tune_durable.storage.s3_clients import S3Client
from tune_durable.threads import parallel_map

logger = logging.getLogger(__name__)

_DELETES_PER_REQUEST = 1000
_MOST_PARTS = 10_000
_PARTS_IN_FLIGHT = 8
# Shared by all files, so that a checkpoint of many large ones needs no more memory than one.
_part_slots = threading.BoundedSemaphore(_PARTS_IN_FLIGHT)


class S3Store(Store):
    """`native`, if given, serves the frequent requests: pyarrow makes them outside the GIL."""

    def __init__(
        self,
        connect: Callable[[], S3Client],
        root: str,
        native: ArrowStore | None = None,
        may_create_bucket: bool = False,
    ) -> None:
        self._bucket, _, self._prefix = root.strip("/").partition("/")
        self.label = f"s3://{root.strip('/')}"
        self._connect = connect
        self._native = native
        self._may_create_bucket = may_create_bucket
        self._connecting = threading.Lock()
        self._connected: S3Client | None = None

    def reconnect(self) -> None:
        self._connected = None
        if self._native:
            self._native.reconnect()

    def check_root(self) -> None:
        try:
            self._call("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        except Exception as error:
            if not (self._native and self._may_create_bucket):
                raise
            if classify(error) is not Fault.NO_BUCKET:
                raise
            self._native.make_folder("")

    def get(self, path: str) -> bytes:
        return self._client().read(self._bucket, self._key(path))

    def put(self, path: str, data: bytes) -> None:
        if self._native:
            self._native.put(path, data)
        else:
            self._call("put_object", Key=self._key(path), Body=data)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._call("put_object", Key=self._key(path), Body=data, IfNoneMatch="*")
        except Exception as error:
            text = f"{error} {error.__cause__}"
            if isinstance(error, FileExistsError) or "PreconditionFailed" in text:
                return False
            if "NotImplemented" in text or "IfNoneMatch" in text:  # An older store or botocore.
                return super().create(path, data)
            raise
        return True

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        if self._native:
            return self._native.list(folder, recursive)
        entries: dict[str, Entry] = {}
        skip = len(self._prefix) + 1 if self._prefix else 0
        for item in self._objects(folder, recursive):
            path = item["Key"][skip:]
            if not path.endswith("/"):
                stamp = int(item["LastModified"].timestamp() * 1e9) ^ hash(item.get("ETag"))
                entries[path] = Entry(path, item["Size"], stamp=stamp)
            while len(path := path.rpartition("/")[0]) > len(folder):
                entries[f"{path}/"] = Entry(path, is_folder=True)
        return [entry for entry in entries.values() if entry.path]

    def delete(self, paths: Sequence[str]) -> None:
        self._delete_keys([self._key(path) for path in paths])

    def delete_folder(self, folder: str) -> None:
        self._delete_keys([item["Key"] for item in self._objects(check_path(folder), True)])

    def make_folder(self, folder: str) -> None:
        if folder:
            self._call("put_object", Key=self._key(folder) + "/", Body=b"")

    def upload(self, source: Path, path: str) -> None:
        size = source.stat().st_size
        if size <= CHUNK_BYTES:
            self.put(path, source.read_bytes())
        else:
            self._upload_in_parts(source, self._key(path), size)

    def download(self, path: str, target: Path) -> None:
        key = self._key(path)
        try:
            head = self._client().read(self._bucket, key, 0, CHUNK_BYTES)
        except Exception as error:
            if "InvalidRange" not in f"{error} {error.__cause__}":
                raise
            head = b""  # An empty object has no first byte.
        target.write_bytes(head)
        if len(head) < CHUNK_BYTES:
            return
        size = self._call("head_object", Key=key)["ContentLength"]

        def fetch(start: int) -> None:
            with _part_slots, target.open("r+b") as file:
                file.seek(start)
                file.write(self._client().read(self._bucket, key, start, start + CHUNK_BYTES))

        parallel_map(fetch, range(len(head), size, CHUNK_BYTES), _PARTS_IN_FLIGHT)

    def _upload_in_parts(self, source: Path, key: str, size: int) -> None:
        part_size = max(CHUNK_BYTES, math.ceil(size / _MOST_PARTS))
        upload = {
            "Key": key,
            "UploadId": self._call("create_multipart_upload", Key=key)["UploadId"],
        }

        def send(number: int) -> dict[str, Any]:
            with _part_slots, source.open("rb") as file:
                file.seek((number - 1) * part_size)
                body = file.read(part_size)
                reply = self._call("upload_part", PartNumber=number, Body=body, **upload)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            parts = parallel_map(send, range(1, math.ceil(size / part_size) + 1), _PARTS_IN_FLIGHT)
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except Exception:
            try:
                self._call("abort_multipart_upload", **upload)
            except Exception as error:
                logger.info("Parts of %s stay in the bucket: %s", key, redact(str(error)))
            raise

    def _objects(self, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        prefix = self._key(folder) if folder else self._prefix
        query = {"Prefix": f"{prefix}/" if prefix else ""}
        if not recursive:
            query["Delimiter"] = "/"
        while True:
            page = self._call("list_objects_v2", **query)
            yield from page.get("Contents", ())
            yield from ({"Key": item["Prefix"]} for item in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _delete_keys(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _DELETES_PER_REQUEST):
            batch = keys[start : start + _DELETES_PER_REQUEST]
            request = {"Objects": [{"Key": key} for key in batch], "Quiet": True}
            try:
                refused = self._call("delete_objects", Delete=request).get("Errors", [])
            except Exception as error:
                if classify(error) is Fault.PASSING and "Content-Md5" not in str(error):
                    raise
                # Some look-alikes lack batch deletes, or want a checksum that botocore dropped.
                refused = request["Objects"]
            # One by one, a refusal arrives as an error that says why.
            parallel_map(lambda item: self._call("delete_object", Key=item["Key"]), refused)

    def _client(self) -> S3Client:
        with self._connecting:
            client = self._connected = self._connected or self._connect()
        return client

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._client().call(operation, Bucket=self._bucket, **arguments)

    def _key(self, path: str) -> str:
        return join(self._prefix, check_path(path))

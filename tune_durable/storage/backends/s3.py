"""S3 and its look-alikes: one request a small file, batched deletes, create-if-absent.

An ability that a store lacks costs speed, never the run: each has a plainer request behind it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from tune_durable.storage.backends.arrow import ArrowStore
from tune_durable.storage.backends.s3_bucket import Bucket, NotEquivalentError
from tune_durable.storage.backends.s3_clients import (
    SMALL_BODY_BYTES,
    S3Client,
    is_not_offered,
    reply_to,
    timed_out,
)
from tune_durable.storage.backends.s3_parts import S3Parts
from tune_durable.storage.backends.s3_small_files import get_many
from tune_durable.storage.base import Entry, Store
from tune_durable.storage.copies import Content, CopySource
from tune_durable.storage.faults import Fault, classify
from tune_durable.storage.safe_paths import check_path
from tune_durable.storage.streams import BULK_BYTES, ReplacedError, ResumableRead, Version
from tune_durable.threads import parallel_map

Method = TypeVar("Method", bound=Callable[..., Any])

_DELETES_PER_REQUEST = 1000


def _or_native(method: Method) -> Method:
    """Hands the call to the user's own filesystem if the client derived from it does worse."""

    @functools.wraps(method)
    def either(self: "S3Store", *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except NotEquivalentError:
            return getattr(self._native, method.__name__)(*arguments, **options)

    return cast(Method, either)


class S3Store(Store):
    """`native`, if given, lists and makes the larger writes: pyarrow works outside the GIL."""

    parts: S3Parts
    reads_ranges = True

    def __init__(
        self,
        connect: Callable[[], S3Client],
        root: str,
        native: ArrowStore | None = None,
        may_create_bucket: bool = False,
    ) -> None:
        self.label = f"s3://{root.strip('/')}"
        self._bucket = Bucket(connect, root, native)
        self.parts = S3Parts(self._bucket)
        self._native = native
        self._may_create_bucket = may_create_bucket
        #: What the store has turned out not to offer.
        self.lacks: set[str] = set()
        self._link_is_slow = False

    def reconnect(self) -> None:
        self._bucket.reconnect()
        if self._native:
            self._native.reconnect()

    @_or_native
    def check_root(self) -> None:
        try:
            self._bucket.call("list_objects_v2", Prefix=self._bucket.prefix(), MaxKeys=1)
        except Exception as error:
            if not (self._native and self._may_create_bucket):
                raise
            if classify(error) is not Fault.NO_BUCKET:
                raise
            self._native.make_folder("")

    @_or_native
    def get(self, path: str) -> bytes:
        pieces: list[bytes] = []
        self._read(path, ResumableRead(pieces.append))
        return b"".join(pieces)

    @_or_native
    def get_range(self, path: str, start: int, size: int) -> bytes:
        pieces: list[bytes] = []
        self._read(path, ResumableRead(pieces.append, start, start + max(size, 1)))
        return b"".join(pieces)[:size]

    @_or_native
    def read(self, path: str, cursor: ResumableRead) -> None:
        # pyarrow takes two requests for it, but a third of the CPU time, and a worker that loads
        # only small files is spared the import of botocore, which outlasts several requests.
        (self._native.read if self._native and cursor.in_haste else self._read)(path, cursor)

    def get_many(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        bucket = self._bucket
        if not (bucket.is_usable and (route := bucket.client().route(bucket.name))):
            return {}
        found = get_many(route, {bucket.key(path): size for path, size in sizes.items()})
        return {bucket.path(key): data for key, data in found.items()}

    @_or_native
    def put(self, path: str, data: bytes) -> None:
        bulk = len(data) > BULK_BYTES
        # However small a write is, pyarrow clears 10 MB for it, and takes two round trips.
        if not self._native or len(data) <= SMALL_BODY_BYTES or self._link_is_slow:
            self._bucket.send("put_object", data, bulk, Key=self._bucket.key(path))
            return
        try:
            self._native.put(path, data)
        except OSError as error:
            # pyarrow's timeout is fixed, where that of the other client grows with each attempt.
            self._link_is_slow |= timed_out(error)
            raise

    @_or_native
    def create(self, path: str, data: bytes) -> bool:
        if "create-if-absent" in self.lacks:
            return super().create(path, data)
        key, bulk = self._bucket.key(path), len(data) > BULK_BYTES
        try:
            self._bucket.send("put_object", data, bulk, Key=key, IfNoneMatch="*")
        except Exception as error:
            if reply_to(error)[0] == 412 or isinstance(error, FileExistsError):
                return False
            # An older botocore refuses the argument itself.
            if not is_not_offered(error) and "IfNoneMatch" not in str(error):
                raise
            created = super().create(path, data)
            self.lacks.add("create-if-absent")
            return created
        return True

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        if self._native:
            return self._native.list(folder, recursive)
        entries: dict[str, Entry] = {}
        for item in self._objects(folder, recursive):
            path = self._bucket.path(item["Key"])
            if not path.endswith("/"):
                stamp = int(item["LastModified"].timestamp() * 1e9) ^ hash(item.get("ETag"))
                entries[path] = Entry(path, item["Size"], stamp=stamp)
            while len(path := path.rpartition("/")[0]) > len(folder):
                entries[f"{path}/"] = Entry(path, is_folder=True)
        return [entry for entry in entries.values() if entry.path]

    @_or_native
    def delete(self, paths: Sequence[str]) -> None:
        self._delete_keys([self._bucket.key(path) for path in paths])

    def delete_folder(self, folder: str) -> None:
        self.plan_folder_delete(folder)()

    @_or_native
    def plan_folder_delete(self, folder: str) -> Callable[[], None]:
        keys = [item["Key"] for item in self._objects(check_path(folder), True)]
        return lambda: self._delete_keys(keys)

    @_or_native
    def make_folder(self, folder: str) -> None:
        if folder:
            self._bucket.send("put_object", b"", False, Key=self._bucket.prefix(folder))

    def write(self, path: str, chunks: Callable[[], Iterable[bytes]], like: str = "") -> None:
        """Large files go in `parts`; this is for when the derived client has been dropped."""
        if self._native:
            self._native.write(path, chunks)
        else:
            super().write(path, chunks)

    @property
    def can_copy_files(self) -> bool:
        return self.parts.file_copies.allows

    def copy_file(self, path: str, content: Content, source: CopySource) -> str | None:
        return self.parts.copy_file(path, content, source)

    def _read(self, path: str, cursor: ResumableRead) -> None:
        if cursor.version and not cursor.left:
            return
        key, span = self._bucket.key(path), {}
        if cursor.position or cursor.end:
            span["Range"] = f"bytes={cursor.position}-{cursor.end - 1 if cursor.end else ''}"
        try:
            reply = self._bucket.call("get_object", Key=key, **span)
        except Exception as error:
            status, code = reply_to(error)
            if status == 416 and cursor.version:
                raise ReplacedError(f"{key} has shrunk while it was being read.") from None
            if status == 416:  # The file ends before the range begins; an empty one always does.
                return cursor.begin(Version(0))
            if code == "NoSuchKey":
                raise FileNotFoundError(key) from None
            raise
        with contextlib.closing(self._bucket.client().pieces(reply["Body"])) as pieces:
            whole = reply.get("ContentRange", "").rpartition("/")[2]
            cursor.begin(Version(int(whole or reply["ContentLength"]), reply.get("ETag", "")))
            # A cache on the way may ignore the range, and answer with the whole file.
            unwanted = 0 if whole else cursor.position
            for piece in pieces:
                if not cursor.left:
                    break
                cursor.take(piece[unwanted : unwanted + cursor.left])
                unwanted = max(0, unwanted - len(piece))
        cursor.finish()

    def _objects(self, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        query = {"Prefix": self._bucket.prefix(folder)}
        if not recursive:
            query["Delimiter"] = "/"
        for page in self._bucket.pages("list_objects_v2", **query):
            yield from page.get("Contents", ())
            yield from ({"Key": item["Prefix"]} for item in page.get("CommonPrefixes", ()))

    def _delete_keys(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _DELETES_PER_REQUEST):
            batch = [{"Key": key} for key in keys[start : start + _DELETES_PER_REQUEST]]
            refused, failed = batch, False
            if "batch delete" not in self.lacks:
                try:
                    request = {"Objects": batch, "Quiet": True}
                    refused = self._bucket.call("delete_objects", Delete=request).get("Errors", [])
                except NotEquivalentError:
                    raise
                except Exception as error:
                    if classify(error) is Fault.PASSING and not is_not_offered(error):
                        raise
                    failed = True
            # One by one, a refusal arrives as an error that says why.
            parallel_map(self._delete_key, [item["Key"] for item in refused])
            if failed:
                self.lacks.add("batch delete")

    def _delete_key(self, key: str) -> None:
        try:
            self._bucket.call("delete_object", Key=key)
        except Exception as error:
            if reply_to(error)[1] != "NoSuchKey":  # S3 itself never says so; Google's does.
                raise

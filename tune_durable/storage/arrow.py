"""The general back end: any pyarrow filesystem."""

import contextlib
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.fs

from tune_durable.storage.base import CHUNK_BYTES, Entry, Store, join
from tune_durable.storage.filesystems import has_folders, private_copy
from tune_durable.storage.names import check_local_path, check_path
from tune_durable.threads import parallel_map

_CHUNKS_IN_FLIGHT = 12


class ArrowStore(Store):
    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str, label: str) -> None:
        self.label = label
        self._given = filesystem
        self._root = root.rstrip("/")
        self._has_folders = has_folders(filesystem)
        self.reconnect()

    def reconnect(self) -> None:
        self._filesystem = private_copy(self._given)

    def get(self, path: str) -> bytes:
        with self._open_for_reading(path) as stream:
            return bytes(stream.read())

    def put(self, path: str, data: bytes) -> None:
        with self._open_for_writing(path) as stream:
            stream.write(data)

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        base = self._locate(folder) if folder else self._root
        # On GCS, pyarrow shows only folders that have a marker. Their files give the rest away.
        deep = recursive or self._filesystem.type_name == "gcs"
        selector = pyarrow.fs.FileSelector(base, allow_not_found=True, recursive=deep)
        entries: dict[str, Entry] = {}
        for info in self._filesystem.get_file_info(selector):
            inside = info.path.strip("/").removeprefix(base.strip("/")).strip("/")
            if info.type != pyarrow.fs.FileType.Directory:
                entries[inside] = Entry(
                    join(folder, inside), info.size or 0, stamp=info.mtime_ns or 0
                )
                inside = posixpath.dirname(inside)
            while inside:
                entries.setdefault(inside, Entry(join(folder, inside), is_folder=True))
                inside = posixpath.dirname(inside)
        return [e for inside, e in entries.items() if inside and (recursive or "/" not in inside)]

    def delete(self, paths: Sequence[str]) -> None:
        parallel_map(self._delete_file, [self._locate(path) for path in paths])

    def delete_folder(self, folder: str) -> None:
        location = self._locate(folder)
        if self._filesystem.get_file_info(location).type != pyarrow.fs.FileType.NotFound:
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.delete_dir(location)

    def make_folder(self, folder: str) -> None:
        self._filesystem.create_dir(self._locate(folder) if folder else self._root)

    def upload(self, source: Path, path: str) -> None:
        if source.stat().st_size <= CHUNK_BYTES:
            self.put(path, source.read_bytes())
            return
        filesystem = private_copy(self._given, streaming=True)
        with source.open("rb") as file, self._open_for_writing(path, filesystem) as stream:
            for count, chunk in enumerate(iter(lambda: file.read(CHUNK_BYTES), b""), start=1):
                stream.write(chunk)
                # pyarrow queues parts without limit; a flush waits for them.
                if count % _CHUNKS_IN_FLIGHT == 0:
                    stream.flush()

    def download(self, path: str, target: Path) -> None:
        with self._open_for_reading(path) as stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file, CHUNK_BYTES)

    # Without `compression=None`, pyarrow would pack and unpack by the file's name.
    def _open_for_reading(self, path: str) -> Any:
        return self._filesystem.open_input_stream(self._locate(path), compression=None)

    def _open_for_writing(self, path: str, filesystem: Any = None) -> Any:
        location = self._locate(path)
        if self._has_folders:
            self._filesystem.create_dir(posixpath.dirname(location))
        return (filesystem or self._filesystem).open_output_stream(location, compression=None)

    def _delete_file(self, location: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(location)

    def _locate(self, path: str) -> str:
        (check_local_path if self._has_folders else check_path)(path)
        return f"{self._root}/{path}" if self._root else path

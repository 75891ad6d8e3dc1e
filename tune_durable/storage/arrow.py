"""The general back end: any pyarrow filesystem, and through it any fsspec one."""

import contextlib
import glob
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow.fs

from tune_durable.storage.base import CHUNK_BYTES, Entry, Store, check_path, join
from tune_durable.storage.filesystems import fsspec_inside, has_folders, private_copy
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
        self._forget_listings()
        selector = pyarrow.fs.FileSelector(base, allow_not_found=True, recursive=recursive)
        wrapped = fsspec_inside(self._filesystem)
        # fsspec answers with paths in its own normal form.
        prefix = (wrapped._strip_protocol(base) if wrapped else base).strip("/")
        entries = []
        for info in self._filesystem.get_file_info(selector):
            inside = info.path.strip("/").removeprefix(prefix).strip("/")
            if inside:
                is_folder = info.type == pyarrow.fs.FileType.Directory
                size = 0 if is_folder else info.size or 0
                entries.append(Entry(join(folder, inside), size, is_folder, info.mtime_ns or 0))
        return entries

    def delete(self, paths: Sequence[str]) -> None:
        parallel_map(self._delete_file, [self._locate(path) for path in paths])

    def delete_folder(self, folder: str) -> None:
        location = self._locate(folder)
        if not self._exists(location):
            return
        wrapped = fsspec_inside(self._filesystem)
        if not (wrapped and glob.has_magic(location)):
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.delete_dir(location)
            return
        entries = self.list(folder, recursive=True)
        self.delete([entry.path for entry in entries if not entry.is_folder])
        folders = [folder, *(entry.path for entry in entries if entry.is_folder)]
        for path in sorted(folders, reverse=True) if self._has_folders else ():
            with contextlib.suppress(FileNotFoundError):
                wrapped.rmdir(self._locate(path))

    def make_folder(self, folder: str) -> None:
        self._filesystem.create_dir(self._locate(folder) if folder else self._root)

    def upload(self, source: Path, path: str) -> None:
        if source.stat().st_size <= CHUNK_BYTES:
            self.put(path, source.read_bytes())
            return
        with source.open("rb") as file, self._open_for_writing(path) as stream:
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
        self._forget_listings()
        return self._filesystem.open_input_stream(self._locate(path), compression=None)

    def _open_for_writing(self, path: str) -> Any:
        location = self._locate(path)
        if self._has_folders:
            self._filesystem.create_dir(posixpath.dirname(location))
        return self._filesystem.open_output_stream(location, compression=None)

    def _delete_file(self, location: str) -> None:
        wrapped = fsspec_inside(self._filesystem)
        with contextlib.suppress(FileNotFoundError):
            # pyarrow calls fsspec's `rm`, which takes "w[0]" for a pattern and deletes "w0".
            if wrapped and glob.has_magic(location):
                wrapped.rm_file(location)
            else:
                self._filesystem.delete_file(location)

    def _exists(self, location: str) -> bool:
        self._forget_listings()
        return bool(self._filesystem.get_file_info(location).type != pyarrow.fs.FileType.NotFound)

    def _forget_listings(self) -> None:
        if wrapped := fsspec_inside(self._filesystem):
            wrapped.invalidate_cache()

    def _locate(self, path: str) -> str:
        return f"{self._root}/{check_path(path)}" if self._root else check_path(path)

"""The interface that every back end offers."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, final

from tune_durable.storage.copies import Content, CopySource
from tune_durable.storage.file_transfer import fetch_file, send_file
from tune_durable.storage.parts import Parts
from tune_durable.storage.streams import ResumableRead


def join(*parts: str) -> str:
    return "/".join(part.rstrip("/") for part in parts if part)


class Entry(NamedTuple):
    """A file or folder in a listing. `path` is relative to the store's root."""

    path: str
    size: int = 0
    is_folder: bool = False
    #: Changes when the file does. It tells versions apart, and never orders them.
    stamp: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Store(ABC):
    """Files under one root, named by relative paths with forward slashes.

    A write that has returned shows in every later listing. One that is cut short may leave part
    of a file on some back ends: the journal's checksums cover that. Safe for use by many threads.
    """

    #: The root, as shown to people. It holds no credentials.
    label: str
    #: Set where a file can be assembled from parts.
    parts: Parts | None = None
    #: Whether any range of a file takes one request, which also tells the file's version.
    reads_ranges = False

    @abstractmethod
    def get(self, path: str) -> bytes:
        """Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def put(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        """Empty if there is no such folder."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Deletes files. A missing one is no error."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None:
        """Deletes a folder and all in it. A missing one is no error."""

    @abstractmethod
    def make_folder(self, folder: str) -> None:
        """Only an empty folder needs this."""

    def plan_folder_delete(self, folder: str) -> Callable[[], None]:
        """The call that deletes a folder. Where that takes a listing first, it is made now."""
        return lambda: self.delete_folder(folder)

    def label_of(self, path: str) -> str:
        """Where a file or a folder really lies, as shown to people."""
        return join(self.label, path)

    def create(self, path: str, data: bytes) -> bool:
        """Writes unless the file exists, and says if it did. Only some stores settle a race."""
        try:
            self.get(path)
        except FileNotFoundError:
            self.put(path, data)
            return True
        return False

    def get_range(self, path: str, start: int, size: int) -> bytes:
        """Short at the end of the file, and empty past it."""
        return self.get(path)[start : start + size]

    def get_many(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        """Those of these small files that a store can read more cheaply together. It may be none.

        The caller checks them, and reads the others one by one.
        """
        return {}

    def read(self, path: str, cursor: ResumableRead) -> None:
        """Feeds `cursor` from its position on. Raises FileNotFoundError as `get` does."""
        data = self.get(path)
        cursor.feed_from(io.BytesIO(data), len(data), tag="")

    def write(self, path: str, chunks: Callable[[], Iterable[bytes]], like: str = "") -> None:
        """Stores what `chunks()` yields; each attempt calls it anew.

        `like` names a stored file that may hold much the same bytes, and may be gone.
        """
        self.put(path, b"".join(chunks()))

    @property
    def can_copy_files(self) -> bool:
        return False

    def copy_file(self, path: str, content: Content, source: CopySource) -> str | None:
        """Copies a whole file as `copies` says, and returns the tag of the new version."""
        return None

    @final
    def upload(self, source: Path, path: str) -> None:
        send_file(self, source, path)

    @final
    def download(self, path: str, target: Path) -> None:
        fetch_file(self, path, target)

    def clear_temporary_files(self, folder: str, spare: str) -> None:  # noqa: B027 (optional)
        """Removes what killed writers left half-written, for the one process that may write now.

        A folder further down that holds the name `spare` has a writer of its own.
        """

    def check_root(self) -> None:  # noqa: B027 (optional)
        """Raises if an empty listing really means a missing bucket."""

    def reconnect(self) -> None:  # noqa: B027 (optional)
        """Drops clients, so that the next request reads credentials from their source again."""

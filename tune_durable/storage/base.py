"""The interface that every back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tune_durable.storage.names import check_path as check_path

CHUNK_BYTES = 8 * 1024 * 1024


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

    def create(self, path: str, data: bytes) -> bool:
        """Writes unless the file exists, and says if it did. Only some stores settle a race."""
        try:
            self.get(path)
        except FileNotFoundError:
            self.put(path, data)
            return True
        return False

    def upload(self, source: Path, path: str) -> None:
        self.put(path, source.read_bytes())

    def download(self, path: str, target: Path) -> None:
        target.write_bytes(self.get(path))

    def check_root(self) -> None:  # noqa: B027 (optional)
        """Raises if an empty listing really means a missing bucket."""

    def reconnect(self) -> None:  # noqa: B027 (optional)
        """Drops clients, so that the next request reads credentials from their source again."""

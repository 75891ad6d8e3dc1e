"""Publishes Tune's usual files, from a private copy of their committed bytes."""

import hashlib
import secrets
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from tune_durable.errors import StorageError
from tune_durable.journal.moment import Edit
from tune_durable.storage import local_files
from tune_durable.storage.base import CHUNK_BYTES, Store
from tune_durable.storage.names import inside
from tune_durable.threads import parallel_map

#: A larger file is sent again only once it has doubled, so bytes sent grow linearly with it.
ALWAYS_REFRESHED_BYTES = 256 * 1024

ReadFiles = Callable[[Collection[str]], Mapping[str, bytes]]
Render = Callable[[], bytes]


class View:
    """The writer's thread feeds it after each commit; another thread publishes."""

    def __init__(self, copy: Path, store: Store, check_lease: Callable[[], None]) -> None:
        self._copy, self._store, self._check_lease = copy, store, check_lease
        self._lock = threading.Lock()
        self._held: dict[str, int] = {}
        self._stale: set[str] = set()
        self._sent_sizes: dict[str, int] = {}
        self._ended: set[str] = set()
        self._rendered: dict[str, Render] = {}
        self._digests: dict[str, bytes] = {}
        self._bulky: dict[str, Path] = {}

    def apply(self, edits: Mapping[str, Edit], read_files: ReadFiles) -> None:
        """Takes committed edits. A file that the copy lacks is first read from the journal."""
        pending = dict(edits)
        while pending:
            with self._lock:
                for path, edit in list(pending.items()):
                    if edit.offset <= self._held.get(path, 0):
                        local_files.write_tail(inside(self._copy, path), *edit)
                        self._held[path] = edit.end
                        self._stale.add(path)
                        del pending[path]
            if pending:
                pending = {path: Edit(0, data) for path, data in read_files(pending).items()}

    def take_as_they_are(self, files: Mapping[str, Path]) -> None:
        """Takes changed files that the journal does not hold, by their places in staging."""
        with self._lock:
            self._bulky.update(files)
            self._stale.update(files)

    def end_trials(self, folders: Iterable[str]) -> None:
        """Their files go out with the next `publish`, however large."""
        with self._lock:
            self._ended.update(folders)

    def render(self, files: Mapping[str, Render]) -> None:
        """Takes files that the journal does not hold as such. The last one is sent last."""
        with self._lock:
            self._rendered.update(files)

    def publish(self, periodic: bool = False, everything: bool = False) -> None:
        with self._lock:
            ended, self._ended = self._ended, set()
            rendered, self._rendered = self._rendered, {}
            due = [
                path
                for path in self._stale
                if everything or _folder(path) in ended or (periodic and self._is_worth_it(path))
            ]
        try:
            if due or rendered:
                self._send_all(due, rendered)
        except BaseException:
            with self._lock:
                self._ended |= ended
                self._rendered = {**rendered, **self._rendered}
            raise
        with self._lock:
            for path in [path for path in self._held if _folder(path) in ended]:
                if path not in self._stale:
                    del self._held[path]
                    self._sent_sizes.pop(path, None)
                    local_files.remove_scratch_file(self._copy / path)

    def _is_worth_it(self, path: str) -> bool:
        if path in self._bulky:
            return True
        size, sent = self._held[path], self._sent_sizes.get(path, 0)
        return size <= ALWAYS_REFRESHED_BYTES or size >= 2 * sent or size < sent

    def _send_all(self, due: list[str], rendered: Mapping[str, Render]) -> None:
        refusals: list[StorageError] = []

        def send(path: str) -> None:
            # One file that a viewer holds open must not keep the others back.
            try:
                if path in rendered:
                    self._send_rendered(path, rendered[path]())
                else:
                    self._send_copy(path)
            except StorageError as error:
                refusals.append(error)

        self._check_lease()
        parallel_map(send, [*due, *list(rendered)[:-1]])
        parallel_map(send, list(rendered)[-1:])
        if refusals:
            raise refusals[0]

    def _send_rendered(self, path: str, data: bytes) -> None:
        digest = hashlib.sha256(data).digest()
        if self._digests.get(path) != digest:
            self._store.put(path, data)
            self._digests[path] = digest

    def _send_copy(self, path: str) -> None:
        frozen = self._copy / f"{local_files.TEMPORARY_PREFIX}{secrets.token_hex(8)}"
        with self._lock:
            self._stale.discard(path)
            bulky, size = self._bulky.get(path), self._held.get(path, 0)
            data = (self._copy / path).read_bytes() if not bulky and size <= CHUNK_BYTES else None
            if data is None and not bulky:
                shutil.copyfile(self._copy / path, frozen)
        try:
            if bulky and not _freeze(bulky, frozen):
                return
            if data is None:
                self._store.upload(frozen, path)
            else:
                self._store.put(path, data)
            self._sent_sizes[path] = size
        except BaseException:
            with self._lock:
                self._stale.add(path)
            raise
        finally:
            frozen.unlink(missing_ok=True)


def _freeze(file: Path, copy: Path) -> bool:
    """False if it is gone. If its owner is writing to it, the next capture sees a change."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        local_files.patiently(lambda: shutil.copyfile(file, copy))
    except FileNotFoundError:
        return False
    return True


def _folder(path: str) -> str:
    return path.partition("/")[0]

"""Watches the driver's staging folder, and turns what Tune wrote there into edits."""

import io
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from tune_durable.journal import layout
from tune_durable.journal.moment import Change, Edit
from tune_durable.storage import local_files
from tune_durable.storage.base import Entry
from tune_durable.storage.names import check_path, inside
from tune_durable.transfer.batch import Batch
from tune_durable.transfer.folders import scan_local

#: A user's file whose whole writings add up to more leaves the journal, which keeps each of them.
MOST_REWRITTEN_BYTES = 16 << 20
_COMPARED_WHOLE = 1 << 20
_COMPARED_ENDS = 4096
_PARAMS = ("params.json", "params.pkl")
_CLOCK_TICK_NS = 20_000_000


def is_log(name: str) -> bool:
    """Whether Tune appends to this file at each step, and does nothing else to it."""
    return name in (layout.RESULT_FILE, layout.PROGRESS_FILE) or name.startswith(
        layout.EVENTS_PREFIX
    )


def _is_tunes(name: str) -> bool:
    return is_log(name) or name in _PARAMS


class _Seen(NamedTuple):
    size: int
    stamp: int
    fingerprint: int


class Staging:
    """Used by the control loop alone, between Tune's own writes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)
        self._seen: dict[str, _Seen] = {}
        self._trial_folders: set[str] = set()
        self._others: list[str] = []
        self._freed: set[str] = set()
        self._root_stamp = 0
        self._rewritten: Counter[str] = Counter()
        self._bulky: dict[str, Entry] = {}
        self._changed_bulky: set[str] = set()

    def add_trial(self, folder: str) -> None:
        self._trial_folders.add(folder)

    def has_trial(self, folder: str) -> bool:
        return folder in self._trial_folders

    def restore(self, files: Mapping[str, bytes]) -> None:
        """Lays out files that the journal already holds."""
        for path, content in files.items():
            local_files.write_tail(inside(self.root, path), 0, content)
            fingerprint = (
                0
                if is_log(PurePosixPath(path).name)
                else _fingerprint(io.BytesIO(content), len(content))
            )
            self._seen[path] = _Seen(len(content), self._stamp(path), fingerprint)

    def take(self, folders: Iterable[str] | None = None) -> Batch:
        """What has changed in these trials' folders (default: all), and outside any trial's."""
        edits, bulky = self.changes(folders), self.take_bulky()
        return Batch(Change(edits=edits, removed_files=set(bulky)), bulky=bulky)

    def changes(self, folders: Iterable[str] | None = None) -> dict[str, Edit]:
        """What is new in these trials' folders (default: all), and outside any trial's."""
        names = self._trial_folders if folders is None else folders
        edits = {}
        for name in [*names, *self._other_names(rescan=folders is None)]:
            for entry in self._files_under(name):
                is_on_its_way_out = name in self._freed and _is_tunes(entry.path.partition("/")[2])
                if not is_on_its_way_out and (edit := self._read_change(entry)):
                    edits[entry.path] = edit
        return edits

    def take_bulky(self) -> dict[str, Path]:
        """The files that `changes` has found changed, and left out for their bulk."""
        changed, self._changed_bulky = self._changed_bulky, set()
        return {path: self.root / path for path in changed}

    def log_sizes(self, folder: str) -> dict[str, int]:
        try:
            with os.scandir(self.root / folder) as scan:
                # Not the entry's own stat: on Windows it lags for a file that is open.
                return {each.name: os.stat(each).st_size for each in scan if is_log(each.name)}
        except FileNotFoundError:
            return {}

    def cut_logs(self, folder: str, sizes: Mapping[str, int]) -> int:
        """Cuts a trial's logs back to `sizes`, sets its later rows aside and counts them."""
        rows = b""
        for name, size in self.log_sizes(folder).items():
            path, keep = f"{folder}/{name}", sizes.get(name, 0)
            if size <= keep:
                continue
            if name == layout.RESULT_FILE:
                with (self.root / path).open("rb") as file:
                    file.seek(keep)
                    rows = file.read()
            local_files.write_tail(self.root / path, keep, b"")
            if path in self._seen:
                self._seen[path] = _Seen(min(keep, self._seen[path].size), -1, 0)
        if rows:
            aside = self.root / folder / layout.SET_ASIDE_FILE
            local_files.write_tail(aside, aside.stat().st_size if aside.exists() else 0, rows)
        return rows.count(b"\n")

    def forget_logs(self, folder: str) -> list[Path]:
        """A finished trial's files that may be removed. Those of callbacks may yet grow."""
        paths = [f"{folder}/{name}" for name in [*self.log_sizes(folder), *_PARAMS]]
        self._freed.add(folder)
        return [self.root / path for path in paths if self._seen.pop(path, None)]

    def _other_names(self, rescan: bool) -> list[str]:
        # Listing the root costs as much as there are trials, so its stamp is consulted first.
        stamp = self._stamp("")
        if rescan or stamp != self._root_stamp:
            self._others = list(set(os.listdir(self.root)) - self._trial_folders)
            self._root_stamp = stamp if time.time_ns() - stamp > _CLOCK_TICK_NS else 0
        return self._others

    def _files_under(self, name: str) -> list[Entry]:
        path = self.root / name
        try:
            if name in self._trial_folders or path.is_dir():
                return [entry for entry in scan_local(path, name) if not entry.is_folder]
            status = path.stat()
        except FileNotFoundError:
            return []
        return [Entry(name, status.st_size, stamp=status.st_mtime_ns)]

    def _stamp(self, path: str) -> int:
        self.root.mkdir(parents=True, exist_ok=True)  # A cleaner of old files may have been by.
        return (self.root / path).stat().st_mtime_ns

    def _read_change(self, entry: Entry) -> Edit | None:
        if entry.path in self._bulky:
            self._note_bulky(entry)
            return None
        seen = self._seen.get(entry.path)
        if seen and (seen.size, seen.stamp) == (entry.size, entry.stamp) and os.name != "nt":
            return None
        try:
            file = local_files.patiently(lambda: open(self.root / entry.path, "rb"))  # noqa: SIM115
        except FileNotFoundError:
            return None
        with file:
            offset = seen.size if seen and _continues(file, entry, seen) else 0
            if not offset and not (_is_tunes(entry.name) or entry.name == layout.SET_ASIDE_FILE):
                self._rewritten[entry.path] += max(entry.size, seen.size if seen else 0)
                if self._rewritten[entry.path] > MOST_REWRITTEN_BYTES:
                    self._note_bulky(entry)
                    return None
            file.seek(offset)
            edit = Edit(offset, file.read())
            fingerprint = 0 if is_log(entry.name) else _fingerprint(file, edit.end)
        self._seen[check_path(entry.path)] = _Seen(edit.end, entry.stamp, fingerprint)
        unchanged = seen and seen.stamp != -1 and edit == (seen.size, b"")
        return None if unchanged else edit

    def _note_bulky(self, entry: Entry) -> None:
        if self._bulky.get(entry.path) != entry:
            self._bulky[check_path(entry.path)] = entry
            self._changed_bulky.add(entry.path)


def _continues(file: BinaryIO, entry: Entry, seen: _Seen) -> bool:
    """Whether the file still begins with what was seen of it."""
    size = os.fstat(file.fileno()).st_size
    if size < seen.size or is_log(entry.name):
        return size >= seen.size
    if size == seen.size > _COMPARED_WHOLE:
        return entry.stamp == seen.stamp
    return _fingerprint(file, seen.size) == seen.fingerprint


def _fingerprint(file: BinaryIO, size: int) -> int:
    file.seek(0)
    if size <= _COMPARED_WHOLE:
        return zlib.crc32(file.read(size))
    head = file.read(_COMPARED_ENDS)
    file.seek(size - _COMPARED_ENDS)
    return zlib.crc32(head + file.read(_COMPARED_ENDS))

"""What the journal holds: a moment of the experiment, and the change from one to the next.

A moment is a set of named records and a set of files. The journal gives meaning to neither,
except that a record `garbage/<folder>` asks for that folder to be deleted.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tune_durable.errors import DamagedJournalError
from tune_durable.journal.names import ObjectName

GARBAGE = "garbage/"


class Edit(NamedTuple):
    """Keep a file's first `offset` bytes, then append `data`."""

    offset: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


def merge_edits(
    older: dict[str, Edit], newer: Mapping[str, Edit], removed: Collection[str] = ()
) -> None:
    """Drops the `removed` files from `older`, and folds `newer` into it: wholly, or not at all."""
    merged = {}
    for path, edit in newer.items():
        before = None if path in removed else older.get(path)
        if before is None or edit.offset <= before.offset:
            merged[path] = edit
        elif edit.offset > before.end:
            raise DamagedJournalError(f"it leaves a gap in {path!r}")
        else:
            kept = before.data[: edit.offset - before.offset]
            merged[path] = Edit(before.offset, kept + edit.data)
    for path in removed:
        older.pop(path, None)
    older.update(merged)


@dataclass
class Change:
    #: New values by key; None removes the record.
    records: dict[str, bytes | None] = field(default_factory=dict)
    edits: dict[str, Edit] = field(default_factory=dict)
    #: Files that the journal no longer holds. They go before `edits` apply.
    removed_files: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.records or self.edits or self.removed_files)

    def merge(self, newer: "Change") -> None:
        """If it raises, this change is as it was."""
        merge_edits(self.edits, newer.edits, newer.removed_files)
        self.records.update(newer.records)
        self.removed_files |= newer.removed_files


class Segment(NamedTuple):
    """An immutable batch of edits. `level` counts how often its content has been merged."""

    name: ObjectName
    size: int
    level: int


@dataclass
class Moment:
    records: dict[str, bytes] = field(default_factory=dict)
    file_sizes: dict[str, int] = field(default_factory=dict)
    #: The files are what the segments' edits, in order, and then `recent_edits` make of them.
    segments: list[Segment] = field(default_factory=list)
    recent_edits: dict[str, Edit] = field(default_factory=dict)
    #: The snapshot and the commits after it that make up this moment.
    chain: list[ObjectName] = field(default_factory=list)
    #: When the last of them was written, by its writer's clock.
    written_at: float = 0.0
    #: Damaged objects that the reader had to pass over, each with what is wrong with it.
    dropped: dict[ObjectName, str] = field(default_factory=dict)
    #: Segments that were listed as too large to fetch.
    oversized: frozenset[ObjectName] = frozenset()

    @property
    def head(self) -> ObjectName:
        return self.chain[-1]

    def check(self, change: Change) -> None:
        """Raises if `change` does not fit this moment."""
        for path, edit in change.edits.items():
            if edit.offset > (0 if path in change.removed_files else self.file_sizes.get(path, 0)):
                raise DamagedJournalError(f"it leaves a gap in {path!r}")

    def apply(self, change: Change) -> None:
        """If it raises, this moment is as it was."""
        self.check(change)
        merge_edits(self.recent_edits, change.edits, change.removed_files)
        for path in change.removed_files:
            self.file_sizes.pop(path, None)
        for key, value in change.records.items():
            if value is None:
                self.records.pop(key, None)
            else:
                self.records[key] = value
        self.file_sizes.update((path, edit.end) for path, edit in change.edits.items())

    def under(self, prefix: str) -> dict[str, bytes]:
        """The records whose keys start with `prefix`, by the rest of the key."""
        skip = len(prefix)
        return {key[skip:]: value for key, value in self.records.items() if key.startswith(prefix)}

    def copy(self) -> "Moment":
        return replace(
            self,
            records=dict(self.records),
            file_sizes=dict(self.file_sizes),
            segments=list(self.segments),
            recent_edits=dict(self.recent_edits),
            chain=list(self.chain),
        )

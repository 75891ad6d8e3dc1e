"""Writes the journal, and deletes what it has released.

The protocol:

1. The lease is claimed first and the journal read second, so a driver sees every commit that
   was acknowledged before its claim.
2. A driver begins with a snapshot, then writes one commit at a time. Segments go before the
   object that names them. A name gets one content only, so a late or doubled write is harmless.
3. Commits need no fence: a replaced driver's names sort below its successor's.
4. Deletes do. What to delete is decided from acknowledged commits, *then* the claims are listed,
   *then* it is deleted. A successor who claims after that listing reads those commits, and so
   never wants what goes.
5. Every step is all or nothing. Its objects are encoded aside, and only then does the writer's
   own state move, so a step that raises can simply be taken again.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tune_durable.clock import SYSTEM_CLOCK, Clock
from tune_durable.errors import StorageError
from tune_durable.journal import codec
from tune_durable.journal.lease import Lease
from tune_durable.journal.moment import GARBAGE, Change, Edit, Moment, Segment, merge_edits
from tune_durable.journal.names import COMMIT, SEGMENT, SNAPSHOT, ObjectName, list_objects
from tune_durable.journal.reader import VanishedError, read_segment
from tune_durable.journal.records import check_checkpoint_path
from tune_durable.storage.base import Store, check_path
from tune_durable.threads import PARALLEL_REQUESTS, parallel_map


@dataclass(frozen=True)
class Compaction:
    """When to fold commits into a snapshot, and segments into larger ones."""

    most_commits: int = 48
    #: Below this, commits that outweigh their snapshot are still too cheap to bother with.
    least_bytes: int = 4 << 20
    segment_bytes: int = 32 << 20
    segments_merged: int = 8


_USUAL_COMPACTION = Compaction()


class JournalWriter:
    """One thread commits and compacts; others may collect garbage or hold a moment meanwhile."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        run: int,
        base: Moment | None = None,
        clock: Clock = SYSTEM_CLOCK,
        compaction: Compaction = _USUAL_COMPACTION,
        width: int = PARALLEL_REQUESTS,
    ) -> None:
        self.store = store
        self.moment = base.copy() if base else Moment()
        #: Encoded objects that storage has not acknowledged, in the order they must arrive.
        self.unsent: list[tuple[ObjectName, bytes]] = []
        self._lease, self._run, self._clock = lease, run, clock
        self._compaction, self._width = compaction, width
        self._state = threading.Condition()
        self._last: ObjectName | None = None
        self._acknowledged = -1
        self._segment_count = self._settled_segments = 0
        self._snapshot_bytes = self._commit_bytes = 0
        # Segments that the chain uses, and the same for the chain before it, which is kept too.
        self._used = {segment.name for segment in self.moment.segments}
        self._used_before: set[ObjectName] = set()
        self._oldest_kept: ObjectName | None = None
        self._must_prune = False
        self._garbage_since = dict.fromkeys(self.moment.under(GARBAGE), 0)
        self._collected: list[str] = []
        self._holds: list[ObjectName] = []

    def commit(self, change: Change) -> None:
        self.stage(change)
        self.send()

    def stage(self, change: Change) -> None:
        """Encodes the next commit, without a request to storage.

        If it raises, nothing of `change` was taken, and it may be staged again. Once it has
        returned, `send` owes the change to storage, however often that fails.
        """
        for path in [*change.edits, *change.removed_files]:
            check_path(path)  # Readers would refuse the whole journal.
        with self._state:
            removals = dict.fromkeys(GARBAGE + folder for folder in self._collected)
            change = replace(change, records={**removals, **change.records})
            if self._last is None:
                first = self.moment.copy()
                first.apply(change)
                self._stage_snapshot(first, self._name(0, SNAPSHOT))
            else:
                self._stage_commit(change, self._last)
            self._collected = []
            for key, value in change.records.items():
                if key.startswith(GARBAGE) and value is not None:
                    self._garbage_since[key.removeprefix(GARBAGE)] = self.moment.head.sequence
                elif key.startswith(GARBAGE):
                    self._garbage_since.pop(key.removeprefix(GARBAGE), None)

    def send(self) -> None:
        while self.unsent:
            name, data = self.unsent[0]
            self.store.put(name.path, data)
            with self._state:
                del self.unsent[0]
                if name.kind != SEGMENT:
                    self._acknowledged = name.sequence
                self._state.notify_all()

    def compact_if_due(self) -> None:
        rules = self._compaction
        too_many = len(self.moment.chain) > rules.most_commits
        too_heavy = self._commit_bytes > max(self._snapshot_bytes, rules.least_bytes)
        if not self._last or self.moment.head.kind != COMMIT:
            return
        # Each driver begins with one more segment, and may never live to make a second snapshot.
        inherited = not self.moment.chain[0].sequence and self._mergeable(self.moment.segments)
        if too_many or too_heavy or inherited:
            self.send()  # Merging reads segments back.
            try:
                merged = self._merged_segments()
            except VanishedError:
                self._lease.check()  # If a successor has pruned them, that is the news.
                raise
            with self._state:
                name = self.moment.head._replace(kind=SNAPSHOT)
                self._stage_snapshot(replace(self.moment, segments=merged), name)
            self.send()

    def prune(self) -> None:
        """Deletes the objects that neither the last snapshot nor the one before it needs."""
        with self._state:
            oldest = self._oldest_kept
            if not (self._must_prune and oldest) or self.unsent:
                return
            if any(held < oldest for held in self._holds):
                return
            used = self._used | self._used_before
            # Our later segments may be on their way into an object that is not staged yet.
            last_settled = self._name(self._settled_segments, SEGMENT)
            self._must_prune = False
        obsolete = [
            name.path
            for name in list_objects(self.store)
            if name.run == self._run
            and (
                name <= last_settled and name not in used if name.kind == SEGMENT else name < oldest
            )
        ]
        if obsolete:
            self._lease.check()
            self.store.delete(sorted(obsolete))

    @property
    def garbage_awaits_commit(self) -> bool:
        """Whether some folder could go after one more commit, even an empty one."""
        with self._state:
            return self._acknowledged in self._garbage_since.values()

    def collect_garbage(self, store: Store | None = None) -> int:
        """Deletes the folders that neither of the last two commits wants; returns how many."""
        with self._state:
            newest = min([self._acknowledged - 1, *(held.sequence for held in self._holds)])
            due = [folder for folder, since in self._garbage_since.items() if since <= newest]
        if not due:
            return 0
        self._lease.check()

        def delete(folder: str) -> None:
            (store or self.store).delete_folder(check_checkpoint_path(folder))
            with self._state:
                self._garbage_since.pop(folder, None)
                self._collected.append(folder)

        parallel_map(delete, due, self._width)
        return len(due)

    @contextmanager
    def hold(self, timeout: float) -> Iterator[Moment]:
        """The newest acknowledged moment. Nothing that it refers to is deleted meanwhile."""
        with self._state:
            if not self._state.wait_for(lambda: self._last and not self.unsent, timeout):
                raise StorageError(f"{self.store.label} has not acknowledged the last commit.")
            moment = self.moment.copy()
            self._holds.append(moment.head)
        try:
            yield moment
        finally:
            with self._state:
                self._holds.remove(moment.head)

    def _stage_commit(self, change: Change, parent: ObjectName) -> None:
        moment, name = self.moment, self._name(parent.sequence + 1, COMMIT)
        moment.check(change)
        item = codec.JournalObject(
            name, parent, self._clock.wall(), replace(change, records=dict(change.records))
        )
        item.patch_against(moment.records)
        encoded: list[tuple[ObjectName, bytes]] = []
        if _size(moment.recent_edits) + _size(change.edits) > self._compaction.segment_bytes:
            edits = dict(moment.recent_edits)
            merge_edits(edits, change.edits, change.removed_files)
            item.segments, encoded = self._spill(moment.segments, edits)
            item.file_sizes = {path: edit.end for path, edit in change.edits.items()}
            item.change.edits = {}
        data = codec.encode(item)

        moment.apply(change)
        self._take(item, [*encoded, (name, data)])
        self._commit_bytes += len(data)
        self._last = name

    def _stage_snapshot(self, moment: Moment, name: ObjectName) -> None:
        parent = moment.head if moment.chain else None
        item = codec.JournalObject(name, parent, self._clock.wall(), Change({**moment.records}))
        item.segments, encoded = self._spill(moment.segments, moment.recent_edits)
        item.file_sizes = moment.file_sizes
        data = codec.encode(item)

        self._oldest_kept = moment.chain[0] if moment.chain else None
        self._used_before, self._used, self._must_prune = self._used, set(), True
        self.moment = replace(moment, chain=[])
        self._take(item, [*encoded, (name, data)])
        self._snapshot_bytes, self._commit_bytes = len(data), 0
        self._settled_segments = self._segment_count
        self._last = self._last or name

    def _take(self, item: codec.JournalObject, encoded: list[tuple[ObjectName, bytes]]) -> None:
        self.unsent += encoded
        self.moment.chain.append(item.name)
        self.moment.written_at = item.written_at
        if item.segments is not None:
            self.moment.segments, self.moment.recent_edits = item.segments, {}
            self._used.update(segment.name for segment in item.segments)

    def _spill(
        self, segments: list[Segment], edits: dict[str, Edit]
    ) -> tuple[list[Segment], list[tuple[ObjectName, bytes]]]:
        """All segments once `edits` have gone into new ones, and those new ones encoded."""
        items = [self._new_segment(each) for each in _split(edits, self._compaction.segment_bytes)]
        added = [Segment(item.name, _size(item.change.edits), 0) for item in items]
        return [*segments, *added], [(item.name, codec.encode(item)) for item in items]

    def _merged_segments(self) -> list[Segment]:
        """Merges runs of like segments, so that a week of rows is read in few requests."""
        segments = list(self.moment.segments)
        while tail := self._mergeable(segments):
            edits: dict[str, Edit] = {}
            for more in parallel_map(lambda s: read_segment(self.store, s.name), tail, self._width):
                merge_edits(edits, more)
            item = self._new_segment(edits)
            self.store.put(item.name.path, codec.encode(item))
            segments[-len(tail) :] = [Segment(item.name, _size(edits), tail[0].level + 1)]
        return segments

    def _mergeable(self, segments: list[Segment]) -> list[Segment]:
        count = self._compaction.segments_merged
        tail = segments[-count:]
        are_alike = len(tail) == count and tail[0].level == tail[-1].level
        fit = sum(segment.size for segment in tail) <= self._compaction.segment_bytes
        return tail if are_alike and fit else []

    def _new_segment(self, edits: dict[str, Edit]) -> codec.JournalObject:
        self._segment_count += 1  # Never taken back: the name may have reached storage.
        name = self._name(self._segment_count, SEGMENT)
        return codec.JournalObject(name, change=Change(edits=edits))

    def _name(self, sequence: int, kind: str) -> ObjectName:
        return ObjectName(self._lease.driver, sequence, kind, self._run)


def _size(edits: dict[str, Edit]) -> int:
    return sum(len(edit.data) for edit in edits.values())


def _split(edits: dict[str, Edit], limit: int) -> Sequence[dict[str, Edit]]:
    batches: list[dict[str, Edit]] = []
    room = -1
    for path, edit in edits.items():
        for start in range(0, max(len(edit.data), 1), limit):
            piece = edit.data[start : start + limit]
            if len(piece) > room:
                batches.append({})
                room = limit
            batches[-1][path] = Edit(edit.offset + start, piece)
            room -= len(piece)
    return batches

"""Writes the journal, and deletes what it has released.

The protocol:

1. The lease is claimed first and the journal read second, so a driver sees every commit that
   was acknowledged before its claim. A reading from before the claim serves if a listing from
   after it shows the same objects.
2. A driver begins with a snapshot, then writes one commit at a time. Segments go before the
   object that names them. A name gets one content only, so a late or doubled write is harmless.
   A driver that changes and deletes nothing need not begin at all.
3. Commits need no fence: a replaced driver's names sort below its successor's.
4. Deletes do. What to delete is decided from acknowledged commits, *then* the claims are listed,
   *then* it is deleted. A successor who claims after that listing reads those commits, and so
   never wants what goes.
5. Every step is all or nothing. Its objects are encoded aside, and only then does the writer's
   own state move, so a step that raises can simply be taken again.

No other order matters here. The simulation sends what goes `together` in any order.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tune_durable.clock import SYSTEM_CLOCK, Clock
from tune_durable.errors import StorageError
from tune_durable.journal import codec
from tune_durable.journal.checkpoint_paths import check_checkpoint_path
from tune_durable.journal.compaction import Chain, Compaction, Link
from tune_durable.journal.experiment_state import (
    GARBAGE,
    Change,
    ExperimentState,
    Segment,
    merge_edits,
    size_of,
)
from tune_durable.journal.lease import Lease
from tune_durable.journal.names import COMMIT, DIGEST, SEGMENT, SNAPSHOT, ObjectName, list_objects
from tune_durable.journal.reader import VanishedError
from tune_durable.journal.segments import Encoded, SegmentMaker
from tune_durable.storage.base import Store
from tune_durable.storage.safe_paths import check_path
from tune_durable.threads import PARALLEL_REQUESTS, parallel_map

_USUAL_COMPACTION = Compaction()


class JournalWriter:
    """One thread commits and compacts; others may delete, or hold a state, meanwhile."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        run: int,
        base: ExperimentState | None = None,
        clock: Clock = SYSTEM_CLOCK,
        compaction: Compaction = _USUAL_COMPACTION,
        width: int = PARALLEL_REQUESTS,
    ) -> None:
        self.store = store
        self.state = base.copy() if base else ExperimentState()
        #: Encoded objects that storage has not acknowledged, in the order they must arrive.
        self.unsent: list[Encoded] = []
        self._lease, self._run, self._clock = lease, run, clock
        self._compaction, self._width = compaction, width
        self._segments = SegmentMaker(lambda n: self._name(n, SEGMENT), compaction, width)
        self._state = threading.Condition()
        self._chain: Chain | None = None
        self._acknowledged = -1
        # The ways round a damaged snapshot, and round a damaged digest: what each replaced.
        self._before_snapshot: set[ObjectName] = set()
        self._before_digest: set[ObjectName] = set()
        # Our later segments may be on their way into an object that is not staged yet.
        self._settled_segment = self._segments.newest
        self._must_prune = self._has_compacted = False
        self._garbage_since = dict.fromkeys(self.state.under(GARBAGE), 0)
        self._collected: list[str] = []
        #: For each held state: its sequence, and the objects that it needs.
        self._holds: list[tuple[int, set[ObjectName]]] = []
        self._held_before: deque[ExperimentState] = deque()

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
            if self._chain:
                self._stage_commit(change, self._chain)
            else:
                first = self.state.copy()
                first.apply(change)
                self._stage_snapshot(first, first.segments, 0)
            self._collected = []
            for key, value in change.records.items():
                if key.startswith(GARBAGE) and value is not None:
                    self._garbage_since[key.removeprefix(GARBAGE)] = self.state.head.sequence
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

    def compact_if_due(self, at_rest: bool = False, commits_to_come: int = 0) -> None:
        """`at_rest`: after `commits_to_come` more, it is only read."""
        if not (chain := self._chain) or self.state.head.kind != COMMIT:
            return
        # Each driver begins with one more segment, and may not live until a compaction is due.
        inherited = not self._has_compacted and self._segments.mergeable(self.state.segments)
        settles = at_rest and len(chain.links) + commits_to_come > self._compaction.most_at_rest
        if not (chain.is_due or inherited or settles):
            return
        self.send()  # Merging reads segments back.
        try:
            merged = self._segments.merge(self.store, self.state.segments, self.state.file_sizes)
        except VanishedError:
            self._lease.check()  # If a successor has pruned them, that is the news.
            raise
        with self._state:
            if chain.wants_snapshot or settles:
                self._stage_snapshot(self.state, merged, self.state.head.sequence)
            else:
                self._stage_digest(chain, merged)
            self._has_compacted = True
        self.send()

    def prune(self) -> None:
        """Deletes the objects that neither the chain needs, nor a way round damage to it."""
        with self._state:
            if not (self._must_prune and self._chain) or self.unsent:
                return
            head, settled = self.state.head, self._settled_segment
            kept = self._chain.objects | self._before_snapshot | self._before_digest
            if not all(objects <= kept for _, objects in self._holds):
                return
            self._must_prune = False
        oldest = min(name for name in kept if name.kind != SEGMENT)
        # A reader's cursor that is this close goes on by commits.
        recent = range(head.sequence - self._compaction.most_commits + 1, head.sequence + 1)
        kept.update(name for name in map(head.original, recent) if name > oldest)

        def is_obsolete(name: ObjectName) -> bool:
            if name.run != self._run or name in kept:
                return False
            if name.kind == SEGMENT:
                return name <= settled
            return name < (head if name.driver == head.driver else oldest)

        # What may go is decided by now. The listing only says which of that is there.
        stored, _ = self._clock.together(lambda: list_objects(self.store), self._lease.check)
        if obsolete := [name.path for name in stored if is_obsolete(name)]:
            self.store.delete(sorted(obsolete))

    @property
    def garbage_awaits_commit(self) -> bool:
        """Whether some folder could go after one more commit, even an empty one."""
        with self._state:
            return self._acknowledged in self._garbage_since.values()

    def collect_garbage(
        self, store: Store | None = None, prepare: Callable[[list[str]], set[str]] = lambda _: set()
    ) -> int:
        """Deletes the folders that neither of the last two commits wants; returns how many.

        `prepare` is shown them first, and answers with those that must stay after all.
        """
        with self._state:
            newest = min([self._acknowledged - 1, *(sequence for sequence, _ in self._holds)])
            due = [folder for folder, since in self._garbage_since.items() if since <= newest]
        if not due:
            return 0

        def plan(folder: str) -> Callable[[], None]:
            return (store or self.store).plan_folder_delete(check_checkpoint_path(folder))

        # Only the deletion itself must wait for the check.
        first = due[: self._width]
        _, plans = self._clock.together(
            self._lease.check, lambda: parallel_map(plan, first, self._width)
        )
        planned, spared = dict(zip(first, plans, strict=True)), prepare(due)

        def delete(folder: str) -> None:
            if folder not in spared:
                (planned.get(folder) or plan(folder))()
            with self._state:
                self._garbage_since.pop(folder, None)
                self._collected.append(folder)

        parallel_map(delete, due, self._width)
        return len(due)

    @contextmanager
    def hold(self, timeout: float) -> Iterator[ExperimentState]:
        """The newest acknowledged state. Nothing that it refers to is deleted meanwhile.

        It is valid only inside the block: the next hold reuses it, and so costs what changed.
        """
        with self._state:
            if not self._state.wait_for(lambda: self.state.chain and not self.unsent, timeout):
                raise StorageError(f"{self.store.label} has not acknowledged the last commit.")
            earlier = self._held_before.popleft() if self._held_before else None
            state = self.state.read_only_copy(earlier)
            self._holds.append(held := (self._acknowledged, state.objects))
        try:
            yield state
            # Not after an error: work that ran out of time may still be reading it.
            self._held_before.append(state)
        finally:
            with self._state:
                self._holds.remove(held)

    def _stage_commit(self, change: Change, chain: Chain) -> None:
        state, name = self.state, self._name(self.state.head.sequence + 1, COMMIT)
        state.check(change)
        before = {key: state.records.get(key) for key in change.records}
        item = self._new_object(name, replace(change, records=dict(change.records)))
        item.patch_against(before)
        encoded: list[Encoded] = []
        if size_of(state.recent_edits) + size_of(change.edits) > self._compaction.segment_bytes:
            edits = dict(state.recent_edits)
            merge_edits(edits, change.edits, change.removed_files)
            added, encoded = self._segments.spill(edits)
            item.segments = [*(each._replace(blocks=()) for each in state.segments), *added]
            item.file_sizes = {path: edit.end for path, edit in change.edits.items()}
            item.change.edits = {}
        data = codec.encode(item)

        state.apply(change)
        link = self._take(item, data, encoded)
        chain.add_commit(link, before, {*change.edits, *change.removed_files})
        state.chain.append(name)

    def _stage_digest(self, chain: Chain, segments: list[Segment]) -> None:
        state, tier = self.state, chain.end_to_merge(self.state.records)
        sequence = state.head.sequence
        name = self._name(sequence, DIGEST)._replace(span=sequence - tier.links[0].name.base)
        change, sizes = tier.net_change(state)
        item = self._new_object(name, change)
        item.patch_against(tier.before)
        added, encoded = self._segments.spill(state.recent_edits)
        item.file_sizes = sizes
        item.segments = [
            each._replace(blocks=()) if each.name in tier.known_segments else each
            for each in (*segments, *added)
        ]
        data = codec.encode(item)

        self._before_digest = chain.objects
        chain.add_digest(self._take(item, data, encoded), tier)
        state.chain = [link.name for link in chain.links]

    def _stage_snapshot(
        self, state: ExperimentState, segments: list[Segment], sequence: int
    ) -> None:
        name, parent = self._name(sequence, SNAPSHOT), state.head if state.chain else None
        item = codec.JournalObject(name, parent, self._clock.wall(), Change({**state.records}))
        added, encoded = self._segments.spill(state.recent_edits)
        item.segments, item.file_sizes = [*segments, *added], state.file_sizes
        data = codec.encode(item)

        self._before_snapshot = self._chain.objects if self._chain else state.objects
        self._before_digest, self.state = set(), state
        self._chain = Chain(self._take(item, data, encoded), self._compaction)
        state.chain = [name]

    def _take(self, item: codec.JournalObject, data: bytes, segments: list[Encoded]) -> Link:
        self.unsent += [*segments, (item.name, data)]
        self.state.written_at = item.written_at
        if item.segments is not None:
            self.state.settle(item.segments, {})
        if item.name.kind != COMMIT:
            self._settled_segment = self._segments.newest
            self._must_prune = bool(self._before_snapshot or self._before_digest)
        return Link(item.name, len(data), frozenset(each.name for each in self.state.segments))

    def _new_object(self, name: ObjectName, change: Change) -> codec.JournalObject:
        return codec.JournalObject(name, name.original(name.base), self._clock.wall(), change)

    def _name(self, sequence: int, kind: str) -> ObjectName:
        return ObjectName(self._lease.driver, sequence, kind, self._run)

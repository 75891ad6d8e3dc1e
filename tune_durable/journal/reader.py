"""Reads one whole moment of the journal. It needs no lease, and runs beside a writer.

The greatest name marks the newest driver. That driver began with a snapshot, so its own objects
suffice, and whatever a replaced driver writes later sorts below them and is never looked at.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from tune_durable.errors import DamagedJournalError
from tune_durable.journal import codec, frame
from tune_durable.journal.moment import Edit, Moment
from tune_durable.journal.names import COMMIT, SEGMENT, SNAPSHOT, ObjectName, list_objects
from tune_durable.storage.base import Store, join
from tune_durable.threads import PARALLEL_REQUESTS, parallel_map

_MOST_ATTEMPTS = 20
_SEGMENT_BYTES_AT_ONCE = 128 << 20
_TOO_LARGE = f"it is past the limit of {frame.MAX_STORED_BYTES >> 20} MiB"


class VanishedError(DamagedJournalError):
    """An object is gone. If a writer has compacted since, a fresh read finds a newer moment."""


def list_runs(store: Store) -> list[int]:
    """The runs under this name, oldest first."""
    return sorted({name.run for name in list_objects(store) if name.kind != SEGMENT})


def read_moment(
    store: Store,
    run: int | None = None,
    before_damage: bool = False,
    width: int = PARALLEL_REQUESTS,
) -> Moment | None:
    """The last whole moment of `run` (default: the newest), or None if nothing was committed.

    Damage at the very end is what a cut write leaves: it is passed over, and listed in
    `Moment.dropped`. Damage that whole commits follow raises, unless `before_damage` is set.
    """
    previous = None
    for _ in range(_MOST_ATTEMPTS):
        sizes = list_objects(store)
        reading = _Reading(store, sizes, width)
        moment = reading.newest_moment(run)
        # A listing taken beside a live writer can have holes, so trouble counts only once a
        # second look finds the same.
        trouble = (reading.vanished, reading.fatal)
        if not any(trouble) or trouble == previous:
            break
        previous = trouble
    if reading.fatal and not (before_damage and moment):
        way_out = (
            "To go on from the moment before it, run `tune-durable export --before-damage` on the "
            "experiment with a new folder, and resume that folder."
            if moment
            else "No whole moment lies before it: restore the file from a copy."
        )
        problem = reading.damage[reading.fatal]
        raise DamagedJournalError(
            f"{_describe(store, reading.fatal, problem)} Nothing has been changed. {way_out}"
        )
    if moment:
        moment.dropped = reading.damage
        moment.oversized = frozenset(n for n in sizes if sizes[n] > frame.MAX_STORED_BYTES)
    return moment


class _Reading:
    """One attempt, on one listing."""

    def __init__(self, store: Store, sizes: Mapping[ObjectName, int], width: int) -> None:
        self._store, self._sizes, self._width = store, sizes, width
        self.damage: dict[ObjectName, str] = {}
        self.vanished: set[ObjectName] = set()
        #: A damaged object that hides later work.
        self.fatal: ObjectName | None = None

    def newest_moment(self, run: int | None) -> Moment | None:
        names = sorted(n for n in self._sizes if n.kind != SEGMENT and run in (None, n.run))
        while names:
            newest = names[-1]
            own = [name for name in names if (name.driver, name.run) == (newest.driver, newest.run)]
            if moment := self._moment_of_driver(own):
                return moment
            if newest.sequence > 0:
                first = own[0] if own[0].kind == SNAPSHOT else _snapshot_before(own[0])
                self.damage.setdefault(first, "it is missing")
                self.fatal = self.fatal or first
            # Otherwise the driver died in its first write, and its predecessor's moment stands.
            names = [
                name
                for name in names
                if name.driver < newest.driver and (not self.fatal or name.run == newest.run)
            ]
        return None

    def _moment_of_driver(self, own: Sequence[ObjectName]) -> Moment | None:
        for snapshot in reversed([name for name in own if name.kind == SNAPSHOT]):
            commits = [name for name in own if name.kind == COMMIT and name > snapshot]
            base, *later = parallel_map(self._load, [snapshot, *commits], self._width)
            moment = Moment()
            if not (base and self._apply(base, moment)):
                continue
            whole = {item.name.sequence: item for item in later if item}
            while item := whole.pop(moment.head.sequence + 1, None):
                if not self._apply(item, moment):
                    break
            if own[-1].sequence > moment.head.sequence:
                broken = moment.head._replace(sequence=moment.head.sequence + 1, kind=COMMIT)
                self.damage.setdefault(broken, "it is missing")
                if whole:
                    self.fatal = self.fatal or broken
            return moment
        return None

    def _load(self, name: ObjectName) -> codec.JournalObject | None:
        try:
            if self._sizes[name] > frame.MAX_STORED_BYTES:
                raise DamagedJournalError(_TOO_LARGE)
            return codec.decode(name, self._store.get(name.path))
        except FileNotFoundError:
            self.vanished.add(name)
            self.damage[name] = "it is missing"
        except DamagedJournalError as error:
            self.damage[name] = str(error)
        return None

    def _apply(self, item: codec.JournalObject, moment: Moment) -> bool:
        try:
            if moment.chain and item.parent != moment.head._replace(kind=_kind_at(moment.head)):
                raise DamagedJournalError("it names another parent")
            item.apply_to(moment)
        except DamagedJournalError as error:
            self.damage[item.name] = str(error)
            return False
        return True


def _kind_at(name: ObjectName) -> str:
    return COMMIT if name.sequence else SNAPSHOT


def _snapshot_before(commit: ObjectName) -> ObjectName:
    return commit._replace(sequence=max(commit.sequence - 1, 0), kind=SNAPSHOT)


def _describe(store: Store, name: ObjectName, problem: object) -> str:
    return f"{join(store.label, name.path)} is damaged: {problem}."


def read_segment(store: Store, name: ObjectName) -> dict[str, Edit]:
    advice = "It holds result rows: restore it from a copy or a mirror."
    try:
        return codec.decode(name, store.get(name.path)).change.edits
    except FileNotFoundError:
        raise VanishedError(f"{_describe(store, name, 'it is missing')} {advice}") from None
    except DamagedJournalError as error:
        raise DamagedJournalError(f"{_describe(store, name, error)} {advice}") from None


def read_files(
    store: Store,
    moment: Moment,
    wanted: Callable[[str], bool] = lambda _: True,
    width: int = PARALLEL_REQUESTS,
) -> dict[str, bytes]:
    """The content, at `moment`, of the files whose paths are `wanted`."""
    files = {path: bytearray() for path in moment.file_sizes if wanted(path)}
    recent = moment.recent_edits
    all_recent = all(path in recent and not recent[path].offset for path in files)
    for edits in [recent] if all_recent else _all_edits(store, moment, width):
        for path in files.keys() & edits.keys():
            if edits[path].offset > len(files[path]):
                raise DamagedJournalError(f"The journal of {store.label} lacks part of {path!r}.")
            files[path][edits[path].offset :] = edits[path].data
    for path, content in files.items():
        if len(content) != moment.file_sizes[path]:
            raise DamagedJournalError(f"The journal of {store.label} lacks the end of {path!r}.")
    return {path: bytes(files.pop(path)) for path in list(files)}


def _all_edits(store: Store, moment: Moment, width: int) -> Iterator[Mapping[str, Edit]]:
    batch: list[ObjectName] = []
    size = 0
    for segment in moment.segments:
        if segment.name in moment.oversized:
            raise DamagedJournalError(_describe(store, segment.name, _TOO_LARGE))
        batch.append(segment.name)
        size += segment.size
        if size >= _SEGMENT_BYTES_AT_ONCE or segment is moment.segments[-1]:
            yield from parallel_map(lambda name: read_segment(store, name), batch, width)
            batch, size = [], 0
    yield moment.recent_edits

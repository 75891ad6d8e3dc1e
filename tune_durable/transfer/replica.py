"""Keeps a second copy of an experiment that is whole, and resumable, at every instant."""

import contextlib
from collections.abc import Iterable, Sequence

from tune_durable.errors import DamagedJournalError, TuneDurableError
from tune_durable.journal import layout, reader, records
from tune_durable.journal.lease import list_claims
from tune_durable.journal.moment import GARBAGE, Moment
from tune_durable.journal.names import ROOT, ObjectName, list_objects
from tune_durable.storage.base import Entry, Store
from tune_durable.threads import parallel_map
from tune_durable.transfer.folders import copy_file, empty_folders
from tune_durable.transfer.inventory import Inventory


def _checkpoints(moment: Moment) -> set[str]:
    return records.referenced_checkpoints(moment, records.read_trials(moment))


def _checkpoint_of(path: str) -> str:
    return "/".join(path.split("/")[:2])


class SamePlaceError(TuneDurableError):
    """The target is the experiment itself, as after a resume from the mirror."""


class Replica:
    """Remembers what it has copied, so that each update moves only what changed."""

    def __init__(self) -> None:
        self._copied: dict[str, Entry] = {}
        self._own_checkpoints: set[str] = set()
        self._sizes_found: dict[str, int] = {}
        self._head: ObjectName | None = None

    def update(self, source: Store, target: Store, moment: Moment) -> None:
        """Copies in the order in which things refer to each other, then deletes its old copies."""
        # Claims are never mirrored. No comparison of paths could tell this as surely.
        claims, driver = list_claims(target), moment.head.driver
        if driver in claims:
            raise SamePlaceError
        stored = list_objects(target)
        rivals = {name.driver for name in stored if name.driver.epoch >= driver.epoch} - {driver}
        if rivals or (claims and not set(claims) <= set(list_claims(source))):
            raise _foreign(target)
        finished = records.read_run(moment).finished
        # Someone may have deleted from the target, so at the end memory is not trusted either.
        if self._head not in stored or finished:
            self._take_stock(source, target, moment, has_journal=bool(stored))
        wanted = _checkpoints(moment)
        listing = source.list("", recursive=True)
        # Damage must not spread: the copy here may be the only good one.
        damaged = _damaged(listing, moment)
        checkpoint_files, other_files = self._changed_files(listing, moment, wanted, damaged)
        self._own_checkpoints |= wanted

        def copy(entry: Entry) -> None:
            if entry.is_folder:
                target.make_folder(entry.path)
            else:
                copy_file(source, target, entry.path)
            self._copied[entry.path] = entry

        def copy_if_still_there(entry: Entry) -> None:
            with contextlib.suppress(FileNotFoundError):
                copy(entry)

        def copy_objects(names: Iterable[ObjectName]) -> None:
            for name in names:  # One by one: a later commit must not arrive before an earlier one.
                if stored.get(name) != sizes[name]:
                    copy_file(source, target, name.path)

        parallel_map(copy, checkpoint_files)
        sizes = list_objects(source)
        segments = [segment.name for segment in moment.segments]
        copy_objects(segments)
        # An unfinished run's tuner leads to the journal; a finished one's, to Tune's usual files.
        tuner = [entry for entry in other_files if entry.path == layout.TUNER_FILE]
        parallel_map(copy_if_still_there, [] if finished else tuner)
        copy_objects(moment.chain)
        self._head = moment.head
        parallel_map(copy_if_still_there, [entry for entry in other_files if entry not in tuner])
        parallel_map(copy_if_still_there, tuner if finished else [])

        obsolete = stored.keys() - {*segments, *moment.chain}
        target.delete(sorted(name.path for name in obsolete if name.run == moment.head.run))
        released = self._own_checkpoints - wanted
        parallel_map(target.delete_folder, released)
        self._own_checkpoints = set(wanted)
        self._copied = {p: e for p, e in self._copied.items() if _checkpoint_of(p) not in released}
        if damaged:
            raise TuneDurableError(
                f"{min(damaged)} is damaged in {source.label}, and was not copied"
            )

    def _take_stock(self, source: Store, target: Store, moment: Moment, has_journal: bool) -> None:
        listing = target.list("", recursive=True)
        try:
            earlier = reader.read_moment(target) if has_journal else None
        except DamagedJournalError:
            # Ours is about to be copied anew. Another's cannot be told from it by its content.
            if {name.driver for name in list_objects(target)} - set(list_claims(source)):
                raise
            earlier = None
        if earlier and records.read_run(earlier).id != records.read_run(moment).id:
            if earlier.head.driver not in list_claims(source):
                raise _foreign(target)
            earlier = None  # An earlier run under this name, whose copies stay.
        exported = not has_journal and not self._head and layout.state_files(listing)
        if exported or layout.newer_plain_state(listing, moment):
            raise _foreign(target)
        if earlier:
            # A driver that died in mid-round has not deleted its copies of released ones.
            released = {*earlier.under(GARBAGE), *moment.under(GARBAGE)}
            self._own_checkpoints |= {
                *_checkpoints(earlier),
                *map(records.check_checkpoint_path, released),
            }
        self._sizes_found = {entry.path: entry.size for entry in listing}
        self._copied = {p: e for p, e in self._copied.items() if self._sizes_found.get(p) == e.size}

    def _changed_files(
        self, listing: Sequence[Entry], moment: Moment, wanted: set[str], damaged: set[str]
    ) -> tuple[list[Entry], list[Entry]]:
        empty = set(empty_folders(listing))
        unwanted = {*moment.under(GARBAGE), *moment.under(records.RELEASED)} - wanted
        checkpoint_files, other_files = [], []
        for entry in listing:
            if entry.path.startswith(ROOT) or self._copied.get(entry.path) == entry:
                continue
            if entry.is_folder and entry.path not in empty:
                continue
            if (checkpoint := _checkpoint_of(entry.path)) in damaged:
                continue
            if checkpoint in wanted:
                # A checkpoint's files never change, so an earlier driver's copies will do.
                if self._sizes_found.pop(entry.path, None) == entry.size:
                    self._copied[entry.path] = entry
                else:
                    checkpoint_files.append(entry)
            elif checkpoint not in unwanted and not records.CHECKPOINT_PATH.match(entry.path):
                other_files.append(entry)
        return checkpoint_files, other_files


def _foreign(target: Store) -> TuneDurableError:
    return TuneDurableError(
        f"{target.label} holds another experiment, or has been resumed by itself, so it is left "
        "as it is. Give the mirror an empty place."
    )


def _damaged(listing: Sequence[Entry], moment: Moment) -> set[str]:
    inventory = Inventory(listing)
    checkpoints = records.read_checkpoints(moment).values()
    return {each.path for each in checkpoints if not inventory.is_whole(each.path, each.files)}

"""Keeps a second copy of an experiment that is whole, and resumable, at every instant."""

import contextlib

from tune_durable.errors import TuneDurableError
from tune_durable.journal import layout, reader, records
from tune_durable.journal.lease import list_claims
from tune_durable.journal.moment import GARBAGE, Moment
from tune_durable.journal.names import ROOT, ObjectName, list_objects
from tune_durable.storage.base import Entry, Store
from tune_durable.threads import parallel_map
from tune_durable.transfer.folders import copy_file, empty_folders


def _checkpoints(moment: Moment) -> set[str]:
    return records.referenced_checkpoints(moment, records.read_trials(moment))


def _checkpoint_of(path: str) -> str:
    return "/".join(path.split("/")[:2])


class Replica:
    """Remembers what it has copied, so that each update moves only what changed."""

    def __init__(self) -> None:
        self._copied: dict[str, Entry] = {}
        self._own_checkpoints: set[str] | None = None
        self._sizes_found: dict[str, int] = {}

    def update(self, source: Store, target: Store, moment: Moment) -> None:
        """Copies in the order in which things refer to each other, then deletes its old copies."""
        stored = list_objects(target)
        self._refuse_foreign(source, target, stored, moment)
        if self._own_checkpoints is None:
            earlier = reader.read_moment(target, moment.head.run) if stored else None
            self._own_checkpoints = _checkpoints(earlier) if earlier else set()
            self._sizes_found = {each.path: each.size for each in target.list("", recursive=True)}
        wanted = _checkpoints(moment)
        checkpoint_files, other_files = self._changed_files(source, moment, wanted)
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

        parallel_map(copy, checkpoint_files)
        sizes = list_objects(source)
        needed = [*(segment.name for segment in moment.segments), *moment.chain]
        for name in needed:  # One by one: a later commit must not arrive before an earlier one.
            if stored.get(name) != sizes[name]:
                copy_file(source, target, name.path)
        parallel_map(copy_if_still_there, [e for e in other_files if e.path != layout.TUNER_FILE])
        parallel_map(copy_if_still_there, [e for e in other_files if e.path == layout.TUNER_FILE])

        obsolete = stored.keys() - set(needed)
        target.delete(sorted(name.path for name in obsolete if name.run == moment.head.run))
        released = self._own_checkpoints - wanted
        parallel_map(target.delete_folder, released)
        self._own_checkpoints = set(wanted)
        self._copied = {p: e for p, e in self._copied.items() if _checkpoint_of(p) not in released}

    def _changed_files(
        self, source: Store, moment: Moment, wanted: set[str]
    ) -> tuple[list[Entry], list[Entry]]:
        listing = source.list("", recursive=True)
        empty = set(empty_folders(listing))
        unwanted = {*moment.under(GARBAGE), *moment.under(records.RELEASED)} - wanted
        checkpoint_files, other_files = [], []
        for entry in listing:
            if entry.path.partition("/")[0] == ROOT or self._copied.get(entry.path) == entry:
                continue
            if entry.is_folder and entry.path not in empty:
                continue
            if (checkpoint := _checkpoint_of(entry.path)) in wanted:
                # A checkpoint's files never change, so an earlier driver's copies will do.
                if self._sizes_found.pop(entry.path, None) == entry.size:
                    self._copied[entry.path] = entry
                else:
                    checkpoint_files.append(entry)
            elif checkpoint not in unwanted and not records.CHECKPOINT_PATH.match(entry.path):
                other_files.append(entry)
        return checkpoint_files, other_files

    @staticmethod
    def _refuse_foreign(
        source: Store, target: Store, stored: dict[ObjectName, int], moment: Moment
    ) -> None:
        ours = set(list_claims(source))
        drivers = {name.driver for name in stored} | set(list_claims(target))
        newest = max(drivers, default=None)
        if newest and (newest > moment.head.driver or newest not in ours):
            raise TuneDurableError(
                f"{target.label} holds another experiment, or has been resumed by itself, so it "
                "is left as it is. Give the mirror an empty place."
            )

"""A mirror's copies of checkpoints. They may be the only good ones, so damage must not spread."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tune_durable.errors import DamagedCheckpointError
from tune_durable.journal import records
from tune_durable.journal.moment import GARBAGE, Moment
from tune_durable.storage.base import Entry, Store, join
from tune_durable.threads import parallel_map
from tune_durable.transfer.catalog import Catalog, top_folder
from tune_durable.transfer.checkpoints import Manifest, copy_checkpoint
from tune_durable.transfer.folders import CHECKPOINT_METADATA
from tune_durable.transfer.inventory import Inventory

_COPIES_AT_ONCE = 4


class CheckpointCopies:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        #: By path, what is wrong with the checkpoints that are damaged at the source.
        self.damage: dict[str, str] = {}
        self._whole: dict[str, Manifest] = {}
        #: Folders in the target that we made, whole or not.
        self._own: set[str] = set()
        self._due: set[str] = set()
        #: How each damaged one looked. It is not read again while it looks the same.
        self._looks: dict[str, list[Entry] | None] = {}

    def take_stock(self, found: Inventory, earlier: Moment | None, moment: Moment) -> None:
        """`found` lies in the target, whose journal is at `earlier`."""
        if earlier:
            before = Catalog()
            before.update(earlier)
            # A driver that died in mid-round has not deleted its copies of released ones.
            released = {*earlier.under(GARBAGE), *moment.under(GARBAGE)}
            self._own |= {*before.needed, *map(records.check_checkpoint_path, released)}
            for path in before.needed - self._whole.keys():
                if (saved := before.describe(path)) and saved.files is not None:
                    self._whole[path] = Manifest(path, saved.files, saved.checksums)
        self._whole = {p: each for p, each in self._whole.items() if found.is_whole(p, each.files)}
        self._due |= self._own | self._catalog.needed
        self._looks.clear()

    def inspect(self, source: Store, found: Inventory) -> Iterator[Entry]:
        """`found` is all at the source. Yields the files that users may have added or rewritten."""
        for path in self._catalog.needed:
            if not (copy := self._whole.get(path)):
                looks = found.folders.get(path)
                if self._looks.get(path) != looks:
                    self._due.add(path)
                self._looks[path] = looks
                continue
            self._looks.pop(path, None)
            if not found.is_whole(path, copy.files):
                self.damage[path] = f"{path} is damaged in {source.label}; its copy is good."
                continue
            self.damage.pop(path, None)
            for entry in found.folders[path]:
                is_added = not entry.is_folder and entry.path not in (copy.files or ())
                if is_added or entry.path == CHECKPOINT_METADATA:
                    yield entry._replace(path=join(path, entry.path))

    def copy(self, source: Store, target: Store, news: Iterable[str]) -> None:
        def copy_one(path: str) -> None:
            saved = self._catalog.describe(path) or Manifest(path)
            copy = self._whole.get(path)
            if not copy or (saved.checksums and saved.checksums != copy.checksums):
                self._own.add(path)
                self._whole.pop(path, None)
                try:
                    made = copy_checkpoint(source, saved, target)
                except (DamagedCheckpointError, FileNotFoundError) as error:
                    self.damage[path] = f"{path} is damaged, and was not copied. {error}"
                else:
                    known = Manifest(path, saved.files, saved.checksums)
                    self._whole[path] = known if saved.files else replace(made, fingerprints={})
                    self.damage.pop(path, None)
            self._due.discard(path)

        self._due.update(news)
        parallel_map(copy_one, sorted(filter(self._catalog.is_needed, self._due)), _COPIES_AT_ONCE)

    def delete_released(self, target: Store) -> None:
        """Call it once the target's journal no longer names them."""

        def delete(path: str) -> None:
            if path in self._own:
                target.delete_folder(path)
            self._own.discard(path)
            self._due.discard(path)
            self._whole.pop(path, None)

        released = {path for path in self._due if not self._catalog.is_needed(path)}
        for path in released:
            self.damage.pop(path, None)
            self._looks.pop(path, None)
        # An older copy stays for as long as the one that should replace it cannot be had.
        waiting = {top_folder(path) for path in self.damage if path not in self._whole}
        parallel_map(delete, [path for path in released if top_folder(path) not in waiting])

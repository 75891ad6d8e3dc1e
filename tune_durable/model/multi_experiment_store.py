"""An experiment's folder and what it has beside it, as one store. See `Siblings`, `TrainMounts`."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tune_durable.errors import StorageError
from tune_durable.journal.names import JOURNAL, ROOT
from tune_durable.model.layout import top_folder
from tune_durable.model.multi_experiment import MARKS, Siblings
from tune_durable.model.train_mounts import TrainMounts
from tune_durable.storage.base import Entry, Store
from tune_durable.storage.copies import Content, CopySource
from tune_durable.storage.location import Location
from tune_durable.storage.parts import Parts, Upload
from tune_durable.storage.retry import RetryingStore
from tune_durable.storage.safe_paths import check_path
from tune_durable.storage.streams import ResumableRead
from tune_durable.threads import parallel_map

logger = logging.getLogger(__name__)

#: Tune puts it into every experiment's folder. No mark leads into a folder without it.
EXPERIMENT_MARKER = ".validate_storage_marker"


def open_experiment_store(location: Location, siblings: Siblings | None = None) -> RetryingStore:
    """For whoever reads or changes trials' folders. A driver gives the `siblings` that it keeps."""
    store = location.open()
    inner = MultiExperimentStore(
        store.inner,
        lambda name: (location.parent / name if name else location.parent).open().inner,
        siblings or Siblings(location.name),
        looks_up=siblings is None,
    )
    return replace(store, inner=inner)


def back_end(store: RetryingStore) -> Store:
    return store.inner.first if isinstance(store.inner, MultiExperimentStore) else store.inner


class MultiExperimentStore(Store):
    """With `looks_up`, it reads the marks when it meets a folder that it does not know."""

    def __init__(
        self, first: Store, open_sibling: Callable[[str], Store], siblings: Siblings, looks_up: bool
    ) -> None:
        self.first, self._open_sibling, self._siblings = first, open_sibling, siblings
        self.label = first.label
        self.parts = first.parts and _MultiExperimentParts(self)
        self.reads_ranges = first.reads_ranges
        self._looks_up, self._known = looks_up, {ROOT}
        self._opened: dict[str, Store] = {}
        self._lock = threading.Lock()
        self.train = TrainMounts(first, lambda: open_sibling(""))

    def label_of(self, path: str) -> str:
        return (self.train if self.train.is_known(path) else self.first).label_of(path)

    def get(self, path: str) -> bytes:
        return self.holder(path).get(path)

    def get_range(self, path: str, start: int, size: int) -> bytes:
        return self.holder(path).get_range(path, start, size)

    def get_many(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        holders = {self.holder(path) for path in sizes}
        return holders.pop().get_many(sizes) if len(holders) == 1 else {}

    def read(self, path: str, cursor: ResumableRead) -> None:
        self.holder(path).read(path, cursor)

    def put(self, path: str, data: bytes) -> None:
        self.receiver(path).put(path, data)

    def create(self, path: str, data: bytes) -> bool:
        return self.receiver(path).create(path, data)

    def write(self, path: str, chunks: Callable[[], Iterable[bytes]], like: str = "") -> None:
        self.receiver(path).write(path, chunks, like if self.are_together(path, like) else "")

    @property
    def can_copy_files(self) -> bool:
        return all(store.can_copy_files for store in self.open_stores)

    def copy_file(self, path: str, content: Content, source: CopySource) -> str | None:
        # A copy must not raise, so it cannot be what opens a sibling or stores a mark.
        siblings, folder = self._siblings, top_folder(path)
        is_open = folder not in siblings.places or siblings.places[folder] in self._opened
        is_ready = is_open and folder not in siblings.unmarked
        if not (is_ready and self.are_together(path, source.path)):
            return None
        return self.holder(path).copy_file(path, content, source)

    def make_folder(self, folder: str) -> None:
        (self.receiver(f"{folder}/") if folder else self.first).make_folder(folder)

    def delete(self, paths: Sequence[str]) -> None:
        groups: dict[Store, list[str]] = {}
        for path in paths:
            groups.setdefault(self.holder(path), []).append(path)
        for store, group in groups.items():
            store.delete(group)

    def delete_folder(self, folder: str) -> None:
        self._holder_of_folder(folder).delete_folder(folder)

    def plan_folder_delete(self, folder: str) -> Callable[[], None]:
        return self._holder_of_folder(folder).plan_folder_delete(folder)

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[Entry]:
        if folder:
            return self._holder_of_folder(folder).list(folder, recursive)
        entries = self.first.list("", recursive)
        self._siblings.learn(entries)
        self.train.learn(entries)
        places = dict(self._siblings.places)
        found = [entry for entry in entries if top_folder(entry.path) not in places]
        if not recursive:
            return [*found, *(Entry(folder, is_folder=True) for folder in places)]
        for store, folders in self.reachable().items():
            found += [entry for entry in store.list("", True) if top_folder(entry.path) in folders]
        return found + self.train.list_all()

    def clear_temporary_files(self, folder: str, spare: str) -> None:
        self._holder_of_folder(folder).clear_temporary_files(folder, spare)
        for store, folders in {} if folder else self.reachable().items():
            for each in folders:
                store.clear_temporary_files(each, spare)

    def check_root(self) -> None:
        self.first.check_root()

    def reconnect(self) -> None:
        for store in self.train, *self.open_stores:
            store.reconnect()

    @property
    def open_stores(self) -> Sequence[Store]:
        return [self.first, *self._opened.values()]

    def holder(self, path: str) -> Store:
        return self._holder_of_folder(path.rpartition("/")[0])

    def receiver(self, path: str) -> Store:
        """A mark is stored before any file of its trial, and before any commit that names it."""
        store, siblings = self.holder(path), self._siblings
        if siblings.unmarked and (store is not self.first or path.startswith(f"{JOURNAL}/")):
            with self._lock:
                due = siblings.unmarked.copy()
                parallel_map(lambda folder: self.first.put(siblings.mark_of(folder), b""), due)
                siblings.unmarked.difference_update(due)
        return store

    def are_together(self, path: str, other: str) -> bool:
        places = self._siblings.places
        return places.get(top_folder(path)) == places.get(top_folder(other))

    def reachable(self) -> dict[Store, set[str]]:
        """The siblings that are there, each with our trial folders in it."""
        groups: dict[tuple[str, str | None], set[str]] = {}
        for folder, name in dict(self._siblings.places).items():
            groups.setdefault((name, self._siblings.disowned.get(folder)), set()).add(folder)
        found = {}
        for folders in groups.values():
            try:
                found[self._sibling_with(min(folders))] = folders
            except _OutOfReachError as error:
                if str(error) not in self._known:
                    self._known.add(str(error))
                    logger.warning("%s", error)
        return found

    def _holder_of_folder(self, folder: str) -> Store:
        if self.train.holds(folder):
            return self.train
        top, siblings = top_folder(folder), self._siblings
        if top and self._looks_up and top not in self._known and top not in siblings.places:
            with self._lock:
                if self._looks_up:
                    siblings.learn(self.first.list(MARKS, recursive=True))
                    self._known.add(top)
                    # Siblings join before the first commit, so most experiments are asked once.
                    self._looks_up = bool(siblings.names)
        if top not in siblings.places:
            return self.first
        return self._sibling_with(top_folder(check_path(folder)))

    def _sibling_with(self, folder: str) -> Store:
        name = self._siblings.places[folder]
        if first := self._siblings.disowned.get(folder):
            raise _OutOfReachError(
                f"{self.label} was run as {first!r}, together with {name!r}, which holds some of "
                f"its trials. To reach those, name it {first!r} again, with {name!r} beside it."
            )
        if name not in self._opened:
            store = self._open_sibling(name)
            try:
                store.get_range(EXPERIMENT_MARKER, 0, 1)
            except (FileNotFoundError, NotADirectoryError):
                raise _OutOfReachError(
                    f"Some trials of {self.label} lie in {store.label}, which is missing or lacks "
                    f"its {EXPERIMENT_MARKER}. The experiments ran together: copy them together."
                ) from None
            self._opened.setdefault(name, store)
        return self._opened[name]


class _OutOfReachError(StorageError):
    pass


def _parts(store: Store) -> Parts:
    assert store.parts, "siblings lie on one filesystem"
    return store.parts


class _MultiExperimentParts(Parts):
    def __init__(self, store: MultiExperimentStore) -> None:
        self._store = store

    def _of(self, path: str) -> Parts:
        return _parts(self._store.holder(path))

    @property
    def can_copy(self) -> bool:
        return all(_parts(s).can_copy for s in self._store.open_stores)

    @property
    def wants_equal_parts(self) -> bool:
        return any(_parts(store).wants_equal_parts for store in self._store.open_stores)

    @property
    def is_only_for_copies(self) -> bool:
        return _parts(self._store.first).is_only_for_copies

    def begin(self, path: str) -> Upload | None:
        return _parts(self._store.receiver(path)).begin(path)

    def send(self, upload: Upload, number: int, data: bytes) -> str:
        return self._of(upload.path).send(upload, number, data)

    def copy(self, upload: Upload, number: int, data: bytes, source: CopySource) -> str | None:
        if not self._store.are_together(upload.path, source.path):
            return None
        return self._of(upload.path).copy(upload, number, data, source)

    def finish(self, upload: Upload, tags: Sequence[str], size: int = 0) -> str | None:
        return self._of(upload.path).finish(upload, tags, size)

    def abort(self, upload: Upload) -> None:
        train = self._store.train
        (train if self._store.holder(upload.path) is train else self._of(upload.path)).abort(upload)

    def unfinished(self) -> Sequence[Upload]:
        found = [*_parts(self._store.first).unfinished(), *self._store.train.unfinished()]
        for store, folders in self._store.reachable().items():
            found += [
                each for each in _parts(store).unfinished() if top_folder(each.path) in folders
            ]
        return found

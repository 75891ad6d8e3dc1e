"""What every back end promises. Subclass `StoreConformance`, and give it a `parent` fixture."""

import random
import threading

import pytest

from tests.support.sync_writer import SyncWriter
from tune_durable.checkpoints.transfer import download_checkpoint, upload_checkpoint
from tune_durable.clock import Clock
from tune_durable.errors import LeaseHeldError, LeaseLostError, UnsafePathError
from tune_durable.journal.experiment_state import Change, Edit
from tune_durable.journal.lease import Lease
from tune_durable.journal.reader import read_files, read_state
from tune_durable.journal.writer import Compaction
from tune_durable.storage.location import locate
from tune_durable.storage.streams import CHUNK_BYTES
from tune_durable.threads import parallel_map

AWKWARD_NAMES = ["a b", "déjà-vu 試", "100%", "a%20b", "lr=0.1,x+y&z#1", "w[0]", "logs.gz", "a.zst"]
UNSAFE_PATHS = ["../outside", "a/../../outside", "/outside", "a//b", "..", ".", "a\0b"]
S3_FORMS = ["uri", "pyarrow", "s3fs"]


def s3_location(bucket, form, path="some root"):
    if form == "uri":
        return locate(bucket.uri(path))
    return locate(f"{bucket.name}/{path}", getattr(bucket.server, form)())


def files_in(store, folder=""):
    return {e.path: e.size for e in store.list(folder, recursive=True) if not e.is_folder}


class StoreConformance:
    """`parent` is the `Location` of an empty or missing folder."""

    @pytest.fixture
    def store(self, parent):
        return (parent / "exp").open()

    def test_a_write_is_read_back_and_a_second_one_replaces_it(self, store):
        store.put("a/b/file", b"the first, longer")
        assert store.get("a/b/file") == b"the first, longer"
        store.put("a/b/file", b"second")
        assert store.get("a/b/file") == b"second"

    def test_line_ends_at_the_edges_of_a_file_come_back_however_it_was_stored(self, store):
        for number, data in enumerate([b"\r", b"\r\xff\r", b"\n\xff\n", b"\r\n\xff\r\n"]):
            store.put(f"put{number}", data)
            assert store.create(f"created{number}", data)
            store.write(f"written{number}", lambda data=data: [data])
            found = [store.get(f"{way}{number}") for way in ("put", "created", "written")]
            assert found == [data] * 3

    def test_a_missing_file_raises_file_not_found(self, store, tmp_path):
        store.put("a/present", b"x")
        for path in "a/absent", "absent/absent":
            with pytest.raises(FileNotFoundError, match=path):
                store.get(path)
            with pytest.raises(FileNotFoundError, match=path):
                store.download(path, tmp_path / "target")

    def test_a_range_is_short_at_and_past_the_end_of_its_file(self, store):
        store.put("a/file", b"0123456789")
        ranges = [(0, 3), (4, 2), (8, 5), (10, 1), (20, 1)]
        found = [store.get_range("a/file", *each) for each in ranges]
        assert found == [b"012", b"45", b"89", b"", b""]
        with pytest.raises(FileNotFoundError, match="a/absent"):
            store.get_range("a/absent", 0, 1)

    def test_a_missing_folder_lists_as_empty(self, store):
        assert not store.list()
        assert not store.list("absent", recursive=True)

    def test_a_listing_shows_children_or_all_descendants(self, store):
        for path in "top", "a/one", "a/b/two", "ab/three":
            store.put(path, path.encode())

        def listed(*arguments):
            return sorted((e.path, e.size, e.is_folder) for e in store.list(*arguments))

        assert listed() == [("a", 0, True), ("ab", 0, True), ("top", 3, False)]
        assert listed("a") == [("a/b", 0, True), ("a/one", 5, False)]
        assert listed("a", True) == [("a/b", 0, True), ("a/b/two", 7, False), ("a/one", 5, False)]

    def test_another_client_sees_each_write_and_delete_at_once(self, parent, store):
        other = (parent / "exp").open()
        store.put("a/one", b"1")
        assert (files_in(other), other.get("a/one")) == ({"a/one": 1}, b"1")
        store.put("a/one", b"111")
        store.put("a/two", b"22")
        assert (files_in(other), other.get("a/one")) == ({"a/one": 3, "a/two": 2}, b"111")
        store.delete(["a/one"])
        assert files_in(other) == {"a/two": 2}

    def test_create_leaves_an_existing_file_alone(self, store):
        assert store.create("claims/1", b"mine")
        assert not store.create("claims/1", b"yours")
        assert store.get("claims/1") == b"mine"

    def test_create_recognises_its_own_earlier_write(self, store):
        assert store.create("claims/1", b"mine")
        assert store.create("claims/1", b"mine")

    def test_deleting_touches_only_what_is_named_and_forgives_the_missing(self, parent, store):
        neighbour = (parent / "exp2").open()
        neighbour.put("a/one", b"x")
        for path in "a/one", "a/b/two", "ab/three", "a.txt", "gone":
            store.put(path, b"x")
        store.make_folder("a/empty")
        store.delete(["gone", "never/there"])
        store.delete_folder("a")
        store.delete_folder("never")
        assert sorted(entry.path for entry in store.list()) == ["a.txt", "ab"]
        assert sorted(files_in(store)) == ["a.txt", "ab/three"]
        assert files_in(neighbour) == {"a/one": 1}

    def test_a_planned_delete_touches_nothing_until_it_is_called(self, store):
        for path in "a/one", "a/b/two", "ab/three":
            store.put(path, b"x")
        delete = store.plan_folder_delete("a")
        assert len(files_in(store)) == 3
        delete()
        assert [entry.path for entry in store.list()] == ["ab"]

    def test_awkward_names_are_stored_as_they_are(self, store):
        paths = [f"{name}/{name}" for name in AWKWARD_NAMES]
        for path in paths:
            store.put(path, b"not compressed")
        assert files_in(store) == dict.fromkeys(paths, 14)
        for name, path in zip(AWKWARD_NAMES, paths, strict=True):
            assert store.get(path) == b"not compressed"
            assert files_in(store, name) == {path: 14}
        store.delete(paths[::2])
        for name in AWKWARD_NAMES[1::2]:
            store.delete_folder(name)
        assert files_in(store) == {}

    def test_an_awkward_root_holds_its_files(self, parent):
        (parent / "é 5%").open().put("file", b"x")
        assert files_in((parent / "é 5%").open()) == {"file": 1}
        assert files_in(parent.open()) == {"é 5%/file": 1}

    def test_a_folder_keeps_its_empty_files_and_empty_folders(self, store, tmp_path):
        source, target = tmp_path / "source", tmp_path / "target"
        (source / "sub/hollow").mkdir(parents=True)
        (source / "empty").write_bytes(b"")
        (source / "sub/weights.gz").write_bytes(b"plain")
        saved = upload_checkpoint(source, store, "trial/checkpoint")
        assert saved.files == {"empty": 0, "sub/weights.gz": 5}
        assert store.get("trial/checkpoint/empty") == b""
        download_checkpoint(store, saved, target)
        assert (target / "empty").read_bytes() == b""
        assert (target / "sub/weights.gz").read_bytes() == b"plain"
        assert list((target / "sub/hollow").iterdir()) == []

    @pytest.mark.parametrize("size", [CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
    def test_a_file_of_several_parts_arrives_whole(self, store, tmp_path, size):
        data = random.Random(size).randbytes(size)
        (tmp_path / "large").write_bytes(data)
        store.upload(tmp_path / "large", "large.gz")
        store.download("large.gz", tmp_path / "copy")
        assert files_in(store) == {"large.gz": size}
        is_same = (tmp_path / "copy").read_bytes() == data
        assert is_same

    def test_many_threads_may_share_one_store(self, store):
        paths = [f"many/{number % 3}/{number}" for number in range(24)]
        parallel_map(lambda path: store.put(path, path.encode()), paths)
        assert parallel_map(store.get, paths) == [path.encode() for path in paths]
        store.delete(paths)
        assert files_in(store) == {}

    def test_a_path_that_leaves_the_root_is_refused_for_every_request(self, parent, tmp_path):
        store, around = (parent / "exp").open(), parent.open()
        store.put("a/inside", b"kept")
        around.put("outside", b"kept")
        (tmp_path / "local").write_bytes(b"altered")
        requests = [
            store.get,
            store.list,
            store.make_folder,
            store.delete_folder,
            lambda path: store.delete([path]),
            lambda path: store.put(path, b"altered"),
            lambda path: store.create(path, b"altered"),
            lambda path: store.upload(tmp_path / "local", path),
            lambda path: store.download(path, tmp_path / "local"),
        ]
        for request in requests:
            for path in UNSAFE_PATHS:
                with pytest.raises(UnsafePathError):
                    request(path)
        with pytest.raises(UnsafePathError):
            store.delete_folder("")
        assert files_in(around) == {"exp/a/inside": 4, "outside": 4}

    def test_a_journal_passes_from_one_driver_to_the_next(self, parent, store):
        first = Lease.acquire(store, timeout=0.05)
        writer = SyncWriter(store, first, run=1, compaction=Compaction(most_commits=2))
        for step in range(6):
            writer.commit(Change({"step": b"%d" % step}, {"t/log": Edit(step, b"%d" % step)}))
            writer.compact_if_due()
            writer.prune()
        other = (parent / "exp").open()
        Lease.acquire(other, timeout=0.05).check()
        state = read_state(other)
        assert state.records == {"step": b"5"}
        assert read_files(other, state) == {"t/log": b"012345"}
        with pytest.raises(LeaseLostError):
            first.beat()


def race_for_the_lease(stores, timeout=60.0):
    """The leases that contenders, one for each of `stores`, win when all start at once."""
    start = threading.Barrier(len(stores))

    class Impatient(Clock):
        def sleep(self, seconds):
            raise LeaseHeldError("A latecomer would wait for a heartbeat; here it just loses.")

    def contend(store):
        start.wait()
        try:
            return Lease.acquire(store, timeout, Impatient())
        except LeaseHeldError:
            return None

    return [lease for lease in parallel_map(contend, stores, len(stores)) if lease]

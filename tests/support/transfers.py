"""What large transfers promise on S3. Subclass `TransferPromises`, and give it a `server`."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.conformance import AWKWARD_NAMES, s3_location
from tests.support.fakes import FakeClock
from tests.support.link import DROP, Link, refusal
from tests.support.s3 import Bucket
from tune_durable.checkpoints.partial_uploads import unfinished_uploads
from tune_durable.checkpoints.transfer import (
    check_checkpoint,
    copy_checkpoint,
    download_checkpoint,
    upload_checkpoint,
)
from tune_durable.errors import DamagedCheckpointError, StorageError
from tune_durable.storage.streams import CHUNK_BYTES

MIB = 1024 * 1024
LARGE = random.Random(0).randbytes(2 * CHUNK_BYTES + 1000)
CHANGED = LARGE[:-1000] + bytes(1000)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


class Trial:
    """Saves checkpoints through a link, each against the one before."""

    def __init__(self, link, bucket, form, folder):
        self.link, self.bucket, self.folder = link, bucket, folder
        self.parent = s3_location(Bucket(link.server, bucket.name), form, "root")
        self.store = replace((self.parent / "exp").open(), clock=FakeClock())
        self.last, self._steps = None, itertools.count()

    def save(self, **files):
        """Returns the bytes sent, once it has seen that plain files hold the right ones."""
        name = f"checkpoint_{next(self._steps)}"
        (self.folder / name).mkdir()
        for file, data in files.items():
            (self.folder / name / file).write_bytes(data)
        self.link.forget()
        self.last = upload_checkpoint(self.folder / name, self.store, name, self.last)
        is_right = self.bucket.contents(f"root/exp/{name}/") == files
        assert is_right
        return sum(self.link.sent)

    def overwrite(self, path, data):
        client = self.bucket.server.client()
        client.put_object(Bucket=self.bucket.name, Key=f"root/exp/{path}", Body=data)

    def download(self, path):
        self.link.forget()
        self.store.download(path, self.folder / "download")
        return (self.folder / "download").read_bytes()


class TransferPromises:
    @pytest.fixture
    def link(self, server):
        with Link(server) as link:
            yield link

    @pytest.fixture
    def trial(self, server, link, form, tmp_path):
        return Trial(link, server.new_bucket(), form, tmp_path)

    def test_a_dropped_part_is_sent_again_alone(self, trial, link):
        drops = [DROP] * 5
        link.answer = lambda r: r.query.get("partNumber") == "3" and drops and drops.pop()
        assert trial.save(weights=LARGE) < len(LARGE) + 8000
        numbers = Counter(request.query.get("partNumber") for request in link.requests)
        assert (numbers["1"], numbers["2"], numbers["3"]) == (1, 1, 6)

    def test_a_lost_reply_to_the_last_request_does_not_send_the_file_again(self, trial, link):
        replies = [lambda request: refusal(404, "NoSuchUpload"), lambda r: r.forward() and DROP]
        link.answer = lambda request: request.is_completion and replies.pop()(request)
        assert trial.save(weights=LARGE) < len(LARGE) + 8000
        assert not replies

    def test_a_broken_download_goes_on_however_long_it_has_run(self, trial, link):
        def cut(request):
            trial.store.clock.now += trial.store.retry_timeout + 1
            return replace(request.forward(), cut_at=3 * MIB)

        trial.overwrite("weights", LARGE)
        link.answer = cut
        is_same = trial.download("weights") == LARGE
        assert is_same
        assert trial.store.meter.read().retries >= 4
        # At each break, a client drops what lay in its buffers.
        assert sum(link.replied) < len(LARGE) + trial.store.meter.read().retries * MIB
        is_same = trial.store.get("weights") == LARGE
        assert is_same

    def test_a_download_that_no_longer_moves_gives_up(self, trial, link):
        trial.overwrite("weights", b"x" * 1000)
        link.answer = lambda request: replace(request.forward(), cut_at=0)
        with pytest.raises(StorageError, match=r"Could not read .*Check the endpoint"):
            trial.download("weights")

    @pytest.mark.parametrize("new", [LARGE[::-1], b"short"], ids=["same size", "shorter"])
    def test_a_download_never_mixes_two_versions(self, trial, link, new):
        def replace_after_first_range(request):
            link.answer, reply = lambda _: None, request.forward()
            trial.overwrite("weights", new)
            return reply

        trial.overwrite("weights", LARGE)
        link.answer = replace_after_first_range
        is_new = trial.download("weights") == new
        assert is_new

    def test_a_failed_upload_leaves_no_parts(self, trial, link):
        link.answer = lambda r: r.query.get("partNumber") == "2" and refusal(507, "StorageFull")
        with pytest.raises(StorageError, match="free some space"):
            trial.save(weights=LARGE)
        assert unfinished_uploads(trial.store) == []

    def test_a_successor_aborts_the_uploads_of_its_experiment_and_no_others(self, trial):
        neighbour, successor = (trial.parent / "exp2").open(), (trial.parent / "exp").open()
        for store, path in (trial.store, "t/a b"), (trial.store, "t/c"), (neighbour, "t/theirs"):
            store.parts.send(store.parts.begin(path), 1, b"left by a kill")
        left = unfinished_uploads(successor)
        assert sorted(upload.path for upload in left) == ["t/a b", "t/c"]
        for upload in left + left:
            successor.parts.abort(upload)
        assert unfinished_uploads(successor) == []
        assert [upload.path for upload in unfinished_uploads(neighbour)] == ["t/theirs"]

    def test_only_what_changed_is_sent_and_the_rest_is_counted_as_saved(self, trial):
        trial.save(weights=LARGE, vocabulary=LARGE[:MIB], step=b"1")
        assert trial.save(weights=CHANGED, vocabulary=LARGE[:MIB], step=b"2") < 8000
        figures = trial.store.meter.read()
        assert figures.saved_bytes == 2 * CHUNK_BYTES + MIB
        assert figures.largest["checkpoint_1/weights"] == len(LARGE)
        assert check_checkpoint(trial.store, trial.last) == trial.last

    def test_bytes_are_found_again_after_a_restore_a_new_name_and_a_shift(self, trial):
        trial.save(step_1=LARGE)
        trial.last = download_checkpoint(trial.store, trial.last, trial.folder / "restored")
        assert trial.save(step_2=b"a longer header" + LARGE) < 5 * MIB + 8000

    def test_a_copy_inside_the_store_sends_nothing(self, trial, link):
        trial.save(weights=LARGE, vocabulary=LARGE[:MIB])
        link.forget()
        copied = copy_checkpoint(trial.store, trial.last, trial.store, "fork")
        assert sum(link.sent) < 8000
        assert check_checkpoint(trial.store, copied).checksums == trial.last.checksums

    def test_a_source_that_is_gone_or_replaced_is_not_used_and_reuse_goes_on(self, trial):
        trial.save(weights=LARGE, vocabulary=LARGE[:MIB])
        trial.store.delete([f"{trial.last.path}/vocabulary"])
        trial.overwrite(f"{trial.last.path}/weights", LARGE[::-1])
        assert trial.save(weights=LARGE, vocabulary=LARGE[:MIB]) >= len(LARGE) + MIB
        assert trial.save(weights=LARGE, vocabulary=LARGE[:MIB]) < 8000

    def test_a_bit_that_flips_under_an_unchanged_version_does_not_spread(self, trial, link):
        trial.save(weights=LARGE, vocabulary=LARGE[:MIB])
        trial.overwrite(f"{trial.last.path}/weights", flipped(LARGE, 5))
        trial.overwrite(f"{trial.last.path}/vocabulary", flipped(LARGE[:MIB], 5))
        # Naming no version stands for a store whose tag has stayed the same.
        unnamed = {name: replace(each, tag="") for name, each in trial.last.fingerprints.items()}
        trial.last = replace(trial.last, fingerprints=unnamed)
        assert 0 <= trial.save(weights=LARGE, vocabulary=LARGE[:MIB]) - CHUNK_BYTES - MIB < 8000

    @pytest.mark.parametrize("status", [403, 500, 501])
    def test_a_store_that_cannot_copy_is_sent_the_bytes_and_soon_no_longer_asked(
        self, trial, link, status
    ):
        link.answer = lambda request: request.is_copy and refusal(status, "Refused")
        files = {f"file_{number}": LARGE[:100_000] for number in range(8)}
        trial.save(**files)
        for asked in True, False:
            assert trial.save(**files) >= 800_000
            assert any(request.is_copy for request in link.requests) == asked

    def test_a_store_that_wants_parts_of_one_size_gets_them(self, trial, link):
        def answer(request):
            if request.is_completion and refusals:
                return refusals.pop()

        refusals = []
        trial.save(weights=LARGE)
        link.answer, refusals = answer, [refusal(400, "InvalidPart")]
        assert 5 * MIB <= trial.save(weights=b"header" + LARGE) - CHUNK_BYTES < 5 * MIB + 8000
        assert trial.save(weights=b"HEADER" + LARGE) < CHUNK_BYTES + 8000
        assert [len(r.body) for r in link.requests if r.method == "PUT" and r.body] == [CHUNK_BYTES]
        assert unfinished_uploads(trial.store) == []

    def test_a_small_write_takes_one_round_trip(self, trial, link):
        trial.store.put("empty", b"")
        assert trial.store.create("claim", b"mine")
        trial.store.put("file", bytes(MIB))
        assert [r.headers["Expect"] for r in link.requests if r.method == "PUT"] == [None] * 3

    def test_many_small_files_come_back_checked_and_in_one_request_each(
        self, trial, link, tmp_path
    ):
        files = {f"f{n}": bytes([n]) * n for n in range(70)} | {"f0": LARGE[:200_000]}
        files |= dict.fromkeys(AWKWARD_NAMES, b"as it is")
        trial.save(**files)
        sent, garbled = trial.last, []

        def garble_once(request):
            if request.method == "GET" and request.path.endswith("/f9") and not garbled:
                garbled.append(reply := request.forward())
                return replace(reply, body=flipped(reply.body, 3))
            return None

        link.forget()
        link.answer = garble_once
        trial.last = download_checkpoint(trial.store, sent, tmp_path / "back")
        assert garbled
        assert {path.name: path.read_bytes() for path in (tmp_path / "back").iterdir()} == files
        if trial.parent.filesystem.type_name == "s3":
            assert not any("Botocore" in r.headers["User-Agent"] for r in link.requests)
            asked = Counter(request.path.rpartition("/")[2] for request in link.requests)
            assert {asked[name] for name in files.keys() - {"f0", "f9"}} == {1}
        assert trial.save(**files) < 100_000  # What was read still serves as the source of a copy.

        trial.overwrite(f"{sent.path}/f5", bytes(5))
        with pytest.raises(DamagedCheckpointError, match="'f5' does not hold the bytes"):
            check_checkpoint(trial.store, sent)

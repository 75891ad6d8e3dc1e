"""A driver as the Ray layer runs one: it commits, beats, collects and mirrors, all at once."""

from dataclasses import replace

from tests.simulation.mishaps import Mishap
from tests.simulation.model import CHECKPOINT_FILES, State, require
from tests.simulation.uploads import UploadingTrial
from tune_durable.errors import DamagedJournalError, LeaseHeldError, LeaseLostError, StorageError
from tune_durable.journal.experiment_state import GARBAGE, Change, Edit
from tune_durable.journal.lease import BEATS_PER_TIMEOUT, Lease, Survey
from tune_durable.journal.names import DIGEST
from tune_durable.journal.reader import read_files, read_state
from tune_durable.journal.writer import JournalWriter

LEASE_TIMEOUT = 5.0
# Large enough to be stored as patches.
_SEARCHER = bytes(range(256)) * 5


class Driver:
    writer_class = JournalWriter
    trial_class = UploadingTrial

    def __init__(self, connect, model, compaction, seen, mishaps):
        self.process, self.store = connect()
        self.connect, self.model, self.seen = connect, model, seen
        self.random = self.process.world.random
        in_background = self.trial_class and self.random.random() < 0.5
        self.trial = self.trial_class(self) if in_background else None
        self.compaction, self.mishaps = compaction, mishaps
        self.lease = self.writer = self.state = None
        self.captures = self.commits = 0
        #: What has been captured, and the writer has not taken.
        self.due = Change()

    def start(self, task, delay=0.0, then_dies=True):
        def guarded():
            try:
                task()
            except LeaseHeldError:
                self.seen["refused"] += 1
            except (LeaseLostError, DamagedJournalError) as error:
                # A successor may prune what this driver was reading.
                require(self.lease and self.is_replaced, f"the holder failed: {error}")
                self.seen["fenced"] += 1
            except StorageError:
                self.seen["gave up"] += 1
            else:
                if not then_dies:
                    return
            self.process.die()

        self.process.start(guarded, delay)

    @property
    def is_replaced(self):
        return self.model.is_replaced(self.lease.driver)

    def run(self, steps):
        base = self.begin()
        self.writer = self.writer_class(
            self.store, self.lease, 1, base, self.process, self.compaction, width=1
        )
        self.start(self.keep_beating)
        for step in range(steps):
            try:
                self.capture()
                self.round()
            except Mishap as mishap:
                self.seen[f"mishaps in {mishap}"] += 1
            if step == 0:
                self.start(self.keep_collecting)
            if self.random.random() < 0.08:
                self.process.start(self.mirror)
            self.process.sleep(self.random.random())
        self.finish()
        self.lease.release()

    def finish(self):
        """However many rounds have failed, the next one stores all that was due."""
        self.mishaps.rate = 0
        if self.captures:
            self.round()
            # As at the end of a search: a second commit, and then the rest side by side.
            self.commit(Change())
            self.start(self.writer.collect_garbage, then_dies=False)
            self.writer.compact_if_due(at_rest=True)
            self.writer.prune()

    def begin(self):
        """It reads first, so that a refusal writes nothing."""
        survey = Survey.take(self.store, self.process)
        early = read_state(self.store, width=1, listed=survey.objects)
        self.claim(survey)
        return self.load(early if self.may_keep(survey) else None)

    def may_keep(self, survey):
        return self.lease.objects_at_claim == survey.objects

    def claim(self, survey):
        token, process = f"{self.random.getrandbits(64):016x}", self.process
        self.lease = Lease.acquire(self.store, LEASE_TIMEOUT, process, process, token, survey)

    def load(self, early):
        promised = self.model.promised
        base = early or read_state(self.store, width=1)
        self.seen["early readings kept"] += bool(early)
        files = base and read_files(self.store, base, width=1)
        self.state = self.model.check_read(base, files, promised)
        if self.lease:
            self.model.loaded[self.lease.driver] = self.state
        if base:
            self.seen["resumed"] += 1
            self.seen["passed over damage"] += bool(base.dropped)
            if self.lease and not self.is_replaced:
                self.model.check_checkpoints(self.state)
                self.model.in_use[self.lease.driver] = self.state
        return base

    def capture(self):
        """It may fail after its uploads, and then nothing of it counts."""
        old, draw = self.state or State(), self.random.random
        stamp = f"{self.lease.driver}-{self.random.getrandbits(32)}"
        state = replace(old, parent=self.state, records=dict(old.records), files=dict(old.files))
        change = Change({"stamp": stamp.encode()})
        change.records[f"trial/{self.captures % 3}"] = None if draw() < 0.2 else stamp.encode()
        if draw() < 0.2:
            change.records["searcher"] = _SEARCHER + stamp.encode()
        if draw() < 0.3 and "ballast" not in old.records:
            # A snapshot this heavy is not worth repeating, so digests are written.
            change.records["ballast"] = self.random.randbytes(3000)
        self.change_files(state, change)
        if self.trial:
            self.trial.register(state)
            self.trial.train(state)
            if draw() < 0.3:
                self.trial.sweep(state, change)
        elif draw() < 0.6:
            state.checkpoints += (self.upload(f"trial/checkpoint-{stamp}"),)
        if state.checkpoints and draw() < 0.45:
            released = self.random.choice(state.checkpoints)
            change.records[GARBAGE + released] = b""
            state.checkpoints = tuple(each for each in state.checkpoints if each != released)
        for key, value in change.records.items():
            state.records[key] = value
            if value is None or key.startswith(GARBAGE):
                del state.records[key]
        self.hand_over(state, change)

    def change_files(self, state, change):
        """A file grows, is cut, leaves the journal, or is deleted and begun again."""
        if state.files and self.random.random() < 0.2:
            change.removed_files.add(gone := self.random.choice(sorted(state.files)))
            del state.files[gone]
            self.seen["files removed"] += 1
        path = f"trial/log{self.random.randrange(3)}"
        log = state.files.get(path, b"")
        offset = len(log) if self.random.random() < 0.8 else self.random.randint(0, len(log))
        change.edits[path] = Edit(offset, self.random.randbytes(self.random.randrange(12)))
        state.files[path] = log[:offset] + change.edits[path].data

    def hand_over(self, state, change):
        self.mishaps.strike("a capture")
        self.due.merge(change)
        self.model.in_use[self.lease.driver] = self.state = state
        self.captures += 1

    def round(self):
        self.writer.send()
        self.commit(self.due)
        with self.mishaps.inside("a compaction"):
            self.writer.compact_if_due()
        self.seen["digests"] += self.writer.state.head.kind == DIGEST
        self.writer.prune()

    def upload(self, folder):
        for name in CHECKPOINT_FILES:
            self.store.put(f"{folder}/{name}", folder.encode())
        return folder

    def commit(self, change):
        with self.mishaps.inside("a commit"):
            self.writer.stage(change)
        self.model.staged(self.lease.driver, self.commits, self.state)
        self.due, self.commits = Change(), self.commits + 1
        self.mishaps.strike("sending")
        self.writer.send()
        self.seen["commits of a replaced driver" if self.is_replaced else "commits"] += 1
        self.model.acknowledged(self.lease.driver, self.state)

    def keep_beating(self):
        while True:
            self.process.sleep(LEASE_TIMEOUT / BEATS_PER_TIMEOUT)
            self.lease.beat()

    def keep_collecting(self):
        while True:
            self.process.sleep(self.random.random() * 2)
            collected = self.writer.collect_garbage()
            self.seen["collected"] += collected
            self.writer.prune()  # As at the end of a search, beside the commits.

    def mirror(self):
        """Whatever is held stays readable, however slowly it is copied."""
        try:
            with self.writer.hold(timeout=0) as experiment_state:
                self.process.sleep(self.random.random() * 4)
                for name in experiment_state.chain:
                    self.store.get(name.path)
                files = read_files(self.store, experiment_state, width=1)
                state = self.model.check_read(experiment_state, files, None)
                if not self.is_replaced:
                    self.model.check_checkpoints(state)
                    self.seen["mirrored"] += 1
        except StorageError:
            pass  # A commit was in flight, or the store is away.
        except (FileNotFoundError, DamagedJournalError) as error:
            require(self.is_replaced, f"a held state lost an object: {error}")

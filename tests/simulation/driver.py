"""A driver as the Ray layer runs one: it commits, beats, collects and mirrors, all at once."""

from tests.simulation.model import CHECKPOINT_FILES, State, require
from tune_durable.errors import DamagedJournalError, LeaseHeldError, LeaseLostError, StorageError
from tune_durable.journal.lease import BEATS_PER_TIMEOUT, Lease
from tune_durable.journal.moment import GARBAGE, Change, Edit
from tune_durable.journal.reader import read_files, read_moment
from tune_durable.journal.writer import JournalWriter

LEASE_TIMEOUT = 5.0
# Large enough to be stored as patches.
_SEARCHER = bytes(range(256)) * 5


class Driver:
    def __init__(self, process, store, model, compaction, seen):
        self.process, self.store, self.model, self.seen = process, store, model, seen
        self.random = process.world.random
        self.compaction = compaction
        self.lease = self.writer = self.state = None
        self.commits = 0

    def start(self, task, delay=0.0):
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
            self.process.die()

        self.process.start(guarded, delay)

    @property
    def is_replaced(self):
        return self.model.is_replaced(self.lease.driver)

    def run(self, steps):
        base = self.begin()
        self.writer = JournalWriter(
            self.store, self.lease, 1, base, self.process, self.compaction, width=1
        )
        self.start(self.keep_beating)
        for step in range(steps):
            self.commit(self.next_change())
            self.writer.compact_if_due()
            self.writer.prune()
            if step == 0:
                self.start(self.keep_collecting)
            if self.random.random() < 0.08:
                self.process.start(self.mirror)
            self.process.sleep(self.random.random())
        self.lease.release()

    def begin(self):
        self.claim()
        return self.load()

    def claim(self):
        token = f"{self.random.getrandbits(64):016x}"
        self.lease = Lease.acquire(self.store, LEASE_TIMEOUT, self.process, self.process, token)

    def load(self):
        promised = self.model.promised
        base = read_moment(self.store, width=1)
        files = base and read_files(self.store, base, width=1)
        self.state = self.model.check_read(base, files, promised)
        if base:
            self.seen["resumed"] += 1
            self.seen["passed over damage"] += bool(base.dropped)
            if self.lease and not self.is_replaced:
                self.model.check_checkpoints(self.state)
                self.model.in_use[self.lease.driver] = self.state
        return base

    def next_change(self):
        old, draw = self.state or State(), self.random.random
        stamp = f"{self.lease.driver}-{self.commits}"
        state = State(self.state, dict(old.records), dict(old.files), old.checkpoints)
        change = Change({"stamp": stamp.encode()})
        change.records[f"trial/{self.commits % 3}"] = None if draw() < 0.2 else stamp.encode()
        if draw() < 0.2:
            change.records["searcher"] = _SEARCHER + stamp.encode()
        path = f"trial/log{self.random.randrange(2)}"
        log = old.files.get(path, b"")
        offset = len(log) if draw() < 0.8 else self.random.randint(0, len(log))
        change.edits[path] = Edit(offset, self.random.randbytes(self.random.randrange(12)))
        state.files[path] = log[:offset] + change.edits[path].data
        if draw() < 0.6:
            state.checkpoints += (self.upload(f"trial/checkpoint-{stamp}"),)
        if state.checkpoints and draw() < 0.45:
            released = self.random.choice(state.checkpoints)
            change.records[GARBAGE + released] = b""
            state.checkpoints = tuple(each for each in state.checkpoints if each != released)
        for key, value in change.records.items():
            state.records[key] = value
            if value is None or key.startswith(GARBAGE):
                del state.records[key]
        self.model.states[self.lease.driver, self.commits] = self.state = state
        self.model.in_use[self.lease.driver] = state
        self.commits += 1
        return change

    def upload(self, folder):
        for name in CHECKPOINT_FILES:
            self.store.put(f"{folder}/{name}", folder.encode())
        return folder

    def commit(self, change):
        self.writer.commit(change)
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

    def mirror(self):
        """Whatever is held stays readable, however slowly it is copied."""
        try:
            with self.writer.hold(timeout=0) as moment:
                self.process.sleep(self.random.random() * 4)
                for name in moment.chain:
                    self.store.get(name.path)
                files = read_files(self.store, moment, width=1)
                state = self.model.check_read(moment, files, None)
                if not self.is_replaced:
                    self.model.check_checkpoints(state)
                    self.seen["mirrored"] += 1
        except StorageError:
            pass  # A commit was in flight, or the store is away.
        except (FileNotFoundError, DamagedJournalError) as error:
            require(self.is_replaced, f"a held moment lost an object: {error}")

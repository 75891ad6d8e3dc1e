"""One schedule: all that happens to one experiment, decided by one seed.

The lease, the writer, the reader and retry are the product's own. Time, machines and the store
are simulated, and every request is a point at which another task may run or a fault may strike.
"""

import random
from collections import Counter

from tests.simulation.driver import LEASE_TIMEOUT, Driver
from tests.simulation.mishaps import Mishaps, unreliable_packing
from tests.simulation.model import STRAYS, Model, Violation, require
from tests.simulation.store import FAULTS, Connection, Stored, Weather
from tests.simulation.world import Process, World
from tune_durable.errors import DamagedJournalError, StorageError
from tune_durable.journal.cursor import Cursor
from tune_durable.journal.experiment_state import ExperimentState
from tune_durable.journal.reader import VanishedError, read_files
from tune_durable.journal.writer import Compaction
from tune_durable.storage.retry import RetryingStore


class Schedule:
    def __init__(self, seed, driver_class, trace):
        self.random = draw = random.Random(seed)
        self.driver_class = driver_class
        self.world = World(draw, trace)
        self.stored = Stored()
        self.model = Model(self.stored)
        self.seen = Counter()
        # Leaving kinds of fault out lets the others reach states that kills would cut short.
        faults = [fault for fault in FAULTS if draw.random() < (0.3 if "kill" in fault else 0.7)]
        rate = draw.choice([0.02, 0.08, 0.2])
        self.weather = Weather(
            rate, faults or ["freeze"], draw.random() < 0.5, 4 * LEASE_TIMEOUT, self.seen
        )
        self.compaction = Compaction(
            most_commits=draw.randint(1, 4),
            most_at_rest=draw.randint(1, 3),
            least_bytes=draw.choice([0, 1 << 20]),
            segment_bytes=draw.choice([8, 30, 1000]),
            segments_merged=draw.randint(2, 3),
            block_bytes=draw.choice([4, 1000]),
        )

    def run(self):
        for path in STRAYS:
            self.stored.write(path, b"stray")
        start = 0.0
        for _ in range(self.random.randint(2, 3)):
            self.start_driver(self.random.randint(2, 9), start)
            start += self.random.choice([0.1, 6, 12]) * self.random.random()
        self.start_reader(self.random.uniform(0, start + 4))
        self.world.run()
        self.resume_in_calm()
        settled = self.model.head.settled if self.model.head else ()
        stages = (stage for mark, stage in self.model.stages.items() if mark not in settled)
        self.seen.update(f"uploads left {stage}" for stage in stages)

    def connect(self):
        process = Process(self.world, f"host{self.random.randrange(3)}")
        connection = Connection(process, self.stored, self.model, self.weather)
        return process, RetryingStore(connection, clock=process, jitter=self.random)

    def new_driver(self):
        mishaps = Mishaps(self.random, self.random.choice([0, 0.05, 0.2]))
        return self.driver_class(self.connect, self.model, self.compaction, self.seen, mishaps)

    def start_driver(self, steps, delay):
        driver = self.new_driver()
        driver.start(lambda: driver.run(steps), delay)

        # Freezes at random requests seldom outlast a lease, and those that do matter most.
        def freeze():
            driver.process.frozen_until = self.world.now + LEASE_TIMEOUT * self.random.uniform(1, 4)

        if self.random.random() < 0.4:
            self.world.after(delay + self.random.uniform(0, 3), freeze)

    def start_reader(self, delay):
        process, store = self.connect()

        cursor, known, files, stale = Cursor(store, width=1), {}, {}, set()

        def read():
            """It keeps a copy of its own, and reads again only what the cursor names."""
            promised, before = self.model.promised, cursor.state
            try:
                changed = cursor.advance()
                stale.update(changed.files)
                state = cursor.state or ExperimentState()
                known.update({key: state.records.get(key) for key in changed.records})
                fresh = read_files(store, state, stale.__contains__, width=1)
            except (VanishedError, StorageError):
                self.seen["reads to repeat"] += 1
                return
            except DamagedJournalError as error:
                raise Violation(f"a reader found damage: {error}") from error
            while stale:
                files.pop(stale.pop(), None)
            files.update(fresh)
            present = {key: value for key, value in known.items() if value is not None}
            require(present == state.records, "a cursor did not name a record that changed")
            self.model.check_read(cursor.state, files, promised)
            self.seen["reads by cursor" if state is before and changed else "reads"] += 1

        def keep_reading():
            for _ in range(self.random.randint(1, 6)):
                read()
                process.sleep(self.random.random() * 2)

        process.start(keep_reading, delay)

    def resume_in_calm(self):
        """Whatever happened, a newcomer gets the lease and the newest whole state."""
        self.weather.fault_rate = 0
        driver = self.new_driver()
        driver.process.start(driver.begin)
        self.world.run()
        require(driver.state is self.model.head, "the resume is not from the newest whole commit")
        require(all(self.stored.read(path) == b"stray" for path in STRAYS), "a stray file changed")


def run_schedule(seed, driver_class=Driver, trace=None):
    """Counts what happened. Raises AssertionError, with the way to replay, for a broken promise."""
    schedule = Schedule(seed, driver_class, trace)
    try:
        with unreliable_packing():
            schedule.run()
    except (Violation, Exception) as error:
        raise AssertionError(
            f"Seed {seed}: {error}. Replay it with `python -m tests.simulation --replay {seed}`."
        ) from error
    return schedule.seen

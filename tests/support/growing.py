"""Journals that grow as a search does, on a store that counts what they cost."""

import json
import random
from collections import Counter

from tests.support.fakes import MemoryStore
from tests.support.journals import commit, take_over
from tune_durable.journal.moment import Change, Edit


class CountingStore(MemoryStore):
    """Also counts the bytes "sent" and "read", and the entries "listed"."""

    def __init__(self, files=()):
        super().__init__(files)
        self.amounts = Counter()

    def get(self, path):
        return self._counted("read", super().get(path))

    def get_range(self, path, start, size):
        return self._counted("read", super().get(path)[start : start + size])

    def put(self, path, data):
        super().put(path, self._counted("sent", data))

    def list(self, folder="", recursive=False):
        return self._counted("listed", super().list(folder, recursive))

    def cost(self, work):
        self.requests.clear()
        self.amounts.clear()
        work()
        return Counter(self.amounts, requests=self.requests.total())

    def _counted(self, amount, items):
        self.amounts[amount] += len(items)
        return items


class Growing:
    """`trials` trials with a row each. What a trial stores has the entropy of real metrics."""

    def __init__(self, trials, **compaction):
        self.store, self.random = CountingStore(), random.Random(0)
        self.writer, self.trials = take_over(self.store, **compaction), trials
        self.report(*range(trials))

    def report(self, *trials):
        change = Change()
        for trial in trials:
            row = json.dumps([self.random.random() for _ in range(20)]).encode() + b"\n"
            size = self.writer.moment.file_sizes.get(log_of(trial), 0)
            change.records |= {f"trial/{trial}": row, f"pickle/trial/{trial}": row[::-1]}
            change.edits[log_of(trial)] = Edit(size, row)
        commit(self.writer, change)

    def report_in_turn(self, commits):
        """One trial a commit, each time another: no merge of commits saves anything."""
        for number in range(commits):
            self.report(number % self.trials)


def log_of(trial):
    return f"train_{trial:05d}/result.json"

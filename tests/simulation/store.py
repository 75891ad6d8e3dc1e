"""A store in memory, and each process's unreliable connection to it."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tune_durable.storage.base import Entry, Store

FAULTS = (
    "kill before",
    "kill after",
    "kill during",
    "freeze",
    "throttle",
    "lost reply",
    "late",
    "duplicate",
    "torn",
)


class Stored:
    def __init__(self):
        self._folders = defaultdict(dict)

    def names(self, folder):
        return self._folders[folder]

    def read(self, path):
        folder, _, name = path.rpartition("/")
        return self._folders[folder].get(name)

    def write(self, path, data):
        folder, _, name = path.rpartition("/")
        self._folders[folder][name] = data

    def remove(self, path):
        folder, _, name = path.rpartition("/")
        del self._folders[folder][name]


@dataclass
class Weather:
    """How one schedule's store behaves."""

    fault_rate: float
    faults: list
    has_create_if_absent: bool
    longest_freeze: float
    #: How often each fault has struck.
    seen: Counter


class Connection(Store):
    label = "simulated"

    def __init__(self, process, stored, model, weather):
        self._process, self._stored, self._model, self._weather = process, stored, model, weather
        self._world = process.world
        self._random = process.world.random

    def get(self, path):
        data = self._request("get", path, lambda: self._stored.read(path))
        if data is None:
            raise FileNotFoundError(path)
        return data

    def put(self, path, data):
        self._request("put", path, lambda: self._write(path, data), lambda: self._tear(path, data))

    def create(self, path, data):
        if not self._weather.has_create_if_absent:
            return super().create(path, data)

        def if_absent(write):
            return lambda: self._stored.read(path) is None and write(path, data)

        return self._request("create", path, if_absent(self._write), if_absent(self._tear))

    def list(self, folder="", recursive=False):
        def page(after=""):
            sizes = sorted(self._stored.names(folder).items())
            return [Entry(f"{folder}/{name}", len(data)) for name, data in sizes if name > after]

        entries = self._request("list", folder, page)
        if len(entries) > 1 and self._random.random() < 0.15:
            # A long listing comes in pages, and the folder changes between them.
            del entries[self._random.randrange(1, len(entries)) :]
            last = entries[-1].name
            entries += self._request("list on", folder, lambda: page(last))
        return entries

    def delete(self, paths):
        paths = self._random.sample(paths, len(paths))
        self._request(
            "delete", paths, lambda: self._delete(paths), lambda: self._delete(paths[::2])
        )

    def delete_folder(self, folder):
        self.plan_folder_delete(folder)()

    def plan_folder_delete(self, folder):
        paths = [entry.path for entry in self.list(folder)]
        return lambda: self.delete(paths)

    def make_folder(self, folder):
        raise NotImplementedError

    def _request(self, verb, target, effect, partial_effect=None):
        """Only a write has a `partial_effect`."""
        fault = self._draw_fault(is_write=partial_effect is not None)
        if fault == "kill before":
            self._note(verb, target, fault)
            self._process.die()
        if fault == "freeze":
            freeze = self._random.uniform(0, self._weather.longest_freeze)
            self._process.frozen_until = self._world.now + freeze
        self._process.pause(self._random.random() ** 4 * 0.3)
        self._note(verb, target, fault)
        if fault is None or fault == "freeze":
            return effect()
        if fault in ("late", "duplicate"):
            delay = self._random.random() ** 2 * self._weather.longest_freeze
            self._world.after(delay, lambda: (self._note(verb, target, "arrives late"), effect()))
        if fault == "duplicate":
            return effect()
        if fault in ("lost reply", "kill after"):
            effect()
        if fault in ("torn", "kill during"):
            partial_effect()
        if fault.startswith("kill"):
            self._process.die()
        raise OSError("SlowDown") if fault == "throttle" else TimeoutError("no reply")

    def _draw_fault(self, is_write):
        if self._random.random() >= self._weather.fault_rate:
            return None
        fault = self._random.choice(self._weather.faults)
        if not is_write and fault in ("late", "duplicate", "torn", "kill during"):
            return None
        self._weather.seen[fault] += 1
        return fault

    def _write(self, path, data):
        self._model.written(path, data, is_whole=True)
        self._stored.write(path, data)
        return True

    def _tear(self, path, data):
        self._model.written(path, data, is_whole=False)
        self._stored.write(path, data[: self._random.randrange(len(data) or 1)])

    def _delete(self, paths):
        for path in paths:
            if self._stored.read(path) is not None:
                self._model.deleted(path)
                self._stored.remove(path)

    def _note(self, verb, target, fault):
        if trace := self._world.trace:
            who = f"{self._world.now:8.3f} process {self._process.pid()}"
            trace(f"{who} {verb} {target}{f' ({fault})' if fault else ''}")

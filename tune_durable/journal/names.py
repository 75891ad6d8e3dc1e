"""Where the journal's objects lie, and the order that their names give them."""

import re
from typing import NamedTuple

from tune_durable.storage.base import Store

ROOT = "_tune_durable"
JOURNAL = f"{ROOT}/journal"
CLAIMS = f"{ROOT}/claims"
BEATS = f"{ROOT}/beats"

COMMIT, SNAPSHOT, SEGMENT = "commit", "snapshot", "segment"
_OBJECT = re.compile(
    r"(\d{6,12})-([0-9a-f]{16})-(\d{10})-run(\d{1,9})\.(commit|snapshot|segment)", re.ASCII
)


class Driver(NamedTuple):
    """One claim on an experiment. A greater one replaces all lesser ones."""

    epoch: int
    token: str

    def __str__(self) -> str:
        return f"{self.epoch:06d}-{self.token}"


class ObjectName(NamedTuple):
    """Sorts oldest first; a snapshot follows the commit whose moment it repeats."""

    driver: Driver
    sequence: int
    kind: str
    run: int

    def __str__(self) -> str:
        return f"{self.driver}-{self.sequence:010d}-run{self.run}.{self.kind}"

    @property
    def path(self) -> str:
        return f"{JOURNAL}/{self}"

    @classmethod
    def parse(cls, text: str) -> "ObjectName | None":
        if not (match := _OBJECT.fullmatch(text)):
            return None
        name = cls(Driver(int(match[1]), match[2]), int(match[3]), match[5], int(match[4]))
        return name if str(name) == text else None


def list_objects(store: Store) -> dict[ObjectName, int]:
    """The journal's objects with their sizes. Stray files are passed over."""
    return {
        name: entry.size
        for entry in store.list(JOURNAL)
        if not entry.is_folder and (name := ObjectName.parse(entry.name))
    }

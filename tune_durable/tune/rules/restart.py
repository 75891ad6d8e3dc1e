"""A trial that starts again: which of its rows stay, and which of its results are repeats.

Both are decided when its first result has come, since a trainable may keep a state of its own that
Tune knows nothing of. Whatever cannot be proven is kept, and delivered.
"""

import enum
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tune_durable.tune.rules.counters import (
    Row,
    as_text,
    clocks_in,
    column,
    flat,
    gaps_in,
    is_circumstance,
    is_number,
    is_same,
    rises_at_each_step,
    roles_in,
)

_ITERATION = "training_iteration"
_KEYS_COMPARED = 8


class Evidence(enum.Enum):
    """What shows where the trial is."""

    CHECKPOINT = enum.auto()
    COUNTER = enum.auto()
    FIRST_ROW = enum.auto()
    RAY_TRAIN = enum.auto()
    #: It may have gone on, or begun anew. So all is left as plain Ray leaves it.
    NOTHING = enum.auto()


@dataclass(frozen=True)
class History:
    rows: Sequence[Row]
    #: How many steps the scheduler, the searcher and the callbacks have seen.
    delivered: int
    #: How many rows the Tune checkpoint that it starts from covers. None without one.
    at_checkpoint: int | None = None
    #: Steps past `rows` that an earlier restart set aside, and that have not come again.
    repeats: Sequence[Row] = ()
    under_ray_train: bool = False
    #: The seconds that each row took. They show which values are elapsed times.
    durations: Sequence[float] = ()
    #: Where and when the first result was made, under Tune's keys.
    circumstances: Row = field(default_factory=dict)
    #: It has no Tune checkpoint, though it has saved one, or was due to.
    lost_checkpoint: bool = False


@dataclass(frozen=True)
class Restart:
    evidence: Evidence
    #: How many rows stay. The others are set aside.
    kept: int
    #: For each delivered step that will come again, in order: the values that prove it the same.
    repeats: list[Row] = field(default_factory=list)
    #: Steps between the last row and the first result, which never reached a commit.
    missing: int = 0


def decide(history: History, first: Row) -> Restart:
    """`first` holds `training_iteration` only if the trainable counts that itself."""
    steps = _Steps(history, flat(first))
    return (
        steps.repeated_by_counter()
        or steps.repeated_from_checkpoint()
        or steps.repeated_from_first_row()
        or steps.not_repeated()
    )


def repeats_after(repeats: Sequence[Row], result: Row) -> list[Row] | None:
    """The repeats that are still to come after `result`, or None if it is no proven repeat."""
    return list(repeats[1:]) if repeats and _fits(flat(result), repeats[0]) else None


def awaited_rows(repeats: Sequence[Row], set_aside: Sequence[Row], last: Row) -> list[Row]:
    """The rows that `repeats` stand for, after the row `last`. Empty unless all are there."""
    latest_first = [(flat(row), row) for row in reversed(set_aside)]
    by_count: dict[Any, list[tuple[Row, Row]]] = {}
    for each in latest_first:
        by_count.setdefault(as_text(each[1].get(_ITERATION)), []).append(each)
    found: list[Row] = []
    for proof in repeats:
        count = (found[-1] if found else last).get(_ITERATION)
        # A step can have been set aside several times, and a proof can fit several steps.
        likely = by_count.get(as_text(count + 1), []) if is_number(count) else []
        candidates = itertools.chain(likely, latest_first if proof else ())
        row = next((row for values, row in candidates if _fits(values, proof)), None)
        if row is None:
            return []
        found.append(row)
    return found


def iteration_offset(kept: Sequence[Row], missing: int, reported: Any, tunes_next: int) -> Any:
    """What lets `training_iteration` go on from the kept rows, unless the trainable counts it."""
    counts = list(filter(is_number, column(kept, _ITERATION)))
    if not counts or reported != tunes_next:
        return 0
    is_tunes = rises_at_each_step(counts[-2:]) or kept[-1].get("iterations_since_restore") == 1
    return max(counts[-1] + 1 + missing - reported, 0) if is_tunes else 0


def _fits(result: Row, proof: Row) -> bool:
    return all(is_same(result.get(key), value) for key, value in proof.items())


class _Steps:
    """The steps that a trial has done, and how its first new result relates to them."""

    def __init__(self, history: History, first: Row) -> None:
        rows = [flat(row) for row in history.rows]
        # These differ at each attempt, wherever the trial is.
        ignored = clocks_in(rows, history.durations)
        ignored |= {key for key in first if is_circumstance(key, first[key], history.circumstances)}
        ignored |= {_ITERATION} - first.keys()
        self._history = history
        self._first, *self._rows = (
            {key: value for key, value in row.items() if key not in ignored}
            for row in [first, *rows]
        )
        #: Of a step that is set aside, only its proof is left.
        self._steps: list[Row] = [*self._rows, *history.repeats]
        self._roles = roles_in(self._steps)
        self._proofs = self._proofs_by(self._roles.counters)
        counted = [as_text(proof) for proof in self._proofs if self._is_counted(proof)]
        #: If two steps look alike, as folds without a number do, a third may be yet another.
        self._are_distinct = len(set(counted)) == len(counted)

    def repeated_by_counter(self) -> Restart | None:
        if not (self._are_distinct and self._is_counted(self._first)):
            return None
        places = [
            place
            for place, proof in enumerate(self._proofs)
            if self._is_counted(proof) and self._may_repeat(place, proof)
        ]
        if len(places) != 1:
            return None
        [place], start = places, self._history.at_checkpoint or 0
        proofs = self._proofs
        if place != self._history.at_checkpoint and not any(map(self._is_counted, proofs[:place])):
            # A new fold also counts from the start. Only equal measurements tell the two apart.
            if not _fits(self._steps[place], self._first) and place < len(self._rows):
                return None
            proofs = self._proofs_of_fresh_start(place)
        if place < start:  # It ignores its checkpoint, whose rows stay. So it is heard again.
            return Restart(Evidence.COUNTER, start)
        kept = min(place, len(self._rows))
        return Restart(Evidence.COUNTER, kept, self._delivered(proofs, place), place - kept)

    def repeated_from_checkpoint(self) -> Restart | None:
        if (start := self._history.at_checkpoint) is None:
            return None
        proofs = self._proofs_by([*self._roles.strides, *self._roles.labels])
        if start < len(proofs) and not self._may_repeat(start, proofs[start]):
            return None
        if start < len(self._rows) and (self._counts_differ(start) or self._may_be_new_fold(start)):
            return None
        return Restart(Evidence.CHECKPOINT, start, self._delivered(proofs, start))

    def repeated_from_first_row(self) -> Restart | None:
        rows, first = self._rows, self._first
        if not rows or self._history.at_checkpoint is not None:
            return None
        if not (_fits(rows[0], first) and _fits(first, self._proofs[0])):
            return None
        if self._roles.counters and not self._is_counted(first):
            return None  # A baseline, which it may report at each start wherever it then goes on.
        # A value on a plateau, or a small whole number, comes again by chance.
        telling = [
            key
            for key, value in first.items()
            if is_number(value) and value % 1
            if (later := column(self._steps[1:], key)) and value not in later
        ]
        # A trial that relies on Tune's checkpoints has nowhere else to go on from.
        if not (telling or self._history.lost_checkpoint):
            return None
        scalars = [key for key, value in first.items() if isinstance(value, int | float | str)]
        keys = list(dict.fromkeys([*telling[:1], *scalars]))[:_KEYS_COMPARED]
        return Restart(Evidence.FIRST_ROW, 0, self._delivered(self._proofs_by(keys), 0))

    def not_repeated(self) -> Restart:
        rows, counters = self._rows, self._roles.counters
        if any(map(self._goes_on, counters)):
            return Restart(Evidence.COUNTER, len(rows), missing=self._missing())
        if self._history.under_ray_train:
            return Restart(Evidence.RAY_TRAIN, len(rows))
        if rows and self._is_counted(rows[0]) and not self._is_counted(self._first):
            return Restart(Evidence.COUNTER, len(rows))  # It has left its counted steps behind.
        return Restart(Evidence.NOTHING, len(rows))

    def _proofs_by(self, keys: Collection[str]) -> list[Row]:
        """For each step: its values of these keys and the steady ones, None where it lacks one."""
        proofs: list[Row] = []
        for row in self._rows:
            proof = {key: row.get(key) for key in keys}
            for key in self._roles.steady:
                # Proofs are pickled at each commit, and an object that they share only once.
                before = proofs[-1].get(key) if proofs else None
                proof[key] = before if before == row.get(key) else row.get(key)
            proofs.append(proof)
        return [*proofs, *self._history.repeats]

    def _delivered(self, proofs: list[Row], start: int) -> list[Row]:
        delivered = self._history.delivered
        if self._history.at_checkpoint is not None:  # Format 1 stored only their number.
            proofs = proofs + [{}] * (delivered - len(proofs))
        return proofs[start:delivered]

    def _is_counted(self, row: Row) -> bool:
        return any(row.get(key) is not None for key in self._roles.counters)

    def _may_repeat(self, place: int, proof: Row) -> bool:
        if not _fits(self._first, proof):
            return False
        if place >= len(self._rows) or not any(self._rows):
            return True
        # A new phase may show only in the names of its metrics.
        return all(any(key in row for row in self._rows) for key in self._first)

    def _proofs_of_fresh_start(self, place: int) -> list[Row]:
        """Folds may begin alike. So measurements are compared until they have changed alike."""
        first, known = self._first, {*self._roles.counters, *self._roles.steady}
        keys = [key for key in first if key not in known and is_number(first[key])]
        proofs = list(self._proofs)
        for index, row in enumerate(self._rows[place:], place):
            measured = {key: row.get(key) for key in keys[:_KEYS_COMPARED]}
            proofs[index] = {**proofs[index], **measured}
            if not _fits(first, measured):
                break
        return proofs

    def _counts_differ(self, place: int) -> bool:
        """Whether at least half of the uneven counts are nearer to another step than to this one.

        Such a count, as that of an agent's moves, comes out a little differently each time.
        """
        verdicts = []
        for key in self._roles.uneven:
            now, old = self._first.get(key), self._rows[place].get(key)
            if is_number(now):
                counts = column(self._steps, key)
                gap = min(gaps_in(counts))
                following = counts[-1] + (gap if counts[-1] >= counts[0] else -gap)
                nearest = min(abs(now - each) for each in {*counts, following} - {old})
                verdicts.append(old is None or nearest <= abs(now - old))
        return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)

    def _may_be_new_fold(self, place: int) -> bool:
        """Whether a fold that its rows do not name began here, and another is due by now."""
        if self._proofs[place] not in self._proofs[:place] or _fits(self._rows[place], self._first):
            return False
        before, then, last = (
            [self._steps[each].get(key) for key in self._roles.counters]
            for each in (place - 1, place, -1)
        )
        return then != before == last

    def _has_passed(self, counter: str) -> bool:
        now, counts = self._first.get(counter), column(self._rows, counter)
        return bool(counts) and is_number(now) and now > counts[-1]

    def _goes_on(self, counter: str) -> bool:
        roles = self._roles
        if not self._has_passed(counter):
            return False
        if self._history.at_checkpoint is not None and counter not in roles.strides:
            return False
        counts = column(self._rows, counter)
        if counter in roles.named:
            if counts == sorted(counts):
                return True
        elif not self._are_distinct:
            return False
        # A count of attempts rises too, but only at a start: it was steady until then.
        last = self._rows[-1]
        return (counter not in roles.steady and rises_at_each_step(counts)) or _fits(
            self._first, {key: last[key] for key in roles.steady if key in last}
        )

    def _missing(self) -> int:
        """By the counters that rose at each row. The least, since the count of steps follows it."""
        gaps = []
        for key, stride in self._roles.strides.items():
            counts = column(self._rows, key)
            is_even = len(counts) == len(self._rows) and rises_at_each_step(counts)
            if is_even and self._has_passed(key):
                steps, rest = divmod(self._first[key] - counts[-1], stride)
                gaps.append(0 if rest else int(steps) - 1)
        return min(gaps, default=0)

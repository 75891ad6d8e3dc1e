"""A trial that starts again: which of its rows stay, and which of its results are repeats.

Both are decided when its first result has come, since a trainable may keep a state of its own that
Tune knows nothing of. Whatever cannot be proven is kept, and delivered.
"""

import enum
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: What the trainable itself reported in one step, as JSON holds it.
Row = Mapping[str, Any]
Counter = tuple[str, ...]

COUNTERS = ("epoch", "step", "global_step", "training_iteration")
_KEYS_COMPARED = 8


class Evidence(enum.Enum):
    """What shows where the trial is."""

    CHECKPOINT = enum.auto()
    COUNTER = enum.auto()
    FIRST_ROW = enum.auto()
    RAY_TRAIN = enum.auto()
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
    rows, start = history.rows, history.at_checkpoint
    if counter := _best_counter(rows, first):
        restart = _by_counter(history, counter, first)
        # A checkpoint is overruled only by a counter that moves like clockwork.
        if start is None or _steps_ahead(rows, counter, first) is not None:
            return restart
    if start is not None:
        return Restart(Evidence.CHECKPOINT, start, [{}] * (history.delivered - start))
    if rows and first and _as_text(first) == _as_text({key: rows[0].get(key) for key in first}):
        # One equal row may be chance, so each later result must equal its own.
        keys = [key for key, value in first.items() if isinstance(value, int | float | str)]
        proofs = [_proof(row, tuple(keys[:_KEYS_COMPARED])) for row in rows[: history.delivered]]
        return Restart(Evidence.FIRST_ROW, 0, [*proofs, *history.repeats])
    if history.under_ray_train:
        return Restart(Evidence.RAY_TRAIN, len(rows))
    if rows and any(name in rows[0] and name not in first for name in COUNTERS[:-1]):
        return Restart(Evidence.COUNTER, len(rows))  # It has left its counted steps behind.
    return Restart(Evidence.NOTHING, 0)


def repeats_after(repeats: Sequence[Row], result: Row) -> list[Row] | None:
    """The repeats that are still to come after `result`, or None if it is no proven repeat."""
    for index, proof in enumerate(repeats):
        may_skip_to_it = proof and proof.keys() <= set(COUNTERS)
        if (may_skip_to_it or not index) and all(result.get(key) == proof[key] for key in proof):
            return list(repeats[index + 1 :])
    return None


def iteration_offset(kept: Sequence[Row], missing: int, reported: Any, tunes_next: int) -> Any:
    """What lets `training_iteration` go on from the kept rows, unless the trainable counts it."""
    counts = _positions(kept, COUNTERS[-1:])
    is_tunes = reported == tunes_next and _rises_at_each_step(counts[-2:])
    return max(counts[-1][0] + 1 + missing - reported, 0) if counts and is_tunes else 0


def _as_text(row: Row) -> str:
    return json.dumps(row, sort_keys=True)  # As text, NaN equals NaN.


def _by_counter(history: History, counter: Counter, first: Row) -> Restart:
    rows, now = history.rows, _position(first, counter)
    redone = (n for n, row in enumerate(rows) if _position(row, counter) >= now)
    kept = max(next(redone, len(rows)), history.at_checkpoint or 0)
    repeats: list[Row] = []
    if _rises_at_each_step(_positions(rows, counter)):
        repeats += [_proof(row, counter) for row in rows[kept : history.delivered]]
        repeats += history.repeats
        if history.at_checkpoint is not None:  # Format 1 stored only their number.
            repeats += [{}] * (history.delivered - kept - len(repeats))
    ahead = _steps_ahead(rows, counter, first) or 0
    return Restart(Evidence.COUNTER, kept, repeats, max(ahead - 1, 0))


def _best_counter(rows: Sequence[Row], first: Row) -> Counter | None:
    """One that rose at each step; or else one that rose and never fell, as an epoch can."""
    candidates = {counter: _positions(rows, counter) for counter in _counters_of(first)}
    for rises in _rises_at_each_step, _never_falls:
        for counter, positions in candidates.items():
            if positions and rises(positions):
                return counter
    return None


def _counters_of(result: Row) -> Iterator[Counter]:
    names = tuple(name for name in COUNTERS if _position(result, (name,)))
    if names:
        yield names  # A step may begin anew with each epoch, so all must agree where they can.
    yield from ((name,) for name in names)


def _position(row: Row, counter: Counter) -> tuple[float, ...]:
    """Empty if the row lacks the counter."""
    values = tuple(row.get(name, math.nan) for name in counter)
    are_numbers = all(type(each) in (int, float) and abs(each) < math.inf for each in values)
    return values if are_numbers else ()


def _positions(rows: Sequence[Row], counter: Counter) -> list[tuple[float, ...]]:
    return [position for row in rows if (position := _position(row, counter))]


def _rises_at_each_step(positions: Sequence[tuple[float, ...]]) -> bool:
    return all(earlier < later for earlier, later in itertools.pairwise(positions))


def _never_falls(positions: Sequence[tuple[float, ...]]) -> bool:
    return list(positions) == sorted(positions) and positions[0] < positions[-1]


def _proof(row: Row, counter: Counter) -> Row:
    return {
        name: row[name] for name in counter if name in row and row[name] == row[name]
    }  # No NaN.


def _steps_ahead(rows: Sequence[Row], counter: Counter, first: Row) -> int | None:
    """How many steps `first` lies past the last row, by a count whose stride is always the same."""
    for name in counter:
        values = [position[0] for position in _positions(rows, (name,))]
        strides = {later - earlier for earlier, later in itertools.pairwise(values)}
        if len(values) == len(rows) and len(strides) == 1 and min(strides) > 0:
            steps, rest = divmod(first[name] - values[-1], strides.pop())
            return None if rest else int(steps)
    return None

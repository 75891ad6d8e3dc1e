"""Finds the differences between the outcomes of a script that are not allowed."""

import copy
import json

from tests.differential.allowed import AFTER_KILL, ALLOWED, ALWAYS, FROM_PLAIN, Pair
from tests.differential.stage import KILLED, OURS, PLAIN


def differences(script, outcomes):
    """One paragraph for each."""
    if failed := [
        f"{side} failed: {log}" for side, log in outcomes.items() if isinstance(log, str)
    ]:
        return failed
    return [
        *_between(script, outcomes, PLAIN, OURS, FROM_PLAIN),
        *_between(script, outcomes, OURS, KILLED, AFTER_KILL),
    ]


def _between(script, outcomes, reference, side, heading):
    expected, actual = copy.deepcopy([outcomes[reference], outcomes[side]])
    if not len(expected) == len(actual) == script.trials:
        yield f"Trials: {script.trials} due, {reference} has {len(expected)}, {side} {len(actual)}."
        return
    for trial in range(script.trials):
        pair = Pair(script, trial, expected[trial], actual[trial])
        for (scope, _), allowance in ALLOWED.items():
            if scope in (ALWAYS, heading):
                allowance(pair)
        for aspect in pair.expected:
            if _text(pair.expected[aspect]) != _text(pair.actual[aspect]):
                right, found = _telling_parts(pair.expected[aspect], pair.actual[aspect])
                yield (
                    f"Trial {trial}, {aspect}:\n"
                    f"    going by {reference}: {_text(right)}\n"
                    f"    {side:>{len(reference) + 9}}: {_text(found)}"
                )


def _text(value):
    """What is compared: as text NaN equals itself, and 1 differs from 1.0 and from True."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _telling_parts(one, other):
    """Leaves out what the two have in common, but for the scores that name the rows."""
    if isinstance(one, dict) and isinstance(other, dict):
        same = {k for k in one.keys() & other.keys() if _text(one[k]) == _text(other[k])}
        same.discard("score")
        return [{k: v for k, v in each.items() if k not in same} for each in (one, other)]
    if isinstance(one, list) and all(isinstance(e, dict) and "score" in e for e in one + other):
        scores = [[row["score"] for row in rows] for rows in (one, other)]
        if scores[0] != scores[1]:
            return scores
        return next(
            _telling_parts(a, b) for a, b in zip(one, other, strict=True) if _text(a) != _text(b)
        )
    return one, other

"""Compares the outcomes of a file's two sides."""

import re
from collections import Counter
from pathlib import PurePosixPath

from tests.regression.explained import EXPLAINED

_COLUMNS = {
    "both": "pass on both sides",
    "durable": "pass with the package and not run without",
    "only with": "pass only with it",
    "neither": "fail on both sides",
    "skipped": "skipped",
    "explained": "explained differences",
    "unexplained": "unexplained differences",
    "unknown": "without a verdict",
    "experiments": "experiments through the journal",
}


def reason_for(file, test, detail):
    name = f"{PurePosixPath(file).name}::{test}"
    known = EXPLAINED.get(name) or EXPLAINED.get(name.partition("[")[0])
    return known.reason if known and re.search(known.sign, detail) else None


def verdict(test, plain, durable, reason):
    """Each side is passed, failed, skipped, unfinished, or None if the test has not run there."""
    if durable == "passed":
        return {"passed": "both", None: "durable"}.get(plain, "only with")
    if plain == "passed":
        return "explained" if durable == "failed" and reason else "unexplained"
    if durable == "skipped" and plain in (None, "skipped"):
        return "skipped"
    # A file that does not even load has compared nothing.
    return "neither" if plain == durable == "failed" and test != "(collection)" else "unknown"


def compare(file, plain, durable):
    """Returns the lines to print, and the counts."""
    lines, counts = [], Counter(experiments=durable["experiments"])
    for test in {**plain["tests"], **durable["tests"]} or ["(collection)"]:
        without, with_us = (side["tests"].get(test, {}).get("outcome") for side in (plain, durable))
        reason = reason_for(file, test, durable["tests"].get(test, {}).get("detail", ""))
        counts[kind := verdict(test, without, with_us, reason)] += 1
        if kind == "explained":
            lines.append(f"  passes only without: {test}. {reason}")
        elif kind == "unexplained":
            lines.append(f"  passes only without, UNEXPLAINED: {test}")
        elif kind == "unknown":
            lines.append(f"  NO VERDICT: {test} (without: {without}, with: {with_us})")
    return [f"{file}: {summary(counts)}", *lines], counts


def summary(counts):
    tests = counts.total() - counts["experiments"]
    shown = [key for key in _COLUMNS if counts[key] or key in ("unexplained", "experiments")]
    return ", ".join([f"{tests} tests", *(f"{counts[key]} {_COLUMNS[key]}" for key in shown)])


def is_good(counts):
    """With no experiment through the journal, the two sides were the same side."""
    return counts["experiments"] > 0 and not (counts["unexplained"] or counts["unknown"])

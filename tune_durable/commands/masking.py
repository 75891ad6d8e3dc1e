"""Configs and results as they may be shown or mailed."""

import functools
import math
from typing import Any

from tune_durable.storage.credentials import redact


def masked(value: Any) -> Any:
    """A config may name its data by a URI that has credentials in it."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: masked(each) for key, each in value.items()}
    return [masked(each) for each in value] if isinstance(value, list) else value


def masked_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same for many flat rows, in place. They repeat a few texts, so each is masked once."""
    once = functools.cache(redact)
    for row in rows:
        for key, value in row.items():
            if type(value) is str:
                row[key] = once(value)
            elif type(value) is list:
                row[key] = masked(value)
    return rows


def finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinities: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    return [finite(each) for each in value] if isinstance(value, list | tuple) else value

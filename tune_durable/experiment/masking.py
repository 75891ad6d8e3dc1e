"""Configs and results as they may be shown or mailed."""

import functools
import math
import re
from typing import Any

from tune_durable.storage.credentials import redact

# Configs often carry the key of a service that the trainable logs to.
_SECRET_NAME = re.compile(r"(api|access|account|secret|private)[_-]?key|secret$|passw", re.I)
_TOKEN_NAME = re.compile(r"token$", re.I)
#: Tells an access token from a tokenizer's `eos_token`.
_TOKEN = re.compile(r"[\w+/=.-]{16,}")


def masked(value: Any, name: str = "") -> Any:
    """Without the credentials in URIs, and without text that its key calls a secret."""
    if isinstance(value, str):
        key = name.rpartition("/")[2]  # So that a flat row is masked as the nested one is.
        is_token = _TOKEN_NAME.search(key) and _TOKEN.fullmatch(value)
        return "***" if is_token or _SECRET_NAME.search(key) else redact(value)
    if isinstance(value, dict):
        return {key: masked(each, key) for key, each in value.items()}
    return [masked(each, name) for each in value] if isinstance(value, list) else value


def masked_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same for many flat rows, in place. They repeat a few texts, so each is masked once."""
    once = functools.cache(masked)
    for row in rows:
        for key, value in row.items():
            if type(value) is str:
                row[key] = once(value, key)
            elif type(value) is list:
                row[key] = masked(value, key)
    return rows


def finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinities: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    return [finite(each) for each in value] if isinstance(value, list | tuple) else value

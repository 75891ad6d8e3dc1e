"""Configs and results as they may be shown or mailed."""

import math
from collections.abc import Mapping
from typing import Any

from tune_durable.storage.credentials import redact


def masked(value: Any) -> Any:
    """A config may name its data by a URI that has credentials in it."""
    if isinstance(value, Mapping):
        return {key: masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [masked(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinities: they become null."""
    if isinstance(value, Mapping):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

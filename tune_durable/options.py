"""Reads options as people give them: in code, or as text from a flag or a variable."""

import math
from datetime import timedelta
from typing import Any

from tune_durable.errors import OptionError

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def seconds(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not least <= number <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise OptionError(f"{name} must be a number of seconds, {bounds}; got {value!r}.")
    return number


def count(name: str, value: Any) -> int:
    text = str(value).strip().removesuffix(".0")
    if not (text.isdecimal() and int(text) >= 1):
        raise OptionError(f"{name} must be a whole number, at least 1; got {value!r}.")
    return int(text)


def flag(name: str, value: Any) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise OptionError(f"{name} must be True or False; got {value!r}.")
    return truth


def choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if (chosen := str(value).strip().lower()) not in allowed:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
    return chosen

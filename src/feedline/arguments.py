"""Checks on users' arguments, made where a pipeline is built rather than where it runs."""

import operator
import re
from collections.abc import Collection
from typing import Any

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def byte_count(name: str, value: int | str) -> int:
    """A number of bytes, or text such as "500MB" or "2 GiB"."""
    if not isinstance(value, str):
        return whole_number(name, value, 1)
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(i?)b?", value.strip().lower())
    if not match:
        raise ValueError(f'{name} must be a number of bytes or a size such as "2GB", not {value!r}.')
    return whole_number(name, int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]), 1)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 1)

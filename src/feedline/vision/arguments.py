"""Checks on LoadImage's arguments. Each returns the value in one plain, hashable form."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from feedline.vision.geometry import Size


def is_length(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def checked_size(size: Any) -> Size:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(is_length, sides)):
        raise ValueError(f"size must be a positive int or (height, width), not {size!r}.")
    return int(sides[0]), int(sides[1])


def checked_range(name: str, bounds: Any) -> tuple[float, ...]:
    values = _finite_floats(bounds)
    if len(values) != 2 or not 0 <= values[0] <= values[1] or values[1] == 0:
        raise ValueError(f"{name} must be (low, high) with 0 <= low <= high and high > 0, not {bounds!r}.")
    return values


def checked_channels(name: str, channels: Any) -> tuple[float, ...]:
    values = _finite_floats(channels)
    if len(values) not in (1, 3):
        raise ValueError(f"{name} must be one number, or three for red, green and blue, not {channels!r}.")
    if max(values) > 1:
        raise ValueError(f"{name}={channels!r} is over 1. Pixels are on the 0..1 scale: divide it by 255.")
    return values * (3 // len(values))


def checked_dtype(dtype: Any) -> str:
    try:
        name: str = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in ("uint8", "float32", "float16"):
        raise ValueError(f"dtype must be 'uint8', 'float32' or 'float16', not {dtype!r}.")
    return name


def _finite_floats(numbers: Any) -> tuple[float, ...]:
    """The numbers as a flat tuple, which is empty if they are anything else."""
    try:
        values = tuple(np.asarray(numbers, float).ravel().tolist())
    except TypeError, ValueError:
        return ()
    return values if all(map(math.isfinite, values)) else ()

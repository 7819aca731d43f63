"""Arithmetic on ranges, which may be longer or reach further than 64 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import Indices

_SAFE = 2**62


def length_of(numbers: range) -> int:
    """`len`, without its limit of 2**63."""
    return max(0, -((numbers.start - numbers.stop) // numbers.step))


def look_up(numbers: range, indices: NDArray[Any]) -> NDArray[Any]:
    """`numbers[indices]`: int64 where that holds them, else Python's own integers."""
    if max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) < _SAFE:
        return indices.astype(np.int64, copy=False) * numbers.step + numbers.start
    return index_array([numbers[index] for index in indices.tolist()])


def index_array(numbers: list[int]) -> NDArray[Any]:
    return np.array(numbers, np.int64 if all(abs(number) < _SAFE for number in numbers) else object)


def spread(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """All the members of the runs that have these starts and sizes, and the runs' bounds among them."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=bounds[1:])
    return (starts - bounds[:-1]).repeat(sizes) + np.arange(bounds[-1]), bounds

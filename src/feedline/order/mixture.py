"""Which input each place of a mix takes from."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Words, combine

_SMALLEST_BLOCK = 16
_LARGEST_BLOCK = 256
_FOR_EVER = 2**61


def whole_weights(weights: Sequence[float]) -> list[int]:
    """The smallest whole numbers in the same ratios. 0.7 and 0.3 are 7 and 3, as they were meant."""
    exact = [Fraction(float(weight)) for weight in weights]
    largest = max(exact)
    near = [(weight / largest).limit_denominator(10**4) for weight in exact]
    scale = math.lcm(*(ratio.denominator for ratio in near))
    if scale <= 10**9 and all(math.isclose(n, e / largest, rel_tol=1e-9) for n, e in zip(near, exact, strict=True)):
        return [int(ratio * scale) for ratio in near]
    return [math.ceil(weight / largest * 10**12) for weight in exact]


@dataclass(frozen=True)
class Mixture:
    """Deals places to inputs as evenly as whole numbers allow, then shuffles the deal within each block."""

    weights: tuple[int, ...]

    @cached_property
    def block(self) -> int:
        period = sum(self.weights) // math.gcd(*self.weights)
        return _LARGEST_BLOCK if period > _LARGEST_BLOCK else period * -(-_SMALLEST_BLOCK // period)

    def shares(self, places: Any) -> list[Any]:
        """How many of the first `places` (an int, or an array of Python ints) each input gets. None ever falls."""
        shares, rest = [], sum(self.weights)
        for weight in self.weights:
            shares.append((2 * weight * places + rest) // (2 * rest) if weight else places * 0)
            places, rest = places - shares[-1], rest - weight
        return shares

    def reach(self, supply: Sequence[int | None], low: int = 0, high: int = _FOR_EVER) -> int:
        """The most places, from `low` up to `high`, that inputs with this many elements can fill."""
        return low + bisect_right(range(low + 1, high + 1), False, key=lambda n: bool(self.lacking(supply, n)))

    def lacking(self, supply: Sequence[int | None], places: int) -> list[int]:
        pairs = enumerate(zip(self.shares(places), supply, strict=True))
        return [number for number, (share, have) in pairs if have is not None and share > have]

    def deal(self, blocks: Indices, stop: int | None, keys: Words) -> tuple[Indices, Indices]:
        """For each block, a row of the input at each place, and how many each input had been dealt before it.

        Places from `stop` on get the number of inputs as theirs.
        """
        starts = blocks.astype(object) * self.block
        ends = starts + self.block if stop is None else np.minimum(starts + self.block, stop)
        before, after = (np.array(self.shares(edge), np.int64).T for edge in (starts, ends))
        counts = np.column_stack([after - before, self.block - (after - before).sum(axis=1)])
        numbers = np.tile(np.arange(counts.shape[1]), len(blocks))
        dealt = numbers.repeat(counts.ravel()).reshape(-1, self.block)
        draws = combine(combine(keys, blocks.astype(np.uint64))[:, None], np.arange(self.block, dtype=np.uint64))
        # The input rides in the low bits, so that one sort shuffles each block; unused places sort last.
        tagged = (draws >> 25 << 24) | dealt.astype(np.uint64)
        tagged[dealt == len(self.weights)] |= np.uint64(1 << 63)
        tagged.sort(axis=1)
        return (tagged & 0xFFFFFF).view(np.int64), before

    def look_up(self, places: Indices, stop: int | None, key: Words) -> tuple[Indices, Indices]:
        """The input at each of `places`, and how many of its elements came before."""
        blocks, columns = np.divmod(places, self.block)
        rows = np.arange(len(places))
        if isinstance(key, int):
            blocks, rows = np.unique(blocks, return_inverse=True)
        owners, before = self.deal(blocks, stop, key)
        chosen = owners[rows, columns]
        earlier = (owners[rows] == chosen[:, None]) & (np.arange(self.block) < columns[:, None])
        return chosen, before[rows, chosen] + earlier.sum(axis=1)


def virtual_times(sizes: Indices, spent: int, weight: int, key: int) -> Any:
    """When each element of one input is due, in a mix by size: at a hashed point of its own stretch of time."""
    starts = spent + sizes.cumsum() - sizes
    return (starts + sizes * ((combine(key, starts.astype(np.uint64)) >> 44) / 2**20)) / weight

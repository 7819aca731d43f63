"""Seeded permutations of any length, computed index by index in constant memory."""

import numpy as np

from feedline.order.seeds import GOLDEN, MASK, Indices, Words, combine

LONGEST = 2**62
_SORTED_UP_TO = 256  # a Feistel network on so few values is measurably uneven
_DOUBLE_ROUNDS = 4
_FASTER_AS_INTS = 6


def permute(indices: Indices, length: int, key: Words) -> Indices:
    """Where `indices` go in the permutation of `range(length)` that `key` picks."""
    if length <= _SORTED_UP_TO:
        return _by_sorting(indices, length, key)
    if len(indices) <= _FASTER_AS_INTS and isinstance(key, int):
        return np.array([_permute_one(index, length, key) for index in indices.tolist()], np.int64)
    places = _feistel(indices.astype(np.uint64), length, key)
    # The network permutes a slightly larger range; going round again until inside keeps it a bijection.
    while len(outside := np.flatnonzero(places >= length)):
        places[outside] = _feistel(places[outside], length, key if isinstance(key, int) else key[outside])
    return np.asarray(places).view(np.int64)


def _by_sorting(indices: Indices, length: int, key: Words) -> Indices:
    everything = np.arange(length, dtype=np.uint64)
    if isinstance(key, int):
        return np.asarray(np.argsort(combine(key, everything))[indices])
    keys, rows = np.unique(key, return_inverse=True)
    return np.asarray(np.argsort(combine(keys[:, None], everything))[rows, indices])


def _permute_one(index: int, length: int, key: int) -> int:
    while (index := _feistel(index, length, key)) >= length:
        pass
    return index


def _feistel(values: Words, length: int, key: Words) -> Words:
    """Shifts the rows, then the columns, of a near-square grid that just covers `length`."""
    bits = length.bit_length() // 2
    rows = -(-length >> bits)
    row, column = values >> bits, values & ((1 << bits) - 1)
    for _ in range(_DOUBLE_ROUNDS):
        key = (key + GOLDEN) & MASK
        column = (column + (_round(row, key) >> (64 - bits))) & ((1 << bits) - 1)
        key = (key + GOLDEN) & MASK
        row = row + ((_round(column, key) >> 32) * rows >> 32)
        row -= row // rows * rows  # NumPy divides by a constant much faster than it takes a remainder
    return (row << bits) | column


def _round(half: Words, key: Words) -> Words:
    mixed = ((half ^ key) * 0xBF58476D1CE4E5B9) & MASK
    return ((mixed ^ (mixed >> 32)) * 0x94D049BB133111EB) & MASK

"""A shuffle that reads little at a time: whole blocks move, and then rows within a window."""

import numpy as np

from feedline.order.permutation import permute
from feedline.order.seeds import Indices, combine

_BLOCKS_IN_A_WINDOW = 8


def permute_locally(indices: Indices, length: int, window: int, blocks: Indices | None, key: int) -> Indices:
    """`blocks` are the bounds of the data's own blocks, such as files. Without any, even ones are made up."""
    numbers, places = np.divmod(indices, window)
    keys = combine(combine(key, 0), numbers.astype(np.uint64))
    last = numbers == length // window
    for which, size in ((~last, window), (last, length % window)):
        if which.any():
            places[which] = permute(places[which], size, keys[which])
    places += numbers * window
    if blocks is None:
        return _in_even_blocks(places, length, max(1, window // _BLOCKS_IN_A_WINDOW), combine(key, 1))
    order = permute(np.arange(len(blocks) - 1), len(blocks) - 1, combine(key, 1))
    ends = np.diff(blocks)[order].cumsum()
    slots = ends.searchsorted(places, "right")
    return np.asarray(blocks[order[slots] + 1] - (ends[slots] - places))


def _in_even_blocks(places: Indices, length: int, size: int, key: int) -> Indices:
    whole, short = divmod(length, size)
    gap = key % (whole + 1) * size  # where the last, short block goes
    result = places - gap + whole * size
    elsewhere = (places < gap) | (places >= gap + short)
    slots, offsets = np.divmod(np.where(places < gap, places, places - short)[elsewhere], size)
    result[elsewhere] = permute(slots, whole, key) * size + offsets
    return result

"""Streaming a format that has a directory of its records, and so is read by number."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from feedline.errors import StorageError
from feedline.storage import Block, File, Index, IndexedFormat
from feedline.storage.cache import cached_index
from feedline.storage.compression import split_compression
from feedline.storage.ranges import Integers

_BLOCK_BYTES = 1 << 20
_REMOTE_BLOCK_BYTES = 1 << 23  # Each block waits for a request.
_RECORD_OVERHEAD = 256


def weight_before(sizes: Integers, counts: Integers) -> Integers:
    """For groups of `counts` records that are read together: the bytes in memory before each record's group."""
    weights: Integers = np.minimum(sizes, _REMOTE_BLOCK_BYTES) + counts * _RECORD_OVERHEAD
    return np.repeat(weights.cumsum() - weights, counts)


def scan_by_number(format: IndexedFormat, file: File, first: int) -> Iterator[Block]:
    """A position is a record's number. The index must have `weight_before` as its table "before"."""
    if split_compression(file.name)[1]:
        raise ValueError(f"{file.path} is compressed as a whole, and {type(format).__name__} must seek. Decompress it.")
    _, index = cached_index((file,), f"{type(format).__module__}.{format!r}", format.index)
    before, budget = index.tables["before"], _BLOCK_BYTES if file.is_local else _REMOTE_BLOCK_BYTES
    while first < len(before):
        end = int(before.searchsorted(before[first] + budget))
        yield from _blocks(format, index, np.arange(first, end))
        first = end


def _blocks(format: IndexedFormat, index: Index, records: Integers) -> Iterator[Block]:
    """After a fault it goes one by one, to give the records before the bad one."""
    try:
        samples = format.read(index, records)
    except StorageError:
        if len(records) == 1:
            raise
        for record in records.reshape(-1, 1):
            yield from _blocks(format, index, record)
    else:
        yield Block(samples, (records + 1).tolist(), partial(_name, format, index, records))


def _name(format: IndexedFormat, index: Index, records: Integers, number: int) -> str:
    return format.name(index, int(records[number]))

"""Reading many byte ranges with few system calls."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.storage.paths import File

Integers: TypeAlias = NDArray[np.int64]

_MAX_GAP = 8192  # Reading this much in vain costs about as much as one more call.
_SPAN_BITS = 17  # Merged reads stay near 128 kB, which the allocator reuses and the CPU's cache holds.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_ranges(files: Sequence[File], numbers: Integers, offsets: Integers, sizes: Integers) -> list[bytes]:
    """Reads `sizes[i]` bytes at `offsets[i]` of `files[numbers[i]]`, where `numbers` is sorted.

    Ranges that follow each other closely share one read.
    """
    if not len(offsets):
        return []
    ends = offsets + sizes
    gaps = offsets[1:] - ends[:-1]
    regions = offsets >> _SPAN_BITS
    apart = (numbers[1:] != numbers[:-1]) | (gaps < 0) | (gaps > _MAX_GAP) | (regions[1:] != regions[:-1])
    bounds = np.flatnonzero(np.concatenate(([True], apart, [True])))
    firsts, counts = bounds[:-1], bounds[1:] - bounds[:-1]
    span_offsets = offsets[firsts]
    span_sizes = ends[bounds[1:] - 1] - span_offsets
    spans = _read_spans(files, numbers[firsts].tolist(), span_offsets.tolist(), span_sizes.tolist())
    starts = offsets - span_offsets.repeat(counts)
    span_of_each = chain.from_iterable(map(repeat, spans, counts.tolist()))
    # `strict` also runs `spans` to its end, where the last file is checked and closed.
    cuts = zip(span_of_each, starts.tolist(), (starts + sizes).tolist(), strict=True)
    return [span[start:end] for span, start, end in cuts]


def _read_spans(
    files: Sequence[File], numbers: list[int], offsets: list[int], sizes: list[int]
) -> Iterator[bytes]:
    read_at = getattr(os, "pread", _seek_and_read)
    first = 0
    while first < len(numbers):
        last = bisect_right(numbers, numbers[first], first)
        file = files[numbers[first]]
        try:
            descriptor = os.open(file.path, _READ_FLAGS)
            try:
                for place in range(first, last):
                    size = sizes[place]
                    span = read_at(descriptor, size, offsets[place])
                    if len(span) < size:  # One call gives 2 GB at most, and less on some file systems.
                        span = _seek_and_read(descriptor, size, offsets[place])
                    yield span
            finally:
                os.close(descriptor)
        except OSError as error:
            file.check_unchanged()
            raise file.unreadable(error) from error
        file.check_unchanged()
        first = last


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as source:
        source.seek(offset)
        data = source.read(size)
    if len(data) < size:
        raise OSError(f"it ends before byte {offset + size}")
    return data

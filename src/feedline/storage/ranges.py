"""Reading many byte ranges with few system calls."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.storage.paths import File

Integers: TypeAlias = NDArray[np.int64]
_ReadAt: TypeAlias = Callable[[int, int, int], bytes]

_MAX_GAP = 8192  # Reading this much in vain costs about as much as one more call.
_SPAN_BITS = 18  # Merged reads stay near 256 kB, which the allocator reuses and the CPU's cache holds.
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
    opens = np.concatenate(([True], apart, [True]))
    bounds = opens.nonzero()[0]
    firsts, counts = bounds[:-1], bounds[1:] - bounds[:-1]
    span_offsets = offsets[firsts]
    span_sizes = ends[bounds[1:] - 1] - span_offsets
    places = numbers[firsts].tolist(), span_offsets.tolist(), span_sizes.tolist()
    starts = offsets - span_offsets.repeat(counts)

    def read_with(read_at: _ReadAt) -> list[bytes]:
        # Each span is read when its first range comes up, and cut while it is still in the CPU's cache.
        spans, span = _read_spans(read_at, files, *places), b""
        cuts = zip(opens.tolist(), starts.data, (starts + sizes).data, strict=False)
        parts = [((span := next(spans)) if is_first else span)[start:end] for is_first, start, end in cuts]
        next(spans, None)  # Checks and closes the last file.
        return parts

    if hasattr(os, "pread"):
        parts = read_with(os.pread)
        # One pread gives 2 GB at most, and less on some file systems.
        if sum(map(len, parts)) == sizes.sum():
            return parts
    return read_with(_seek_and_read)


def _read_spans(
    read_at: _ReadAt, files: Sequence[File], numbers: list[int], offsets: list[int], sizes: list[int]
) -> Iterator[bytes]:
    first = 0
    while first < len(numbers):
        last = bisect_right(numbers, numbers[first], first)
        file = files[numbers[first]]
        try:
            descriptor = os.open(file.path, _READ_FLAGS)
            try:
                yield from map(read_at, repeat(descriptor), sizes[first:last], offsets[first:last])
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

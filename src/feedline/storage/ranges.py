"""Reading many byte ranges with few system calls or requests."""

import importlib
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat

import numpy as np
from numpy.typing import NDArray

from feedline.storage.file import File

type Integers = NDArray[np.int64]
type _ReadAt = Callable[[int, int, int], bytes]

_MAX_GAP = 8192  # Reading this much in vain costs about as much as one more call.
_SPAN_BITS = 18  # Merged reads stay near 256 kB, which the allocator reuses and the CPU's cache holds.
_REMOTE_MAX_GAP, _REMOTE_SPAN_BITS = 1 << 18, 22  # A request costs far more than a call.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_ranges(files: Sequence[File], numbers: Integers, offsets: Integers, sizes: Integers) -> list[bytes]:
    """Reads `sizes[i]` bytes at `offsets[i]` of `files[numbers[i]]`, where `numbers` is sorted.

    Ranges that follow each other closely share one read.
    """
    if not len(offsets):
        return []
    # The first range of each file. Most calls have one kind of file, local or remote, and so one run.
    firsts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()]
    kinds = [files[number].is_local for number in numbers[firsts].tolist()]
    if all(kinds) or not any(kinds):
        return _read_alike(files, numbers, offsets, sizes, kinds[0])
    starts = [next(run)[0] for _, run in groupby(zip(firsts, kinds, strict=True), key=lambda pair: pair[1])]
    runs = zip(*(np.split(array, starts[1:]) for array in (numbers, offsets, sizes)), strict=True)
    return [part for run in runs for part in read_ranges(files, *run)]


def _read_alike(
    files: Sequence[File], numbers: Integers, offsets: Integers, sizes: Integers, local: bool
) -> list[bytes]:
    max_gap, span_bits = (_MAX_GAP, _SPAN_BITS) if local else (_REMOTE_MAX_GAP, _REMOTE_SPAN_BITS)
    ends = offsets + sizes
    gaps = offsets[1:] - ends[:-1]
    regions = offsets >> span_bits
    apart = (numbers[1:] != numbers[:-1]) | (gaps < 0) | (gaps > max_gap) | (regions[1:] != regions[:-1])
    opens = np.concatenate(([True], apart, [True]))
    bounds = opens.nonzero()[0]
    firsts, counts = bounds[:-1], bounds[1:] - bounds[:-1]
    span_offsets = offsets[firsts]
    span_sizes = ends[bounds[1:] - 1] - span_offsets
    places = numbers[firsts].tolist(), span_offsets.tolist(), span_sizes.tolist()
    starts = offsets - span_offsets.repeat(counts)

    def cut(spans: Iterator[bytes]) -> list[bytes]:
        # Each span is read when its first range comes up, and cut while it is still in the CPU's cache.
        span = b""
        cuts = zip(opens.tolist(), starts.data, (starts + sizes).data, strict=False)
        parts = [((span := next(spans)) if is_first else span)[start:end] for is_first, start, end in cuts]
        next(spans, None)  # Checks and closes the last file.
        return parts

    if not local:
        spans = [(files[number], offset, size) for number, offset, size in zip(*places, strict=True)]
        return cut(importlib.import_module("feedline.storage.remote.file").read_spans(spans))
    if hasattr(os, "pread"):
        parts = cut(_read_spans(os.pread, files, *places))
        # One pread gives 2 GB at most, and less on some file systems.
        if sum(map(len, parts)) == sizes.sum():
            return parts
    return cut(_read_spans(_seek_and_read, files, *places))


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
                file.check_unchanged(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            file.check_unchanged()
            raise file.unreadable(error) from error
        first = last


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as source:
        source.seek(offset)
        data = source.read(size)
    if len(data) < size:
        raise OSError(f"it ends before byte {offset + size}")
    return data

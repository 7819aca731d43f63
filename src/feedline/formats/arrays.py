"""What the array formats share: records of one size, evenly spaced after a header."""

import logging
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StorageError
from feedline.stages.values import Fields, Values, concatenate
from feedline.storage import Block, File, FileIndex, Index, Window, read_ranges
from feedline.storage.compression import split_compression
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES

_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 8192
_HEAD_BYTES = 1 << 14
_MOST_MAPS = 64  # Each holds a descriptor.


@dataclass(frozen=True)
class Layout:
    start: int
    size: int | None  # in bytes; None if the data runs to the end of the file
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one record
    step: int | None = None  # in bytes, for windows, which may overlap and leave a tail
    by_column: bool = False  # Fortran's order

    @property
    def record_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def stride(self) -> int:
        return self.step or self.record_bytes

    def count(self, size: int) -> int:
        """How many whole records `size` bytes hold."""
        return max(0, (size - self.record_bytes) // self.stride + 1)

    def span(self, count: int) -> int:
        return (count - 1) * self.stride + self.record_bytes

    def view(self, buffer: Any, offset: int, count: int) -> NDArray[Any]:
        if self.by_column:
            return np.ndarray((count, *self.shape), self.dtype, buffer, offset, order="F")
        inner = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return np.ndarray((count, *self.shape), self.dtype, buffer, offset, (self.stride, *inner))


class Kept(dict[File, Any]):
    """What one process keeps for each file. It does not travel to workers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()


@dataclass(frozen=True)
class Arrays:
    """A subclass defines `layout`, and `samples` if they are more than the records."""

    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)
    _layouts: Kept = field(default_factory=Kept, init=False, repr=False, compare=False)
    _arrays: Kept = field(default_factory=Kept, init=False, repr=False, compare=False)

    gathers = True  # `read` takes the records of one local file in any order

    def layout(self, file: File, head: bytes) -> Layout:
        """From the first bytes of the file. Raises ValueError if they are wrong."""
        raise NotImplementedError

    def samples(self, records: NDArray[Any]) -> Values:
        if records.dtype.names:
            return Fields({name: Arrays.samples(self, records[name]) for name in records.dtype.names})
        return np.ascontiguousarray(records, records.dtype.newbyteorder("="))

    def for_files(self, files: Sequence[File]) -> Self:
        """A copy, so that what it keeps goes with the dataset."""
        return replace(self)

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        with closing(Window(file)) as window:
            if not (held := window.move(0, _HEAD_BYTES)):
                window.check_end()
            layout = self._checked(file, window.buffer[:held])
            if layout.by_column:
                yield from self.blocks_of(file, self._mapped(file, layout), offset)
                return
            size = max(layout.span(rows_in_a_block(layout.record_bytes)), _HEAD_BYTES)
            left = math.inf if layout.size is None else layout.count(layout.size) - offset
            while True:
                held = window.move(layout.start + offset * layout.stride, size)
                if count := int(min(layout.count(held), left)):
                    yield self._block(layout.view(window.buffer, 0, count).copy(), offset)
                if held < size or not count:
                    break
                offset, left = offset + count, left - count
            window.check_end()
            _count(file, layout, window.end)

    def index(self, file: File) -> FileIndex:
        return FileIndex({"records": counted(_count(file, self._layout_of(file), file.size))})

    def read(self, index: Index, records: Integers) -> Values:
        if len(index.files) == 1:
            return self.samples(self.records(index.files[0], records))
        parts = [
            self.samples(self.records(index.files[number], records[which] - index.starts["records"][number]))
            for number, which in runs(index.file_numbers(records))
        ]
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def name(self, index: Index, record: int) -> str:
        return record_name(index, record)

    def records(self, file: File, rows: Integers) -> NDArray[Any]:
        """These rows of one file, in new memory."""
        layout, count = self._layout_of(file), len(rows)
        file.check_unchanged()  # Touching a mapped file that has shrunk would end the process.
        in_a_row = count > 1 and not layout.by_column and (rows[1:] - rows[:-1] == 1).all()
        if in_a_row:  # read, not mapped, so that a pass in order holds no memory
            with file.open() as source:
                source.seek(layout.start + int(rows[0]) * layout.stride)
                source.readinto(data := np.empty(layout.span(count), np.uint8))  # type: ignore[attr-defined]
            found = np.ascontiguousarray(layout.view(data, 0, count))
        elif layout.by_column or (file.is_local and (file in self._arrays or len(self._arrays) < _MOST_MAPS)):
            array = self._mapped(file, layout)
            found = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        else:
            offsets, sizes = layout.start + rows * layout.stride, np.full_like(rows, layout.record_bytes)
            parts = read_ranges([file], np.zeros_like(rows), offsets, sizes)
            found = replace(layout, step=None).view(bytearray().join(parts), 0, count)
        file.check_unchanged()
        return found

    def blocks_of(self, file: File, records: NDArray[Any], offset: int) -> Iterator[Block]:
        step = rows_in_a_block(records[:1].nbytes)
        for first in range(offset, len(records), step):
            file.check_unchanged()
            yield self._block(records[first : first + step].copy(), first)

    def _block(self, records: NDArray[Any], first: int) -> Block:
        return Block(self.samples(records), range(first + 1, first + len(records) + 1), partial(row_name, first))

    def _layout_of(self, file: File) -> Layout:
        if (layout := self._layouts.get(file)) is None:
            with file.open() as source:
                head = source.read(_HEAD_BYTES)
            file.check_unchanged()
            layout = self._layouts[file] = self._checked(file, head)
        return layout

    def _checked(self, file: File, head: bytes) -> Layout:
        try:
            layout = self.layout(file, head)
        except ValueError as error:
            raise StorageError(f"{file.path} cannot be read by {self!r}: {error}") from error
        if not layout.record_bytes:
            raise StorageError(f"The rows of {file.path} have shape {layout.shape}, and hold nothing. Leave it out.")
        if layout.record_bytes > self.max_record_bytes:
            raise StorageError(
                f"Each row of {file.path} has {layout.record_bytes} bytes, more than {self.max_record_bytes}. "
                "Raise the format's max_record_bytes."
            )
        if layout.by_column and (not file.is_local or split_compression(file.name)[1]):
            raise StorageError(
                f"{file.path} is in Fortran's order, which can be read only from a local, uncompressed file. "
                "Save np.ascontiguousarray(array) instead."
            )
        return layout

    def _mapped(self, file: File, layout: Layout) -> NDArray[Any]:
        if (array := self._arrays.get(file)) is None:
            with file.open() as source:
                data = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
            array = layout.view(data, layout.start, _count(file, layout, len(data)))
            if len(self._arrays) < _MOST_MAPS:
                self._arrays[file] = array
        return array


def counted(count: int) -> NDArray[np.uint8]:
    """A table of records that takes no space, for formats that find them by arithmetic."""
    return np.empty((count, 0), np.uint8)


def runs(numbers: Integers) -> Iterator[tuple[int, slice]]:
    """Each of these sorted numbers, and where it stands."""
    bounds = [0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist(), len(numbers)]
    return ((int(numbers[first]), slice(first, stop)) for first, stop in pairwise(bounds))


def rows_in_a_block(record_bytes: int) -> int:
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // max(record_bytes, 1)))


def row_name(first: int, at: int) -> str:
    return f"row {first + at}"


def record_name(index: Index, record: int) -> str:
    return row_name(-index.starts["records"][index.file_numbers(np.array([record]))[0]], record)


def _count(file: File, layout: Layout, end: int) -> int:
    """The records of a file that ends at `end`."""
    size, unit = end - layout.start, layout.dtype.itemsize if layout.step else layout.record_bytes
    if layout.size is not None and size > layout.size:
        problem = f"goes on after its array ends at byte {layout.start + layout.size}. Save one array in each file"
    elif layout.size is not None and size < layout.size:
        problem = f"ends at byte {end}, and its header promises {layout.start + layout.size}. Copy or write it again"
    elif size < 0 or size % unit:
        problem = f"ends at byte {end}, inside an item of {unit} bytes. Check the format's options, or copy it again"
    else:
        if 0 < size < layout.record_bytes:
            logging.getLogger("feedline").warning(
                "%s gives no sample: its %d tokens do not fill one window. Join short files.", file.path, size // unit
            )
        return layout.count(size)
    raise StorageError(f"{file.path} {problem}.")

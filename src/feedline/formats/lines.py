"""Streaming and indexing, for every format whose records are stretches of text."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from feedline.formats.spans import WHITESPACE, Cut, Found, Spans, cut_lines, damaged, find_records, place, too_large
from feedline.stages.values import concatenate
from feedline.storage.index import FileIndex, Index
from feedline.storage.paths import File
from feedline.storage.ranges import Integers, read_ranges
from feedline.storage.records import MAX_RECORD_BYTES, Block


@dataclass(frozen=True)
class Layout:
    """How the records of one file are found."""

    cut: Cut = cut_lines
    blank: bytes | None = WHITESPACE  # A record of these bytes alone is left out.
    header_end: int = 0
    counts_lines: bool = True
    labels: tuple[str, ...] = ()  # all that `parse` is told about the file


@dataclass(frozen=True)
class TextFormat(ABC):
    """The index has a row for each record: its offset, its size, and its line or 0."""

    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)

    holds_gil = True

    def layout(self, file: File) -> Layout:
        return Layout()

    @abstractmethod
    def parse(self, spans: Spans, labels: tuple[str, ...]) -> Any:
        """The samples. Raises ValueError, with the remedy, if any record is bad."""

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        layout = self.layout(file)
        for spans, offsets, ends, lines in self._find(file, offset, layout):
            name = partial(_name, offsets, lines)
            try:
                samples = self.parse(spans, layout.labels)
            except ValueError:
                bad, error = self._first_bad(spans, layout.labels)
                if bad:
                    yield Block(self.parse(spans[:bad], layout.labels), ends.data[:bad], name)
                raise damaged(file, name(bad), error) from None
            yield Block(samples, ends.data, name)

    def index(self, file: File) -> FileIndex:
        layout = self.layout(file)
        tables = [
            np.column_stack((offsets, spans.stops - spans.starts, lines))
            for spans, offsets, _, lines in self._find(file, 0, layout)
        ]
        return FileIndex({"records": np.concatenate([np.empty((0, 3), np.int64), *tables])}, layout.labels)

    def read(self, index: Index, records: Integers) -> Any:
        numbers = index.file_numbers(records)
        offsets, sizes, lines = index.tables["records"][records].T
        if sizes[at := sizes.argmax()] > self.max_record_bytes:
            raise too_large(index.files[numbers[at]], place(offsets[at], lines[at]), self.max_record_bytes)
        spans, parts = _read_spans(index.files, numbers, records, offsets, sizes), []
        for run, labels in _runs_of_like_files(index, numbers):
            try:
                parts.append(self.parse(spans[run], labels))
            except ValueError:
                bad, error = self._first_bad(spans[run], labels)
                bad += run.start
                raise damaged(index.files[numbers[bad]], _name(offsets, lines, bad), error) from None
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def name(self, index: Index, record: int) -> str:
        offset, _, line = index.tables["records"][record]
        return place(offset, line)

    def _find(self, file: File, offset: int, layout: Layout) -> Iterator[Found]:
        for found in find_records(file, offset, layout.cut, layout.blank, self.max_record_bytes, layout.counts_lines):
            if found.ends[0] > layout.header_end:
                yield found
            elif found.ends[-1] > layout.header_end:
                yield found.only(found.ends > layout.header_end)

    def _first_bad(self, spans: Spans, labels: tuple[str, ...]) -> tuple[int, ValueError]:
        """Halves a run of records that failed. Each is parsed on its own merits."""
        first, step = 0, len(spans)
        while True:
            step = (step + 1) // 2
            try:
                self.parse(spans[first : first + step], labels)
                first += step
            except ValueError as error:
                if step == 1:
                    return first, error


def _read_spans(
    files: Sequence[File], numbers: Integers, records: Integers, offsets: Integers, sizes: Integers
) -> Spans:
    """Records with only a separator between them are read as one range, and line feeds join the ranges."""
    gaps = offsets[1:] - (offsets + sizes)[:-1]
    apart = (numbers[1:] != numbers[:-1]) | (records[1:] - records[:-1] != 1) | (gaps > 2)
    gaps[apart] = 1
    stops = (sizes + np.concatenate(([0], gaps))).cumsum()
    starts, bounds = stops - sizes, np.concatenate(([True], apart, [True])).nonzero()[0]
    firsts = bounds[:-1]
    ranges = read_ranges(files, numbers[firsts], offsets[firsts], stops[bounds[1:] - 1] - starts[firsts])
    return Spans(b"\n".join(ranges), starts, stops)


def _name(offsets: Integers, lines: Integers, at: int) -> str:
    return place(offsets[at], lines[at])


def _runs_of_like_files(index: Index, numbers: Integers) -> Iterator[tuple[slice, tuple[str, ...]]]:
    if not len(index.labels):
        yield slice(0, None), ()
        return
    starts, first = index.starts["labels"], 0
    for labels, files in groupby(np.unique(numbers), lambda n: tuple(index.labels[starts[n] : starts[n + 1]])):
        last = int(numbers.searchsorted(max(files), "right"))
        yield slice(first, last), labels
        first = last


def checked_encoding(encoding: str) -> str:
    """Its usual name. A byte order mark is dropped in any case."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if '\r\n",'.encode(name) != b'\r\n",':
        raise ValueError(f"Records cannot be found in {encoding}, which is not built on ASCII. Save the file as UTF-8.")
    return name


def not_text(
    error: UnicodeDecodeError, remedy: str = "Save the file as UTF-8, or give the format's encoding=."
) -> ValueError:
    return ValueError(f"byte 0x{error.object[error.start]:02x} is not {error.encoding} text. {remedy}")

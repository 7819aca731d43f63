"""The records of files, by index or as a stream, and the interface that a format implements."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from feedline.storage.cache import cached_index
from feedline.storage.compression import split_compression
from feedline.storage.index import FileIndex, Index, map_index
from feedline.storage.paths import File
from feedline.storage.ranges import Integers

MAX_RECORD_BYTES = 1 << 30


@dataclass(frozen=True)
class Block:
    """Samples that follow each other in a file. A scan from `ends[i]` goes on after sample `i`."""

    samples: Any  # a list, or columns: an array whose rows are the samples, or a `Fields`
    ends: Sequence[int]
    name: Callable[[int], str]  # says which record sample `i` is: `key 'a'`, `line 7`


class Format(Protocol):
    """A kind of file. Its `repr` keys indexes and states, so it shows each option that changes records.

    It may also set `recursive`, to be given a folder's subfolders too, and define `for_files(files)`, which
    returns the format to use for that listing.
    """

    @property
    def extensions(self) -> tuple[str, ...]:
        """How its files' names end, in lower case and without compression: `(".tar",)`."""

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        """Streams from 0 or from one of a block's `ends`, in blocks of bounded bytes, never empty."""


class IndexedFormat(Format, Protocol):
    """One that sets `whole_files`, because each file is one record, needs no `index`."""

    def index(self, file: File) -> FileIndex:
        """Finds the records of an uncompressed file. The result is cached."""

    def read(self, index: Index, records: Integers) -> Any:
        """A list, or columns, of these records. The numbers are sorted and may repeat. Any thread may call it."""

    def name(self, index: Index, record: int) -> str:
        """Says which record of its file this is, from the index alone: `key 'a'`, `line 7`."""


def scan(file: File, format: Format, offset: int = 0) -> Generator[Block]:
    """Streams one file. The whole samples before a fault are yielded before it is raised."""
    yield from format.scan(file, offset)


class Records:
    """Random access to the records of `files`, numbered end to end."""

    def __init__(self, files: tuple[File, ...], format: Format) -> None:
        self.files, self.format = files, cast(IndexedFormat, format)
        if not hasattr(format, "read"):
            raise ValueError(f"{type(format).__name__} cannot be read by index. Use fl.stream.")
        for file in () if getattr(format, "whole_files", False) else files:
            if split_compression(file.name)[1]:
                raise ValueError(
                    f"{file.path} is compressed, so it cannot be read by index. "
                    "Use fl.stream, or rewrite it without compression."
                )
        self._load()

    def _load(self) -> None:
        if getattr(self.format, "whole_files", False):
            starts = {"records": np.arange(len(self.files) + 1)}
            self._index_path, self.index = "", Index(self.files, {}, np.empty(0, object), starts)
        else:
            kind = f"{type(self.format).__module__}.{self.format!r}"
            self._index_path, self.index = cached_index(self.files, kind, self.format.index)

    def __getstate__(self) -> tuple[tuple[File, ...], IndexedFormat, str]:
        return self.files, self.format, self._index_path

    def __setstate__(self, state: tuple[tuple[File, ...], IndexedFormat, str]) -> None:
        self.files, self.format, self._index_path = state
        try:
            self.index = map_index(self._index_path, self.files, verify=False)
        except OSError, ValueError:  # The cache was emptied, or this is another machine.
            self._load()

    @property
    def starts(self) -> Integers:
        """The first record of each file, then the total."""
        return self.index.starts["records"]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, indices: Integers) -> Any:
        """Reads records whose numbers are sorted. One that is asked for twice gives two separate samples."""
        if not len(indices):
            return []
        if indices[0] < 0 or indices[-1] >= len(self):
            raise IndexError(f"Records {indices[0]} to {indices[-1]} were asked for, out of {len(self)}.")
        return self.format.read(self.index, indices)

    def name(self, index: int) -> str:
        """Names a record in an error message, without reading its file."""
        file = self.files[self.index.file_numbers(np.array([index]))[0]]
        return f"{self.format.name(self.index, index)} in {file.path}"

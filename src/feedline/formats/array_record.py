"""ArrayRecord files, through their own library."""

import functools
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

from feedline.errors import StorageError
from feedline.extras import require
from feedline.formats.numbered import scan_by_number, weight_before
from feedline.storage import Block, File, FileIndex, Index
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES

_BUFFER_BYTES = 1 << 15
_OPTIONS = {"readahead_buffer_size": "128K"}
# The container, Riegeli, puts a mark at each multiple of 64 kB, even inside a group's header.
_PAGE, _MARK = 1 << 16, 24
_GROUP_HEADER = struct.Struct("<8xQ8xQQ")  # stored bytes; a byte of type and 7 of record count; decoded bytes


@dataclass(frozen=True)
class ArrayRecord:
    """Each record is bytes. `options` go to the library's reader: `{"index_storage_option": "offloaded"}`.

    The library decompresses a group of records at a time, so `max_record_bytes` limits a group.
    """

    options: Mapping[str, object] = field(default_factory=dict, repr=False, hash=False)
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)

    extensions = (".array_record", ".arrayrecord", ".array-record")

    def __post_init__(self) -> None:
        if not isinstance(self.options, Mapping):
            raise TypeError(f"options must be a dict such as {{'max_parallelism': 0}}, not {self.options!r}.")

    def for_files(self, files: tuple[File, ...]) -> ArrayRecord:
        """A copy, so that open readers go when their dataset does."""
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @functools.cached_property
    def _reader(self) -> Callable[[File], Any]:
        """Opening a file reads its whole directory, so readers are kept, within a share of the descriptors."""
        return functools.lru_cache(min(os.sysconf("SC_OPEN_MAX") // 4, 4096))(functools.partial(_open, self.options))

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        return scan_by_number(replace(self), file, offset)  # Its reader goes when the file ends.

    def index(self, file: File) -> FileIndex:
        """It does without the library, so that a process which only makes a dataset can still fork."""
        with file.open(sequential=True) as source:
            groups = np.fromiter(_groups(source, file.size), np.dtype((np.int64, 2)))
        file.check_unchanged()
        # The data is followed by a directory, with a record for each group and one more, and a pointer to that.
        if file.size % _PAGE or len(groups) < 2 or groups[-2, 0] != len(groups) - 1 or groups[:, 0].sum() > file.size:
            raise _damaged(file, "its directory", "the file is cut short, damaged or of another kind")
        counts, sizes = groups[:-2].T
        return FileIndex({"records": sizes.repeat(counts), "before": weight_before(sizes, counts)})

    def read(self, index: Index, records: Integers) -> list[bytes]:
        numbers = index.file_numbers(records)
        places, sizes = records - index.starts["records"][numbers], index.tables["records"][records]
        if sizes[worst := sizes.argmax()] > self.max_record_bytes:
            raise StorageError(
                f"In {index.files[numbers[worst]].path}, record {places[worst]} is in a group of {sizes[worst]} bytes, "
                "which is over the limit. Raise fl.ArrayRecord(max_record_bytes=...)."
            )
        if os.getpid() != _first_process():
            raise RuntimeError(
                "This process was forked after ArrayRecord's library was used, and the library would crash here. "
                "Use fl.Loader, start workers with 'spawn', or read no record before the fork."
            )
        samples: list[bytes] = []
        for wanted in np.split(places, np.flatnonzero(np.diff(numbers)) + 1):
            file = index.files[number := numbers[len(samples)]]
            try:
                reader = self._reader(file)
                if reader.num_records() != index.starts["records"][number + 1] - index.starts["records"][number]:
                    raise _damaged(file, "its directory", "its count of records is not that of the groups")
                samples += _read(reader, wanted)
            except RuntimeError as error:
                raise _damaged(file, f"record {wanted[0]}", error) from error
            finally:
                file.check_unchanged()
        return samples

    def name(self, index: Index, record: int) -> str:
        return f"record {record - index.starts['records'][index.file_numbers(np.array([record]))[0]]}"


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _open(options: Mapping[str, object], file: File) -> Any:
    library = require("array_record.python.array_record_module", "arrayrecord")
    settings = ",".join(f"{name}:{value}" for name, value in {**_OPTIONS, **options}.items())
    with file.open() as source:
        try:
            path = f"/dev/fd/{source.fileno()}"  # the file itself, or its copy in the disk cache
        except OSError:
            raise ValueError(
                f"{file.path} is remote, and its library reads only from disk. Pass cache=fl.DiskCache(folder)."
            ) from None
        reader = library.ArrayRecordReader(path, settings, file_reader_buffer_size=_BUFFER_BYTES)
    try:
        if not reader.ok():
            reader.close()  # which raises the reason
    except RuntimeError as error:
        raise _damaged(file, "its directory", error) from error
    return reader


def _read(reader: Any, places: Integers) -> Any:
    """A range takes half the time of a list, but its ends must fit in 32 bits."""
    if len(places) > 1 and places[-1] + 1 < 1 << 31 and (np.diff(places) == 1).all():
        return reader.read(int(places[0]), int(places[-1]) + 1)
    return reader.read(places.tolist())


def _groups(source: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Each group's count of records and decoded bytes, which the library does not tell. It stops at damage."""
    position = 0
    while (end := _after(position, _GROUP_HEADER.size)) <= size:
        source.seek(position)
        header = source.read(end - position)
        if len(header) > _GROUP_HEADER.size:
            header = header[: -position % _PAGE] + header[-position % _PAGE + _MARK :]
        stored, typed_count, decoded = _GROUP_HEADER.unpack(header)
        if (count := typed_count >> 8) > size or decoded >> 62:
            return
        if count:
            yield count, decoded
        # A group is padded to a byte for each record, and never ends in a mark or right after one.
        least = position + count
        least += _MARK + 1 - least % _PAGE if 0 < least % _PAGE <= _MARK else 0
        position = max(_after(position, _GROUP_HEADER.size + stored), least)


def _after(position: int, size: int) -> int:
    """Where `size` bytes from `position` end, with the marks among them."""
    before_mark = -position % _PAGE
    marks = -((before_mark - size) // (_PAGE - _MARK))
    return position + size + marks * _MARK


def _damaged(file: File, place: str, cause: object) -> StorageError:
    return StorageError(f"In {file.path}, {place} cannot be read: {cause}. Copy or write the file again.")

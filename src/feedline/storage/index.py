"""One memory-mapped index for a list of files, and its form on disk.

An index file holds the tables, then a JSON footer that describes them, then the footer's offset and a CRC.
"""

import json
import mmap
import sys
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from feedline.storage.paths import File
from feedline.storage.ranges import Integers

_ALIGNMENT = 64
_COPY_STEP = 1 << 20


@dataclass(frozen=True)
class FileIndex:
    """What a format needs to find the records of one file.

    The table "records" has a row for each record; other tables are the format's own. Every file gives
    the same tables, with the same dtypes and row shapes. `labels` is for a few strings, such as field names.
    """

    tables: Mapping[str, NDArray[Any]]
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Index:
    """The tables and labels of several files, end to end.

    File `n` has rows `starts[name][n]` to `starts[name][n + 1]` of a table, or of "labels".
    """

    files: tuple[File, ...]
    tables: Mapping[str, NDArray[Any]]
    labels: NDArray[np.object_]
    starts: Mapping[str, Integers]

    def file_numbers(self, records: Integers) -> Integers:
        return self.starts["records"].searchsorted(records, "right") - 1


def write_index(target: IO[bytes], parts: Iterable[FileIndex], folder: str) -> None:
    """Joins `parts`, holding one at a time: each table grows in a temporary file in `folder`."""
    spools: dict[str, IO[bytes]] = {}
    layouts: dict[str, dict[str, Any]] = {}
    labels: list[str] = []
    starts = {"labels": [0]}
    with ExitStack() as stack:
        for part in parts:
            labels += part.labels
            starts["labels"].append(len(labels))
            for name, table in part.tables.items():
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.SpooledTemporaryFile(_COPY_STEP, dir=folder))
                    layouts[name] = {"dtype": table.dtype.str, "row": table.shape[1:]}
                    starts[name] = [0]
                spools[name].write(np.ascontiguousarray(table).reshape(-1).data)
                starts[name].append(starts[name][-1] + len(table))
        crc = 0
        for name, spool in spools.items():
            layouts[name]["offset"] = target.tell()
            spool.write(bytes(-spool.tell() % _ALIGNMENT))
            spool.seek(0)
            while data := spool.read(_COPY_STEP):
                crc = zlib.crc32(data, crc)
                target.write(data)
    footer = json.dumps([layouts, labels, starts]).encode() + target.tell().to_bytes(8)
    target.write(footer + zlib.crc32(footer, crc).to_bytes(4))


def map_index(path: str, files: tuple[File, ...], verify: bool) -> Index:
    """Raises OSError if the index is missing, and ValueError if it is damaged."""
    with open(path, "rb") as source:
        data = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
    if verify and zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:]):
        raise ValueError(f"{path} is damaged")
    layouts, labels, starts = json.loads(data[int.from_bytes(data[-12:-4]) : -12])
    return Index(
        files,
        {
            name: np.ndarray((starts[name][-1], *layout["row"]), layout["dtype"], data, layout["offset"])
            for name, layout in layouts.items()
        },
        np.array([sys.intern(label) for label in labels], dtype=object),
        {name: np.array(rows, dtype=np.int64) for name, rows in starts.items()},
    )

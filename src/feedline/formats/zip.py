"""Zip archives in the WebDataset convention.

The index has tar's tables, in which a member's range includes its header, and beside each member its "packing".
"""

import io
import stat
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from isal import isal_zlib

from feedline.errors import StorageError
from feedline.formats.numbered import scan_by_number, weight_before
from feedline.formats.tar import Tar, indexed
from feedline.formats.tar.headers import FILE, Entries
from feedline.formats.tar.members import KEY, split_names, twice
from feedline.formats.tar.names import to_text
from feedline.formats.zip_directory import Entry, read_directory
from feedline.order.ranges import spread
from feedline.storage import Block, File, FileIndex, Index
from feedline.storage.compression import opener
from feedline.storage.ranges import Integers

_HEADER = struct.Struct("<26xHH")  # the sizes of the name and the extra field, which follow
_MAX_HEADER_BYTES = _HEADER.size + 2 * 0xFFFF
_MAX_NAME_BYTES = 4096
_NAMES_AT_ONCE = 1024
_ENCRYPTED = 1
_STORED, _DEFLATE, _LZMA = 0, 8, 14
_CODECS = {12: "a.bz2", _LZMA: "a.xz", 93: "a.zst", 95: "a.xz"}
_AGAIN = "Copy or write the file again."


@dataclass(frozen=True)
class Zip(Tar):
    """Members that share a name up to its first dot are one sample, as in `Tar`. CRCs are checked.

    A sample of more than `max_record_bytes`, once decompressed, is an error.
    """

    extensions = (".zip",)
    holds_gil = False

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        return scan_by_number(self, file, offset)

    def index(self, file: File) -> FileIndex:
        keys: dict[bytes, int] = {}
        labels = {KEY: 0}
        members = np.fromiter(_members(file, self.fields, keys, labels), np.dtype((np.int64, 8)))
        members = members[members[:, 0].argsort(kind="stable")]
        samples, fields, offsets, _, stored, sizes, *_ = members.T

        def fault(row: int, what: str) -> StorageError:
            return _fault(file, f"{to_text(list(keys)[samples[row]])}.{list(labels)[fields[row]]}", what)

        order = np.lexsort((fields, samples))
        if len(repeated := order[1:][(np.diff(members[order, :2], axis=0) == 0).all(axis=1)]):
            raise fault(repeated[0], "comes twice. Give each sample a key of its own.")
        # No member may reach into the next, so no data can be made to count twice.
        order, room = offsets.argsort(kind="stable"), np.empty_like(offsets)
        room[order] = np.diff(offsets[order], append=file.size)
        if len(cramped := np.flatnonzero(room < stored + _HEADER.size)):
            raise fault(int(cramped[0]), f"overlaps another, or lies outside the file. {_AGAIN}")

        counts, totals = np.bincount(samples, minlength=len(keys)), np.zeros(len(keys), np.int64)
        np.add.at(totals, samples, sizes)
        key_sizes = np.fromiter(map(len, keys), np.int64, len(keys)) + 1
        tables = {
            "records": np.column_stack([counts.cumsum() - counts, counts, key_sizes.cumsum() - key_sizes, key_sizes]),
            "members": np.column_stack([offsets, np.minimum(room, stored + _MAX_HEADER_BYTES), fields]),
            "keys": np.frombuffer(b"\0".join([*keys, b""]), np.uint8),
            "packing": members[:, 3:],
            "sizes": totals,
            "before": weight_before(totals, np.ones_like(totals)),
        }
        return FileIndex(tables, list(labels))

    def read(self, index: Index, records: Integers) -> list[dict[str, Any]]:
        numbers, sizes = index.file_numbers(records), index.tables["sizes"][records]
        if sizes[worst := sizes.argmax()] > self.max_record_bytes:
            raise StorageError(
                f"In {index.files[numbers[worst]].path}, {self.name(index, records[worst])} is over the limit, "
                f"with {sizes[worst]} bytes. Raise fl.Zip(max_record_bytes=...), or choose fl.Zip(fields=...)."
            )
        samples = indexed.read(index, records, 2 * self.max_record_bytes + _MAX_HEADER_BYTES)
        rows = index.tables["records"].take(records, axis=0)
        places, _ = spread(index.starts["members"][numbers] + rows[:, 0], rows[:, 1])
        packings = iter(index.tables["packing"].take(places, axis=0).tolist())
        for sample, number in zip(samples, numbers.tolist(), strict=True):
            for field in list(sample)[1:]:
                try:
                    sample[field] = _unpack(sample[field], *next(packings))
                except ImportError, MemoryError:
                    raise
                except Exception as error:  # Each codec has error types of its own.
                    raise _fault(
                        index.files[number], f"{sample[KEY]}.{field}", f"is damaged: {error}. {_AGAIN}"
                    ) from error
        return samples


def _members(
    file: File, wanted: Collection[str] | None, keys: dict[bytes, int], labels: dict[str, int]
) -> Iterator[tuple[int, ...]]:
    """Each wanted member's sample, field, offset and packing. It adds the first two to `keys` and `labels`."""
    directory = read_directory(file)
    while entries := list(islice(directory, _NAMES_AT_ONCE)):
        names = [_checked_name(file, entry) for entry in entries]
        matrix = np.array(names, f"S{max(map(len, names)) + 1}").view(np.uint8).reshape(len(names), -1)
        unused = np.zeros(len(names), np.int64)
        rows, found, fields = split_names(Entries(matrix, np.full(len(names), FILE, np.uint8), unused, unused))
        for row, key, field in zip(rows.tolist(), found.tolist(), fields, strict=True):
            sample = keys.setdefault(key, len(keys))
            if wanted is None or field in wanted:
                if field == KEY:
                    raise twice(file, to_text(key), field)
                _check_readable(file, entry := entries[row])
                label = labels.setdefault(field, len(labels))
                name_crc = isal_zlib.crc32(entry.name)
                yield sample, label, entry.offset, entry.method, entry.stored, entry.size, entry.crc, name_crc


def _checked_name(file: File, entry: Entry) -> bytes:
    if len(entry.name) > _MAX_NAME_BYTES or 0 in entry.name:
        raise _fault(file, to_text(entry.name[:100]), f"has a zero or over {_MAX_NAME_BYTES} bytes in its name.")
    return entry.name.replace(b"\\", b"/")  # Some tools on Windows write backslashes.


def _check_readable(file: File, entry: Entry) -> None:
    if entry.flags & _ENCRYPTED:
        what = "is encrypted. Write the archive again without a password."
    elif stat.S_ISLNK(entry.mode):
        what = "is a link, not data. Write the archive again without --symlinks."
    elif entry.method not in (_STORED, _DEFLATE) and entry.method not in _CODECS:
        what = f"is compressed by method {entry.method}. Write the archive again with plain deflate."
    else:
        return
    raise _fault(file, to_text(entry.name), what)


def _unpack(member: bytes, method: int, stored: int, size: int, crc: int, name_crc: int) -> bytes:
    """Never decompresses more than the `size` that the directory declares."""
    name_size, extra_size = _HEADER.unpack_from(member)
    if isal_zlib.crc32(member[_HEADER.size : _HEADER.size + name_size]) != name_crc:
        raise ValueError("its header has another name than the directory")
    start = _HEADER.size + name_size + extra_size
    data = member[start : start + stored]
    if method == _DEFLATE:
        data = isal_zlib.decompressobj(-15).decompress(data, size + 1)
    elif method != _STORED:
        if method == _LZMA:  # A .lzma file has the same five bytes of settings, and then a size: unknown.
            data = data[4:9] + b"\xff" * 8 + data[9:]
        with opener(_CODECS[method])(io.BytesIO(data)) as source:
            data = source.read(size)
    if len(data) != size or isal_zlib.crc32(data) != crc:
        raise ValueError("its size or CRC is not the one in the directory")
    return data


def _fault(file: File, member: str, what: str) -> StorageError:
    return StorageError(f"In {file.path}, the member {member!r} {what}")

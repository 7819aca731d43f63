"""The directory at the end of a zip archive, an entry at a time. `zipfile` would hold a kilobyte for each."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from feedline.errors import StorageError
from feedline.storage import File

_ENTRY = struct.Struct("<4s4xHH4xIIIHHH6xHI")
_END = struct.Struct("<12xII2x")  # Both kinds of end give the directory's size and offset.
_END_64 = struct.Struct("<40xQQ20x")  # with the locator that follows it
_MAX_COMMENT_BYTES = 0xFFFF
_IN_EXTRA = 0xFFFFFFFF
_MAX_NUMBER = 1 << 48


class Entry(NamedTuple):
    name: bytes
    flags: int
    mode: int
    offset: int  # of its header
    method: int
    stored: int
    size: int
    crc: int


def read_directory(file: File) -> Iterator[Entry]:
    try:
        with file.open() as source:
            yield from _entries(source, *_locate(source, file.size))
    except (ValueError, struct.error) as error:
        raise StorageError(
            f"The zip directory at the end of {file.path} cannot be read: {error}. Copy or write the file again."
        ) from error
    finally:
        file.check_unchanged()


def _locate(source: BinaryIO, file_size: int) -> tuple[int, int, int]:
    """Where the directory starts and ends, and how many bytes were put before the archive."""
    first = source.seek(max(0, file_size - _END_64.size - _END.size - _MAX_COMMENT_BYTES))
    tail = source.read(file_size - first)
    at = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    # More than padding after it means the end of an inner archive, in a file that was cut short.
    if at < 0 or any(tail[at + _END.size + int.from_bytes(tail[at + 20 : at + 22], "little") :]):
        raise ValueError("it is missing, so the file is cut short or no zip archive")
    if any(tail[at + 4 : at + 6].strip(b"\xff")):
        raise ValueError("the archive is split into several files")
    size, offset = _END.unpack_from(tail, at)
    if at >= _END_64.size and tail.startswith(b"PK\6\6", at - _END_64.size):
        at -= _END_64.size
        size, offset = _END_64.unpack_from(tail, at)
    start = first + at - size
    if start < offset:
        raise ValueError("it lies outside the file")
    return start, start + size, start - offset


def _entries(source: BinaryIO, position: int, end: int, shift: int) -> Iterator[Entry]:
    source.seek(position)
    while position < end:
        mark, flags, method, crc, stored, size, name_size, extra_size, comment_size, mode, offset = _ENTRY.unpack(
            source.read(_ENTRY.size)
        )
        rest = source.read(name_size + extra_size + comment_size)
        if mark != b"PK\1\2" or position + _ENTRY.size + len(rest) > end:
            raise ValueError(f"it is damaged at byte {position}")
        if _IN_EXTRA in (size, stored, offset):
            size, stored, offset = _widened([size, stored, offset], rest[name_size : name_size + extra_size])
        yield Entry(rest[:name_size], flags, mode, offset + shift, method, stored, size, crc)
        position += _ENTRY.size + len(rest)


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Zip64 keeps the numbers that do not fit in the extra field of kind 1, in this order."""
    at = 0
    while (head := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + head[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, at + 4))
    return [min(next(wide), _MAX_NUMBER) if number == _IN_EXTRA else number for number in numbers]

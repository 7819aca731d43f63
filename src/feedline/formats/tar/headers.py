"""Follows the chain of tar headers, a window at a time, with array arithmetic.

Rare forms (long names, unusual numbers) are mended one header at a time.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StorageError
from feedline.formats.tar.names import Rows, heads, strings
from feedline.storage.ranges import Integers
from feedline.storage.window import Window

BLOCK = 512
WINDOW_BYTES = 3 << 19
_PEEK_BYTES = 1 << 14
_MAX_EXTENSION_BYTES = 1 << 24
_MAX_NAME_BYTES = 4096
_MAX_SIZE = 1 << 60

_NAME_BYTES = 100
_SIZE, _CHECKSUM, _TYPE, _MAGIC, _PREFIX = slice(124, 136), slice(148, 156), 156, slice(257, 263), 345
_OCTAL_PLACES = 8 ** np.arange(10, -1, -1, dtype=np.int64)
# The checksum counts its own field as spaces. In the usual form (six digits, a zero and a space), the sum
# of the header as it stands is larger by the sum of those digits, plus 64.
_CHECKSUM_PLACES = _OCTAL_PLACES[5:] + 1

FILE, LINK, OTHER, _EXTENSION, _UNSUPPORTED = range(5)
_KINDS = np.full(256, FILE, dtype=np.uint8)  # POSIX has unknown types read as files.
_KINDS[list(b"12")] = LINK
_KINDS[list(b"3456DVg")] = OTHER
_KINDS[list(b"xXLK")] = _EXTENSION
_KINDS[list(b"SM")] = _UNSUPPORTED
_HAS_DATA = np.ones(256, dtype=np.int64)
_HAS_DATA[list(b"123456")] = 0

_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
_DAMAGED = "Copy or write the file again."
_SPARSE = "a sparse or multi-volume member, which is not supported. Write the archive again without them."


@dataclass(frozen=True)
class Entries:
    """Entries that follow each other. Only the last one's data can reach beyond the window."""

    names: Rows
    kinds: NDArray[np.uint8]
    offsets: Integers
    sizes: Integers


def padded(sizes: Integers) -> Integers:
    return (sizes + (BLOCK - 1)) & -BLOCK


def walk(window: Window, position: int, reads_data: bool) -> Iterator[Entries]:
    """Yields the entries from `position` on, while the window holds them. Raises after the last good one."""
    size = WINDOW_BYTES
    finished = False
    while True:
        start, held = position, window.move(position, size)
        blocks = np.ndarray((held // BLOCK, BLOCK), np.uint8, window.buffer)
        if not len(blocks):
            if not finished or any(window.buffer[:held]):
                raise cut_short(window)
            window.check_end()
            return
        if not blocks[0, 0] and not blocks[0].any():
            # Zeros end an archive, but `cat` may have put another one after it.
            used = blocks.any(axis=1)
            zeros = int(used.argmax()) if used.any() else len(blocks)
            if zeros == 1 < len(blocks) and not finished:
                raise _fault(window, start, f"zeros in place of a header. {_DAMAGED}")
            position += BLOCK * zeros
            finished = True
            continue
        entries, position, fault = _parse(blocks, start)
        if entries is not None:
            yield entries
        if fault:
            raise _fault(window, position, fault)
        if position > start:
            # Between large members, the headers alone are worth reading.
            far_apart = not reads_data and entries is not None and position - start > len(entries.sizes) << 17
            size = _PEEK_BYTES if far_apart else WINDOW_BYTES
        elif held < size:
            raise cut_short(window)
        elif size < _MAX_EXTENSION_BYTES:
            size *= 2
        else:
            raise _fault(window, start, f"an oversized header. {_DAMAGED}")
        finished = False


def _fault(window: Window, position: int, what: str) -> StorageError:
    return StorageError(f"{window.file.path} has, at byte {position}, {what}")


def cut_short(window: Window) -> StorageError:
    window.check_end()
    return StorageError(
        f"{window.file.path} is cut short: it ends before the end-of-archive mark, by byte {window.end}. {_DAMAGED}"
    )


def _parse(blocks: Rows, start: int) -> tuple[Entries | None, int, str]:
    """Gives the entries that begin at `blocks[0]`, the position after them, and the fault there if any."""
    places, headers, sizes = _chain(blocks)
    kinds = _KINDS.take(headers[:, _TYPE])
    offsets = (places + 1) * BLOCK
    count, fault = _first_fault(headers, sizes, kinds)
    # An extension header waits for the next window unless the entry that it describes is here too.
    rows = (kinds[:count] != _EXTENSION).nonzero()[0]
    long_names: dict[int, bytes] = {}
    extensions = (kinds[: rows[-1] if len(rows) else 0] == _EXTENSION).nonzero()[0]
    for row in _that_matter(blocks, headers, places, sizes, extensions):
        entry = int(rows.searchsorted(row))
        if entry == len(rows):
            break
        data = blocks.reshape(-1)[offsets[row] : offsets[row] + sizes[row]].tobytes()
        name, size, problem = _extension(headers[row, _TYPE], data)
        if problem:
            rows, fault = rows[:entry], problem
            long_names.pop(entry, None)
            break
        if name:
            long_names[entry] = name
        if size is not None and size != sizes[rows[entry]] and kinds[rows[entry]] == FILE:
            # The chain beyond this entry was followed with the wrong size.
            sizes[rows[entry]], rows, fault = size, rows[: entry + 1], ""
    if not len(rows):
        return None, start, fault
    entries = Entries(_names(headers, rows, long_names), kinds[rows], offsets[rows] + start, sizes[rows])
    return entries, int(entries.offsets[-1] + padded(entries.sizes[-1])), fault


def _chain(blocks: Rows) -> tuple[Integers, Rows, Integers]:
    """Finds the headers that the sizes lead to from block 0: their block numbers, bytes and sizes."""
    # Blocks with the first one's magic are only candidates, since a member may hold a tar itself.
    magics = blocks[:, _MAGIC.start : _MAGIC.start + 4].view(np.uint32)[:, 0]
    places = (magics == magics[0]).nonzero()[0]
    headers = blocks.take(places, axis=0)
    sizes = _sizes(headers)
    following = places + 1 + padded(sizes) // BLOCK
    if (following[:-1] == places[1:]).all():
        return places, headers, sizes
    row_at = dict(zip(places.tolist(), range(len(places)), strict=True))
    successors = following.tolist()
    rows = [0]
    while row := row_at.get(successors[rows[-1]]):
        rows.append(row)
    return places[rows], headers[rows], sizes[rows]


def _sizes(headers: Rows) -> Integers:
    """The size of each header's data, or -1 where it is not a number."""
    digits = headers[:, _SIZE]
    sizes: Integers = (digits[:, :11] & 7) @ _OCTAL_PLACES
    # The usual form is eleven octal digits and a terminator.
    unusual = (digits[:, 0] != ord("0")) | (digits[:, 10] < ord("0")) | (digits[:, 11] > ord(" "))
    for row in unusual.nonzero()[0].tolist():
        sizes[row] = _number(digits[row].tobytes())
    sizes *= _HAS_DATA.take(headers[:, _TYPE])
    return sizes


def _number(field: bytes) -> int:
    try:
        value = int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.split(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1
    return value if 0 <= value < _MAX_SIZE else -1


def _first_fault(headers: Rows, sizes: Integers, kinds: NDArray[np.uint8]) -> tuple[int, str]:
    """Counts the headers before the first that cannot be used, and says what is wrong with that one."""
    stated = (headers[:, _CHECKSUM][:, :6] & 7) @ _CHECKSUM_PLACES + 64
    suspect = (headers.sum(axis=1, dtype=np.uint16) != stated) | (sizes < 0) | (kinds == _UNSUPPORTED)
    for row in suspect.nonzero()[0].tolist():
        header = headers[row].tobytes()
        if header == bytes(BLOCK):
            return row, ""  # The end of an archive whose headers have no magic.
        if sizes[row] < 0 or not _checksum_holds(header):
            return row, f"a header with a bad checksum or size: it is damaged, or not a plain tar. {_DAMAGED}"
        if kinds[row] == _UNSUPPORTED:
            return row, _SPARSE
    return len(headers), ""


def _checksum_holds(header: bytes) -> bool:
    stated = _number(header[_CHECKSUM])
    summed = header[: _CHECKSUM.start] + b" " * 8 + header[_CHECKSUM.stop :]
    return stated == sum(summed) or stated == sum(memoryview(summed).cast("b"))  # Old tars sum signed bytes.


def _that_matter(blocks: Rows, headers: Rows, places: Integers, sizes: Integers, rows: Integers) -> list[int]:
    """Many writers give every member a PAX header that holds only times. One search rules them all out."""
    if not len(rows):
        return []
    lengths = sizes[rows]
    texts = blocks[places[rows] + 1, : max(1, lengths.max())]
    last_bytes = texts[np.arange(len(rows)), np.minimum(lengths, BLOCK) - 1]
    matters = (headers[:, _TYPE][rows] != ord("x")) | (lengths > BLOCK) | (last_bytes != ord("\n"))
    for mark in (b"h=", b"z"):  # As in "path=", "size=" and "GNU.sparse.realsize=".
        if mark in texts.tobytes():
            matters |= np.strings.find(strings(texts), mark) >= 0
    return list(rows[matters].tolist())


def _extension(type_flag: int, data: bytes) -> tuple[bytes | None, int | None, str]:
    """The name and size that an extension header gives to the next entry, or its fault."""
    records = {}
    if type_flag == ord("L"):
        records[b"path"] = data.split(b"\0")[0]
    elif type_flag != ord("K"):
        position = 0
        while (match := _PAX_RECORD.match(data, position)) and position + int(match[1]) > match.end():
            position += int(match[1])
            records[match[2]] = data[match.end() : position - 1]
        if position != len(data):
            return None, None, f"a damaged PAX header. {_DAMAGED}"
    if b"GNU.sparse.size" in records or b"GNU.sparse.realsize" in records:
        return None, None, _SPARSE
    name, size = records.get(b"path", b""), records.get(b"size")
    if len(name) > _MAX_NAME_BYTES or b"\0" in name or (size and not (size.isdigit() and len(size) < 19)):
        return None, None, f"an extension header with an impossible name or size. {_DAMAGED}"
    return name, int(size) if size else None, ""


def _names(headers: Rows, rows: Integers, long_names: dict[int, bytes]) -> Rows:
    names: Rows = headers[rows, : _NAME_BYTES + 1]
    names[:, _NAME_BYTES] = 0
    lengths = (names == 0).argmax(axis=1)
    for entry in headers[:, _PREFIX][rows].nonzero()[0].tolist():
        header = headers[rows[entry]].tobytes()
        if header[_MAGIC] == b"ustar\0":  # GNU headers keep times in the same place.
            prefix = header[_PREFIX:500].split(b"\0")[0]
            long_names.setdefault(entry, prefix + b"/" + header[: lengths[entry]])
    names = heads(names[:, : lengths.max() + 1], lengths)
    if long_names:
        width = max(names.shape[1], max(map(len, long_names.values())) + 1)
        widened = strings(names).astype(f"S{width}")
        widened[list(long_names)] = list(long_names.values())
        names = widened.view(np.uint8).reshape(-1, width)
    return names

"""Finding where the records of a text file are, a block of bytes at a time, without parsing them."""

import codecs
import mmap
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StorageError
from feedline.storage.paths import File
from feedline.storage.ranges import Integers
from feedline.storage.window import Window

type Bytes = NDArray[np.uint8]

WHITESPACE = b" \t\r\n\v\f"
BLOCK_BYTES = 1 << 18
_MOST_BLOCKS, _ENOUGH_RECORDS = 4, 4096  # Long records come in larger blocks, while the CPU's cache holds one.
_STEP_BYTES = _MOST_BLOCKS * BLOCK_BYTES
_UNMEASURED_BYTES = 1 << 23  # A longer record is measured before it is held.
_SEPARATOR_BYTES = 3  # the most that must be seen beside a record to know that it is whole
_LF, _CR = b"\n\r"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Cuts(NamedTuple):
    """The whole records at the front of some bytes, blank ones too."""

    starts: Integers
    stops: Integers
    ends: Integers  # where to go on, which may be after a separator
    lines: Integers  # how many stand before each record
    line_count: int  # up to the last end
    opening: bytes  # If there is no record: a few bytes that leave open what the data leaves open, such as a quote.


# The flag says that the file ends with these bytes. Raises ValueError if they cannot begin a record.
type Cut = Callable[[Bytes, bool], Cuts]


@dataclass(frozen=True)
class Spans:
    """Record `i` is `data[starts[i]:stops[i]]`."""

    data: bytes | mmap.mmap
    starts: Integers
    stops: Integers

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | NDArray[np.bool_]) -> Spans:
        return Spans(self.data, self.starts[which], self.stops[which])

    def whole(self) -> memoryview:
        """All the records, with what stands between them."""
        return memoryview(self.data)[self.starts[0] : self.stops[-1]]

    def gaps(self) -> Integers:
        return self.starts[1:] - self.stops[:-1]

    def each(self) -> list[bytes]:
        data = self.data
        return [data[start:stop] for start, stop in zip(self.starts.data, self.stops.data, strict=True)]


class Found(NamedTuple):
    """Records, and their places in the file. The spans' data is overwritten when the next are found."""

    spans: Spans
    offsets: Integers
    ends: Integers
    lines: Integers  # from 1; 0 where the line is not known

    def only(self, which: slice | NDArray[np.bool_]) -> Found:
        return Found(self.spans[which], self.offsets[which], self.ends[which], self.lines[which])

    def name(self, at: int) -> str:
        return place(self.offsets[at], self.lines[at])


def find_records(
    file: File, offset: int, cut: Cut, blank: bytes | None, limit: int, counts_lines: bool = True
) -> Generator[Found]:
    """Leaves out records that have nothing but bytes of `blank`."""
    line = int(counts_lines and offset == 0)
    with closing(Window(file)) as window, ExitStack() as stack:
        scout = cache(lambda: stack.enter_context(closing(Window(file))))
        offset = offset or _start_of_text(window)
        size, is_last = BLOCK_BYTES, False
        while not is_last:
            held = window.move(offset, size)
            data = np.frombuffer(window.buffer, np.uint8, held)
            try:
                cuts = cut(data, False)
                if is_last := held < size and not len(cuts.ends):
                    window.check_end()
                    cuts = cut(data, True)
                elif not len(cuts.ends):
                    size = 2 * size if size < _UNMEASURED_BYTES else _measure(scout(), offset, cut, limit)
                    if not size:
                        raise too_large(file, place(offset, line), limit)
            except ValueError as error:
                raise damaged(file, place(offset, line), error) from error
            if not len(cuts.ends):
                continue
            spans = Spans(window.buffer, cuts.starts, cuts.stops)
            found = Found(spans, offset + cuts.starts, offset + cuts.ends, (cuts.lines + line) * bool(line))
            over = np.flatnonzero(cuts.stops - cuts.starts > limit)
            good = found.only(slice(over[0])) if len(over) else found
            if blank is not None:
                good = _without_blank(good, data, blank)
            if len(good.spans):
                yield good
            if len(over):
                raise too_large(file, found.name(int(over[0])), limit)
            offset += int(cuts.ends[-1])
            line += cuts.line_count if line else 0
            blocks = _ENOUGH_RECORDS * int(cuts.ends[-1]) // (len(cuts.ends) * BLOCK_BYTES)
            size = max(BLOCK_BYTES * min(max(blocks, 1), _MOST_BLOCKS), window.end - offset)


def _start_of_text(window: Window) -> int:
    held = window.move(0, len(_LFS_POINTER))
    if (head := window.buffer[:held]) == _LFS_POINTER:  # Its three lines would pass for text or CSV.
        raise StorageError(f"{window.file.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def _measure(scout: Window, offset: int, cut: Cut, limit: int) -> int:
    """How many bytes from `offset` on hold a whole record, or 0 if it is too long. Holds one block at a time."""
    size, opening = 0, b""
    while size <= limit + _SEPARATOR_BYTES:
        held = scout.move(offset + size, BLOCK_BYTES)
        cuts = cut(np.frombuffer(opening + scout.buffer[:held], np.uint8), False)
        if len(cuts.ends) or not held:
            if not held:
                scout.check_end()
            length = size - len(opening) + int(cuts.stops[0]) if held else size
            return size + held + 1 if length <= limit + _SEPARATOR_BYTES else 0
        size, opening = size + held, cuts.opening
    return 0


def _without_blank(found: Found, data: Bytes, blank: bytes) -> Found:
    spans, is_blank = found.spans, one_of(blank)
    is_empty = spans.stops == spans.starts
    doubtful = is_blank.take(data.take(spans.starts)) & is_blank.take(data.take(spans.stops - 1))
    if not (doubtful | is_empty).any():
        return found
    kept = ~is_empty
    doubtful &= kept
    kept[doubtful] = [bool(record.strip(blank)) for record in spans[doubtful].each()]
    return found.only(kept)


def cut_lines(data: Bytes, is_last: bool) -> Cuts:
    """A line ends with LF, CRLF or CR, as for `open`."""
    controls = positions(data, lambda part: part <= _CR)
    kinds = data.take(controls)
    if (kinds == _CR).any():
        is_break = (kinds == _LF) | (kinds == _CR)
        if data[-1] == _CR and not is_last:
            is_break[-1] = False  # Its LF may be in the next block.
        breaks, kinds = controls[is_break], kinds[is_break]
        pairs = np.flatnonzero((kinds[:-1] == _CR) & (kinds[1:] == _LF) & (np.diff(breaks) == 1))
        stops, ends = np.delete(breaks, pairs + 1), np.delete(breaks, pairs) + 1
    else:
        stops = controls[kinds == _LF]
        ends = stops + 1
    if is_last and len(data) > (ends[-1] if len(ends) else 0):
        stops, ends = np.append(stops, len(data)), np.append(ends, len(data))
    opening = b"\r" if data[-1:].tobytes() == b"\r" else b""
    return Cuts(np.concatenate(([0], ends))[:-1], stops, ends, np.arange(len(ends)), len(ends), opening)


def join_lines(lines: Cuts, is_end: NDArray[np.bool_], is_last: bool, opening: bytes) -> Cuts:
    """Records of several lines. The end of the file ends one too, and leaves the complaint to the parser."""
    is_end[-1:] |= is_last
    lasts = np.flatnonzero(is_end)
    bounds = np.append(0, lasts + 1)
    firsts = bounds[:-1]
    return Cuts(lines.starts[firsts], lines.stops[lasts], lines.ends[lasts], firsts, int(bounds[-1]), opening)


def positions(data: Bytes, test: Callable[[Bytes], NDArray[np.bool_]]) -> Integers:
    """Where `test` holds. It works in steps, so that a huge record needs no mask of its own size."""
    if len(data) > _STEP_BYTES:
        steps = range(0, len(data), _STEP_BYTES)
        return np.concatenate([positions(data[at : at + _STEP_BYTES], test) + at for at in steps])
    mask = test(data)
    if len(mask) % 8 or np.count_nonzero(mask[:4096]) > 32:
        return mask.nonzero()[0]
    # Rare bytes are found three times as fast by looking at eight at once.
    words = mask.view(np.uint64)
    hits = (words != 0).nonzero()[0]
    within = words.take(hits).view(np.bool_).nonzero()[0]
    found: Integers = hits.take(within >> 3) * 8 + (within & 7)
    return found


@cache
def one_of(members: bytes) -> NDArray[np.bool_]:
    """A table that says for each value of a byte whether it is among `members`."""
    table = np.zeros(256, bool)
    table[list(members)] = True
    return table


def place(offset: int, line: int) -> str:
    return f"line {line}" if line else f"the record at byte {offset}"


def damaged(file: File, where: str, error: ValueError) -> StorageError:
    return StorageError(f"{file.path} cannot be read at {where}: {error}")


def too_large(file: File, where: str, limit: int) -> StorageError:
    return StorageError(
        f"In {file.path}, {where} is longer than {limit} bytes. "
        "Raise the format's max_record_bytes, or look there for a quote or bracket that is never closed."
    )

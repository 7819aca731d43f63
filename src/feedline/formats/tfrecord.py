"""TFRecord files. Each record is a length of 8 bytes, its CRC, the data, and the data's CRC."""

import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import StorageError
from feedline.extras import require
from feedline.formats.examples import parse, serialize
from feedline.formats.plain_examples import parse_plain
from feedline.storage import Block, File, FileIndex, Index, Window, read_ranges
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES

_WINDOW_BYTES = 1 << 20
_HEAD, _TAIL = 12, 4
_HEADER = np.dtype([("length", "V8"), ("crc", "<u4")])
_length_at = struct.Struct("<Q").unpack_from
_AGAIN = "Copy or write the file again."


@dataclass(frozen=True)
class TFRecord:
    """Each `Example` or `SequenceExample` is a dict, or with `raw`, each record is bytes. CRCs are checked.

    Numbers come as flat arrays of int64 or float32, strings as a list of bytes, and a feature list as a list of
    those. The features named in `scalars` come as their only value. If it is None, every lone string does.
    """

    _: KW_ONLY
    raw: bool = False
    scalars: Collection[str] | None = None
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, repr=False)

    extensions = (".tfrecord", ".tfrecords", ".tfrec")
    holds_gil = True

    def __post_init__(self) -> None:
        if self.scalars is not None:
            names = [self.scalars] if isinstance(self.scalars, str) else self.scalars
            object.__setattr__(self, "scalars", tuple(sorted(set(names))))

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        with closing(Window(file)) as window:
            for frames in _find_frames(window, offset, self.max_record_bytes):
                offsets, sizes, crcs = frames.T
                starts, buffer = offsets + (_HEAD - window.start), window.buffer
                records = [buffer[start:end] for start, end in zip(starts.data, (starts + sizes).data, strict=True)]
                samples, fault = self._samples(records, crcs)
                if samples:
                    ends = (offsets + sizes + (_HEAD + _TAIL))[: len(samples)]
                    yield Block(samples, ends.tolist(), partial(_name, offsets))
                if fault:
                    raise _damaged(file, offsets[len(samples)], fault)

    def index(self, file: File) -> FileIndex:
        with closing(Window(file)) as window:
            frames = [np.empty((0, 3), np.int64), *_find_frames(window, 0, self.max_record_bytes)]
        return FileIndex({"records": np.concatenate(frames)})

    def read(self, index: Index, records: Integers) -> list[Any]:
        numbers = index.file_numbers(records)
        offsets, sizes, crcs = index.tables["records"].take(records, axis=0).T
        if sizes[worst := sizes.argmax()] > self.max_record_bytes:
            raise _too_large(index.files[numbers[worst]], offsets[worst], sizes[worst])
        samples, fault = self._samples(read_ranges(index.files, numbers, offsets + _HEAD, sizes), crcs)
        if fault:
            raise _damaged(index.files[numbers[len(samples)]], offsets[len(samples)], fault)
        return samples

    def name(self, index: Index, record: int) -> str:
        return _name(index.tables["records"][:, 0], record)

    def _samples(self, records: list[bytes], crcs: Integers) -> tuple[list[Any], str]:
        """The samples before the first bad record, and what is wrong with that one."""
        good = _count_good(records, crcs)
        fault = f"its data fails the CRC check. {_AGAIN}" if good < len(records) else ""
        if self.raw:
            return records[:good], fault
        if plain := parse_plain(records[:good], self.scalars):
            return plain, fault
        samples: list[Any] = []
        try:
            for record in records[:good]:
                samples.append(parse(record, self.scalars))
        except ValueError as error:
            fault = f"{error}. fl.TFRecord(raw=True) gives the records as bytes."
        return samples, fault


def encode(sample: Any) -> bytes:
    """One whole record: bytes as they are, or a dict as an `Example`."""
    if not isinstance(sample, Mapping | bytes | bytearray | memoryview):
        raise TypeError(f"A TFRecord holds dicts or bytes, not a {type(sample).__name__}. Add a map.")
    data = serialize(sample) if isinstance(sample, Mapping) else bytes(sample)
    length, crc = len(data).to_bytes(8, "little"), require("google_crc32c", "tfrecord").value
    return b"".join(
        [length, _masked(crc(length)).to_bytes(4, "little"), data, _masked(crc(data)).to_bytes(4, "little")]
    )


def _find_frames(window: Window, position: int, limit: int) -> Iterator[Integers]:
    """Rows of offset, data size and data CRC, while the window holds those records. Raises after the last good one."""
    size = _WINDOW_BYTES
    while held := window.move(position, size):
        buffer, bounds, at, last = window.buffer, [0], 0, held - _HEAD
        while at <= last:
            bounds.append(at := at + _length_at(buffer, at)[0] + (_HEAD + _TAIL))
        starts = np.array(bounds[:-1], np.int64)
        headers = _gather(window, _HEADER, starts)
        sizes = headers["length"].view("<u8")
        # Lengths were followed unchecked, so all that comes after a bad one is nonsense.
        checked = _count_good(headers["length"].tolist(), headers["crc"])
        allowed = int(np.append(sizes[:checked] > limit, True).argmax())
        if whole := min(allowed, len(starts) - (at > held)):
            ends = np.array(bounds[1 : whole + 1])
            crcs = _gather(window, np.dtype("<u4"), ends - _TAIL)
            yield np.column_stack([starts[:whole] + position, sizes[:whole].astype(np.int64), crcs])
        position += bounds[whole]
        if allowed < checked:
            raise _too_large(window.file, position, sizes[allowed])
        if checked < len(starts):
            hint = _AGAIN if position else "If it is a compressed TFRecord file, end its name in .gz."
            raise _damaged(window.file, position, f"its length fails the CRC check. {hint}")
        if held < size and bounds[whole] < held:
            window.check_end()
            raise _damaged(window.file, position, f"the file is cut short. {_AGAIN}")
        size = max(_WINDOW_BYTES, at - bounds[whole])
    window.check_end()


def _gather(window: Window, dtype: np.dtype[Any], places: Integers) -> Any:
    """The values that begin at these bytes of the window, aligned or not."""
    count = max(len(window.buffer) - dtype.itemsize + 1, 0)
    return np.ndarray((count,), dtype, window.buffer, strides=(1,))[places]


def _count_good(parts: list[bytes], expected: Any) -> int:
    crcs = np.fromiter(map(require("google_crc32c", "tfrecord").value, parts), np.int64, len(parts))
    return int(np.append(_masked(crcs) != expected, True).argmax())


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _name(offsets: Integers, number: int) -> str:
    return f"the record at byte {offsets[number]}"


def _damaged(file: File, offset: int, fault: str) -> StorageError:
    return StorageError(f"In {file.path}, the record at byte {offset} cannot be read: {fault}")


def _too_large(file: File, offset: int, size: int) -> StorageError:
    return _damaged(file, offset, f"its {size} bytes are over the limit. Raise fl.TFRecord(max_record_bytes=...).")

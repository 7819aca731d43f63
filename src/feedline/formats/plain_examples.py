"""Many small `Example`s at once, with array arithmetic. Protobuf spends most of its time on wrapper objects.

It takes only the plain form, in which each feature is one string or one packed list of numbers.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.examples import parse_integers, shaped
from feedline.storage.ranges import Integers

_FIRST, _SECOND, _THIRD = b"\x0a\x12\x1a"  # the tags of fields that have a length
_LEAST_RECORDS, _MOST_BYTES = 48, 1 << 14
_text = functools.lru_cache(maxsize=4096)(bytes.decode)


def parse_plain(records: list[bytes], scalars: Collection[str] | None) -> list[dict[str, Any]] | None:
    """What `examples.parse` gives for each record, or None if it must do the work itself."""
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    if len(records) < _LEAST_RECORDS or sizes.max() > _MOST_BYTES:
        return None
    joined, ends = b"".join(records), sizes.cumsum()
    data = np.frombuffer(joined, np.uint8)
    samples: list[dict[str, Any]] = [{} for _ in records]
    try:
        at, _ = _field(data, ends - sizes, _FIRST, ends)
        while len(rows := np.flatnonzero(at < ends)):  # once for each feature, in all records together
            entry, entry_end = _field(data, at[rows], _FIRST)
            name, name_end = _field(data, entry, _FIRST)
            feature, _ = _field(data, name_end, _SECOND, entry_end)
            values, _ = _field(data, feature, kinds := data[feature], entry_end)
            starts, _ = _field(data, values, _FIRST, entry_end)
            names = [_text(joined[start:end]) for start, end in zip(name.data, name_end.data, strict=True)]
            parts = [joined[start:end] for start, end in zip(starts.data, entry_end.data, strict=True)]
            for row, key, value in zip(rows.data, names, _values(parts, kinds), strict=True):
                if scalars is not None:
                    value = shaped([value] if type(value) is bytes else value, key, scalars)
                samples[row][key] = value
            at[rows] = entry_end
    except ValueError, IndexError:
        return None
    return samples if (at == ends).all() else None


def _field(data: NDArray[np.uint8], at: Integers, tag: Any, ends: Integers | None = None) -> tuple[Integers, Integers]:
    """Where the contents of the fields at `at` start and end. Two bytes of length are enough for a small record."""
    low, high = data[at + 1].astype(np.int64), data.take(at + 2, mode="clip").astype(np.int64)
    is_long = low >> 7
    starts, sizes = at + 2 + is_long, low & 127 | (high * is_long) << 7
    if (data[at] != tag).any() or sizes.max() >= 1 << 14 or (ends is not None and (starts + sizes != ends).any()):
        raise ValueError("not the plain form")
    return starts, starts + sizes


def _values(parts: list[Any], kinds: NDArray[np.uint8]) -> list[Any]:
    for kind in set(kinds.tolist()) - {_FIRST}:
        rows = np.flatnonzero(kinds == kind).tolist()
        packed = [parts[row] for row in rows]
        joined, bounds = b"".join(packed), np.cumsum([0, *map(len, packed)])
        if kind == _SECOND and not (bounds % 4).any():
            numbers, cuts = np.frombuffer(joined, "<f4"), (bounds // 4).tolist()
        elif kind == _THIRD and (is_last := np.frombuffer(b"\0" + joined, np.uint8) < 128)[bounds].all():
            numbers, cuts = parse_integers(joined), is_last[1:].nonzero()[0].searchsorted(bounds).tolist()
        else:
            raise ValueError("not the plain form")
        for row, start, end in zip(rows, cuts, cuts[1:], strict=False):
            parts[row] = numbers[start:end].copy()  # A view would keep the whole block alive.
    return parts

"""Indexes an archive's samples, and reads them by number.

The tables, with row numbers counted within each file:
    records  first member, number of members, first byte of the key, its length
    members  offset, size, and the field as a number among the labels
    keys     UTF-8, with a zero after each key
"""

from collections.abc import Collection
from contextlib import closing
from typing import Any

import numpy as np

from feedline.formats.tar.members import KEY, find_members, too_large, twice
from feedline.formats.tar.names import to_text
from feedline.order.ranges import spread
from feedline.storage.index import FileIndex, Index
from feedline.storage.paths import File
from feedline.storage.ranges import Integers, read_ranges
from feedline.storage.window import Window


def build(file: File, fields: Collection[str] | None) -> FileIndex:
    keys: dict[str, int] = {}
    labels = {KEY: 0}
    parts = [np.empty((0, 4), dtype=np.int64)]
    with closing(Window(file)) as window:
        for found in find_members(window, 0, fields, None):
            samples = np.array([keys.setdefault(key, len(keys)) for key in found.keys])
            numbers = np.array([labels.setdefault(field, len(labels)) for field in found.fields], np.int64)
            parts.append(np.column_stack([samples[found.runs], found.offsets, found.sizes, numbers]))
    members = np.concatenate(parts)
    members = members[members[:, 0].argsort(kind="stable")]

    # Label 0 stands for the key itself, which no member may replace.
    pairs = np.append(members[:, 0] * len(labels) + members[:, 3], np.arange(len(keys)) * len(labels))
    pairs.sort()
    if len(repeated := pairs[1:][pairs[1:] == pairs[:-1]]):
        sample, label = divmod(repeated[0], len(labels))
        raise twice(file, list(keys)[sample], list(labels)[label])

    counts = np.bincount(members[:, 0], minlength=len(keys))
    text = np.frombuffer("\0".join([*keys, ""]).encode(errors="surrogateescape"), np.uint8)
    key_ends = np.flatnonzero(text == 0) + 1
    key_sizes = np.diff(key_ends, prepend=0)
    records = np.column_stack([counts.cumsum() - counts, counts, key_ends - key_sizes, key_sizes])
    return FileIndex({"records": records, "members": members[:, 1:], "keys": text}, list(labels))


def read(index: Index, records: Integers, limit: int) -> list[dict[str, Any]]:
    numbers = index.file_numbers(records)
    rows = index.tables["records"].take(records, axis=0)
    samples: list[dict[str, Any]] = [{KEY: key} for key in _keys(index, numbers, rows)]

    counts = rows[:, 1]
    places, _ = spread(index.starts["members"][numbers] + rows[:, 0], counts)
    offsets, sizes, labels = index.tables["members"].take(places, axis=0).T
    numbers = numbers.repeat(counts)
    fields = index.labels[index.starts["labels"][numbers] + labels].tolist()
    owners = np.fromiter(samples, object, len(samples)).repeat(counts).tolist()
    if sizes.max(initial=0) > limit:
        worst = sizes.argmax()
        raise too_large(index.files[numbers[worst]], owners[worst][KEY], fields[worst], sizes[worst])
    values = read_ranges(index.files, numbers, offsets, sizes)
    for sample, field, value in zip(owners, fields, values, strict=True):
        sample[field] = value
    return samples


def key(index: Index, record: int) -> str:
    records = np.array([record])
    return _keys(index, index.file_numbers(records), index.tables["records"][records])[0]


def _keys(index: Index, numbers: Integers, rows: Integers) -> list[str]:
    places, _ = spread(index.starts["keys"][numbers] + rows[:, 2], rows[:, 3])
    return to_text(index.tables["keys"].take(places).tobytes()).split("\0")[:-1]

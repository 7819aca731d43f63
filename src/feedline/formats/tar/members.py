"""The WebDataset convention: which entries belong to samples, and their keys and fields."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StorageError
from feedline.formats.tar.headers import LINK, OTHER, Entries, Rows, padded, walk
from feedline.storage.paths import File
from feedline.storage.ranges import Integers
from feedline.storage.window import Window

KEY = "__key__"


@dataclass(frozen=True)
class Members:
    """Runs of members that share a key, and the wanted members of those runs."""

    keys: list[str]
    ends: Integers
    runs: Integers  # For each wanted member, as are the rest.
    fields: list[str]
    offsets: Integers
    sizes: Integers


def to_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def twice(file: File, key: str, field: str) -> StorageError:
    return StorageError(
        f"{file.path} has the field {field!r} twice for key {key!r}. Give each sample a key of its own."
    )


def too_large(file: File, key: str, field: str, size: int) -> StorageError:
    return StorageError(
        f"{file.path} has a field {field!r} of {size} bytes for key {key!r}, which is over the limit. "
        "Raise fl.Tar(max_member_bytes=...), or leave it out with fl.Tar(fields=...)."
    )


def find_members(
    window: Window, position: int, wanted: Collection[str] | None, read_limit: int | None
) -> Iterator[Members]:
    """Yields members while the window holds them. `read_limit` is None if their data will not be read."""
    for entries in walk(window, position, reads_data=read_limit is not None):
        rows, keys, fields = _split_names(entries)
        if not len(rows):
            continue
        offsets, sizes = entries.offsets[rows], entries.sizes[rows]
        taken = np.ones(len(rows), dtype=bool)
        if wanted is not None:
            taken = np.fromiter(map(set(wanted).__contains__, fields), bool, len(fields))
        refused = entries.kinds[rows] == LINK
        if read_limit is not None:
            refused |= sizes > read_limit
        refused &= taken
        if not refused.any():
            yield _group(keys, fields, offsets, sizes, taken)
            continue
        # The refused member's key still shows whether the sample before it is whole.
        row = int(refused.argmax())
        taken[row] = False
        upto = slice(row + 1)
        yield _group(keys[upto], fields[upto], offsets[upto], sizes[upto], taken[upto])
        if entries.kinds[rows[row]] != LINK:
            raise too_large(window.file, to_text(keys[row]), fields[row], sizes[row])
        raise StorageError(
            f"{window.file.path} has a link, not data, as field {fields[row]!r} of key {to_text(keys[row])!r}. "
            "Write the archive again with tar --dereference --hard-dereference."
        )


def _split_names(entries: Entries) -> tuple[Integers, NDArray[np.bytes_], list[str]]:
    """Gives the entries that belong to samples, with their keys and fields."""
    names = entries.names
    width = names.shape[1]
    while (dotted := _strings(names).astype("S2") == b"./").any():
        names = _tails(names, 2 * dotted)
    columns = np.arange(width, dtype=np.int16)
    bases = np.strings.rfind(_strings(names), b"/") + 1
    dots = np.strings.find(_strings(names), b".", bases)
    fields = _strings(_tails(names, dots + 1))
    rows = np.flatnonzero((dots > bases) & (entries.kinds != OTHER) & (fields != b""))
    keys = _strings(names * (columns < dots.astype(np.int16)[:, None]))
    raw_fields = fields[rows].tolist()
    texts = {field: to_text(field) for field in set(raw_fields)}
    return rows, keys[rows], list(map(texts.__getitem__, raw_fields))


def _strings(names: Rows) -> NDArray[np.bytes_]:
    return names.view(f"S{names.shape[1]}")[:, 0]


def _tails(names: Rows, starts: Integers) -> Rows:
    """Drops the first `starts[i]` bytes of each name."""
    count, width = names.shape
    spaced = np.zeros((count, 2 * width), dtype=np.uint8)
    spaced[:, :width] = names
    from_any_byte = np.ndarray((spaced.size - width + 1,), f"S{width}", spaced, strides=(1,))
    tails = from_any_byte[np.arange(0, spaced.size, 2 * width) + starts]
    return tails.view(np.uint8).reshape(count, width)


def _group(
    keys: NDArray[np.bytes_], fields: list[str], offsets: Integers, sizes: Integers, taken: NDArray[np.bool_]
) -> Members:
    is_last = np.ones(len(keys), dtype=bool)
    is_last[:-1] = keys[1:] != keys[:-1]
    runs = is_last.cumsum() - is_last
    texts = to_text(b"\0".join(keys[is_last].tolist())).split("\0")
    ends = (offsets + padded(sizes))[is_last]
    if taken.all():
        return Members(texts, ends, runs, fields, offsets, sizes)
    fields = list(compress(fields, taken.tolist()))
    return Members(texts, ends, runs[taken], fields, offsets[taken], sizes[taken])

"""The WebDataset convention: which entries belong to samples, and their keys and fields."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StorageError
from feedline.formats.tar.headers import LINK, OTHER, Entries, padded, walk
from feedline.formats.tar.names import Strings, heads, shared_texts, strings, tails, to_text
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


def twice(file: File, key: str, field: str) -> StorageError:
    return StorageError(
        f"{file.path} has the field {field!r} twice for key {key!r}. Give each sample a key of its own."
    )


def too_large(file: File, key: str, field: str, size: int) -> StorageError:
    return StorageError(
        f"{file.path} has a field {field!r} of {size} bytes for key {key!r}, which is over the limit. "
        "Raise fl.Tar(max_record_bytes=...), or leave it out with fl.Tar(fields=...)."
    )


def find_members(
    window: Window, position: int, wanted: Collection[str] | None, read_limit: int | None
) -> Iterator[Members]:
    """Yields members while the window holds them. `read_limit` is None if their data will not be read."""
    for entries in walk(window, position, reads_data=read_limit is not None):
        rows, keys, fields = split_names(entries)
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
        key = to_text(keys[row])
        if entries.kinds[rows[row]] != LINK:
            raise too_large(window.file, key, fields[row], sizes[row])
        raise StorageError(
            f"{window.file.path} has a link, not data, as field {fields[row]!r} of key {key!r}. "
            "Write the archive again with tar --dereference --hard-dereference."
        )


def split_names(entries: Entries) -> tuple[Integers, Strings, list[str]]:
    """Gives the entries that belong to samples, with their keys and fields."""
    names = entries.names
    while b"./" in names.tobytes() and (dotted := np.strings.startswith(strings(names), b"./")).any():
        names = tails(names, 2 * dotted)
    bases = np.strings.rfind(strings(names), b"/") + 1 if b"/" in names.tobytes() else 0
    dots = np.strings.find(strings(names), b".", bases)
    fields = tails(names, dots + 1)
    rows = ((dots > bases) & (entries.kinds != OTHER) & (fields[:, 0] != 0)).nonzero()[0]
    return rows, strings(heads(names, dots)).take(rows), shared_texts(strings(fields).take(rows))


def _group(keys: Strings, fields: list[str], offsets: Integers, sizes: Integers, taken: NDArray[np.bool_]) -> Members:
    is_last = np.ones(len(keys), dtype=bool)
    is_last[:-1] = keys[1:] != keys[:-1]
    runs = is_last.cumsum() - is_last
    texts = to_text(b"\0".join(keys.compress(is_last).tolist())).split("\0")
    ends = (offsets + padded(sizes))[is_last]
    if taken.all():
        return Members(texts, ends, runs, fields, offsets, sizes)
    fields = list(compress(fields, taken.tolist()))
    return Members(texts, ends, runs[taken], fields, offsets[taken], sizes[taken])

"""Streams an archive's samples in flat memory."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from feedline.errors import StorageError
from feedline.formats.tar.headers import cut_short
from feedline.formats.tar.members import KEY, Members, find_members, twice
from feedline.storage.paths import File
from feedline.storage.records import Block
from feedline.storage.window import Window

# A sample waits until this much more has been read, in case its key comes back with another field.
_LOOKAHEAD_BYTES = 1 << 18
REMEMBERED_KEYS = 1024


def scan(file: File, offset: int, fields: Collection[str] | None, limit: int) -> Iterator[Block]:
    with closing(Window(file)) as window:
        pending = _Pending(window)
        try:
            for members in find_members(window, offset, fields, limit):
                pending.add(members)
                yield from pending.release(pending.count_settled(len(pending.ends)))
        except StorageError:
            yield from pending.release(pending.whole)
            raise
        yield from pending.release(len(pending.samples))


class _Pending:
    """Samples that were read and not yet yielded. If a fault comes, the first `whole` of them are good."""

    def __init__(self, window: Window) -> None:
        self.samples: list[dict[str, Any]] = []
        self.keys: list[str] = []
        self.ends: list[int] = []
        self.whole = 0
        self._window = window
        self._history = _KeyHistory()

    def add(self, members: Members) -> None:
        continued = self.keys[-1:] == members.keys[:1]
        first = len(self.samples) - continued
        keys = members.keys[continued:]
        self.keys += keys
        self.samples += [{KEY: key} for key in keys]
        self.ends[first:] = members.ends.tolist()
        self.whole = len(self.samples) - 1
        samples, window = self.samples[first:], self._window

        returning = self._history.first_returning(keys)
        good_runs = len(samples) if returning is None else returning + continued
        buffer = window.buffer
        starts = members.offsets - window.start
        cuts = members.runs.data, members.fields, starts.data, (starts + members.sizes).data
        for run, field, start, end in zip(*cuts, strict=True):
            sample = samples[run]
            if field in sample and run < good_runs:
                self.whole = first + run
                raise twice(window.file, sample[KEY], field)
            sample[field] = buffer[start:end]
        if returning is not None:
            self.whole = self.count_settled(first + good_runs)
            raise StorageError(
                f"{window.file.path} has members of key {keys[returning]!r} that are not next to each other, "
                "so it cannot be streamed. Use fl.read, or write it again in order (tar --sort=name)."
            )
        if members.fields and members.offsets[-1] + members.sizes[-1] > window.end:
            size = int(members.sizes[-1])
            data = samples[-1][members.fields[-1]] = window.take(int(members.offsets[-1]), size)
            if len(data) < size:
                raise cut_short(window)

    def count_settled(self, seen: int) -> int:
        """How many samples end well before the last of the first `seen`."""
        return bisect_right(self.ends, self.ends[seen - 1] - _LOOKAHEAD_BYTES)

    def release(self, count: int) -> Iterator[Block]:
        if count:
            block = Block(self.samples[:count], self.ends[:count], partial(_name, self.keys[:count]))
            del self.samples[:count], self.keys[:count], self.ends[:count]
            self.whole -= count
            yield block


def _name(keys: list[str], index: int) -> str:
    return f"key {keys[index]!r}"


class _KeyHistory:
    """Remembers the first keys of a scan, which catch an archive in no order at all, and the latest ones."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self._distinct: set[str] = set()

    def first_returning(self, keys: list[str]) -> int | None:
        """Adds `keys`, and gives the place of the first that is remembered already."""
        if len(self._keys) > 4 * REMEMBERED_KEYS:
            del self._keys[REMEMBERED_KEYS:-REMEMBERED_KEYS]
            self._distinct = set(self._keys)
        expected = len(self._distinct) + len(keys)
        self._keys += keys
        self._distinct.update(keys)
        if len(self._distinct) == expected:
            return None
        # The set holds some older keys too. They must not count, or the result would depend on block size.
        places: dict[str, int] = {}
        for place, key in enumerate(self._keys):
            if key in places and min(places[key] + 1, place - places[key]) <= REMEMBERED_KEYS:
                return place - (len(self._keys) - len(keys))
            places[key] = place
        return None

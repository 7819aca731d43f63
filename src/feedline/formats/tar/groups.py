"""ptar's convention: members that follow each other, one for each extension of a schema, whatever their stems."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import StorageError
from feedline.formats.tar.headers import LINK, OTHER, Entries, cut_short, padded, walk
from feedline.formats.tar.names import strings, to_text
from feedline.storage.paths import File
from feedline.storage.records import MAX_RECORD_BYTES, Block
from feedline.storage.window import Window

Member = tuple[Any, str]  # content and name

_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Groups:
    schema: tuple[str, ...]
    encoding: str | None
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)

    extensions = (".tar",)
    holds_gil = True

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        width, order, skipped = len(self.schema), None, False
        members: list[Member] = []
        slots, ends = np.empty(0, np.int64), np.empty(0, np.int64)
        with closing(Window(file)) as window:
            for entries in walk(window, offset, reads_data=True):
                all_slots = self._slots(entries)
                rows = (all_slots >= 0).nonzero()[0]
                skipped = skipped or len(rows) < len(all_slots)
                found, fault = self._read(window, entries, rows)
                rows = rows[: len(found)]
                members += found
                slots = np.concatenate([slots, all_slots[rows]])
                ends = np.concatenate([ends, entries.offsets[rows] + padded(entries.sizes[rows])])
                whole = len(members) // width
                order = order or slots[: width * bool(whole)].tolist()
                groups, misfit = self._group(file, members, slots[: whole * width].reshape(whole, width), order)
                if groups:
                    yield Block(groups, ends[width - 1 :: width].tolist(), partial(_name, [g[0][1] for g in groups]))
                if error := misfit or fault:
                    raise error
                members, slots, ends = members[whole * width :], slots[whole * width :], ends[whole * width :]
        if members:
            raise self._breach(file, members, "ends with")
        if skipped and not order and not offset:
            _log.warning("No member of %s has an extension of the schema %s.", file.path, list(self.schema))

    def _slots(self, entries: Entries) -> Any:
        """Each entry's place in the schema, or -1."""
        names, slots = strings(entries.names), np.full(len(entries.sizes), -1)
        lowered = strings(entries.names | 32 * (entries.names - ord("A") < 26).view(np.uint8))
        for slot, extension in sorted(enumerate(self.schema), key=lambda item: len(item[1])):
            slots[np.strings.endswith(lowered, extension.encode().lower())] = slot
        if b"._" in names.tobytes():  # what macOS adds beside each file
            slots[np.strings.startswith(names, b"._") | (np.strings.find(names, b"/._") >= 0)] = -1
        slots[entries.kinds == OTHER] = -1
        return slots

    def _read(self, window: Window, entries: Entries, rows: Any) -> tuple[list[Member], StorageError | None]:
        """The members before the first that cannot be read, and what is wrong with that one."""
        names = to_text(b"\0".join(strings(entries.names)[rows].tolist())).split("\0")
        starts, sizes, buffer = entries.offsets[rows] - window.start, entries.sizes[rows], window.buffer
        refused = (entries.kinds[rows] == LINK) | (sizes > self.max_record_bytes)
        count, fault = int(refused.argmax()) if refused.any() else len(rows), None
        contents: list[Any] = [buffer[a:b] for a, b in zip(starts[:count].data, (starts + sizes).data, strict=False)]
        if count < len(rows):
            what = "a link (write it with tar --dereference)" if sizes[count] == 0 else "over max_record_bytes"
            fault = StorageError(f"In {window.file.path}, the member {names[count]!r} is {what}.")
        elif count and window.start + starts[-1] + sizes[-1] > window.end:
            contents[-1] = window.take(int(entries.offsets[rows[-1]]), int(sizes[-1]))
            if len(contents[-1]) < sizes[-1]:
                contents, fault = contents[:-1], cut_short(window)
        if encoding := self.encoding:
            texts: list[str] = []
            try:
                texts += (content.decode(encoding) for content in contents)
            except UnicodeError as error:
                fault = StorageError(
                    f"In {window.file.path}, the member {names[len(texts)]!r} is not text: {error}. "
                    "Give its encoding, or encoding=None for bytes."
                )
            contents = texts
        return list(zip(contents, names, strict=False)), fault

    def _group(
        self, file: File, members: list[Member], slots: Any, order: list[int]
    ) -> tuple[list[Any], StorageError | None]:
        """A shard may use another order than the schema's. Where that changes, a member has gone missing."""
        width, fault = len(self.schema), None
        is_whole = (np.sort(slots) == np.arange(width)).all(axis=1)
        for row in (~is_whole | (slots != order).any(axis=1)).nonzero()[0].tolist() if len(slots) else ():
            group = members[row * width : (row + 1) * width]
            if not is_whole[row] or len({name.rpartition(".")[0] for _, name in group}) > 1:
                slots, fault = slots[:row], self._breach(file, group, "has")
                break
        groups = np.fromiter(members, object, slots.size).reshape(slots.shape)
        return np.take_along_axis(groups, slots.argsort(), 1).tolist(), fault

    def _breach(self, file: File, group: list[Member], verb: str) -> StorageError:
        return StorageError(
            f"{file.path} {verb} the members {', '.join(repr(name) for _, name in group)}, which are no group of "
            f"{list(self.schema)} like those before. Add the missing member, or change the schema."
        )


def _name(names: list[str], index: int) -> str:
    return f"the group of {names[index]!r}"

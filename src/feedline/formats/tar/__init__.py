"""Tar archives in the WebDataset convention."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from feedline.formats.tar import indexed, streamed
from feedline.storage.index import FileIndex, Index
from feedline.storage.paths import File
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES, Block


@dataclass(frozen=True)
class Tar:
    """Members that share a name up to its first dot are one sample.

    `v1/a.jpg` and `v1/a.seg.png` give `{"__key__": "v1/a", "jpg": b"...", "seg.png": b"..."}`.
    With `fields`, only those are read; a sample that lacks one still comes, without it.
    A member of more than `max_record_bytes` is an error.
    """

    fields: Collection[str] | None = None
    # Not in the repr: raising the limit must not invalidate a saved state.
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)

    extensions = (".tar",)
    holds_gil = True

    def __post_init__(self) -> None:
        if self.fields is not None:
            names = [self.fields] if isinstance(self.fields, str) else self.fields
            object.__setattr__(self, "fields", tuple(sorted({name.removeprefix(".") for name in names})))

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        return streamed.scan(file, offset, self.fields, self.max_record_bytes)

    def index(self, file: File) -> FileIndex:
        return indexed.build(file, self.fields)

    def read(self, index: Index, records: Integers) -> list[dict[str, Any]]:
        return indexed.read(index, records, self.max_record_bytes)

    def name(self, index: Index, record: int) -> str:
        return f"key {indexed.key(index, record)!r}"

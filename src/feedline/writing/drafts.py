"""A shard that is being written. It has a hidden name until it is whole."""

import os
import shutil
from contextlib import suppress
from typing import Any

from feedline.extras import require
from feedline.storage.compression import opener, split_compression
from feedline.writing.encoding import Record

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 16 << 20


class Draft:
    """`add` is called from one thread, and `finish` then from another."""

    def __init__(self, path: str, ending: bytes = b"") -> None:
        folder, name = os.path.split(path)
        self.path, self._ending = path, ending
        self._parts = [os.path.join(folder, f".{name}.{os.getpid()}.{step}") for step in ("part", "packed")]
        self._file = open(self._parts[0], "wb", _BUFFER_BYTES)  # noqa: SIM115
        self.size = self.count = 0
        self._keys: set[str] = set()

    def add(self, record: Record) -> None:
        if record.key in self._keys:
            raise ValueError(
                f"The key {record.key!r} would be in {self.path} twice. Make the keys differ, "
                "or remove '__key__' to have the samples numbered."
            )
        if record.key is not None:
            self._keys.add(record.key)
        self._write(record)
        self.size, self.count = self.size + record.size, self.count + 1

    def finish(self) -> None:
        self._end()
        self._file.close()
        whole = self._parts[0]
        if split_compression(self.path)[1]:
            whole = self._parts[1]
            with open(self._parts[0], "rb") as source, opener(self.path)(whole, "wb") as target:
                shutil.copyfileobj(source, target, _BUFFER_BYTES)
        with open(whole, "r+b") as written:
            os.fsync(written.fileno())  # or a power cut could leave the name on half a file
        os.replace(whole, self.path)

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        for part in self._parts:
            with suppress(FileNotFoundError):
                os.remove(part)

    def _write(self, record: Record) -> None:
        self._file.write(record.content)

    def _end(self) -> None:
        self._file.write(self._ending)


class ParquetDraft(Draft):
    """Held in memory, since a late row may bring a new column or widen a type."""

    def __init__(self, path: str) -> None:
        self._arrow = require("pyarrow", "parquet")
        super().__init__(path)
        self._groups: list[Any] = []
        self._rows: list[Any] = []
        self._group_ends = _ROW_GROUP_BYTES

    def _write(self, record: Record) -> None:
        if self.size >= self._group_ends:
            self._close_group()
        self._rows.append(record.content)

    def _close_group(self) -> None:
        try:
            self._groups.append(self._arrow.Table.from_struct_array(self._arrow.array(self._rows)))
        except (self._arrow.ArrowException, OverflowError) as error:
            raise self._unfit(error) from error
        self._rows, self._group_ends = [], self.size + _ROW_GROUP_BYTES

    def _end(self) -> None:
        if self._rows:
            self._close_group()
        groups, self._groups, start = self._groups or [self._arrow.table({})], [], 0
        try:
            table = self._arrow.concat_tables(groups, promote_options="permissive")
            with require("pyarrow.parquet", "parquet").ParquetWriter(self._file, table.schema) as writer:
                for group in filter(len, groups):
                    writer.write_table(table.slice(start, len(group)))
                    start += len(group)
        except self._arrow.ArrowException as error:
            raise self._unfit(error) from error
        if start != self.count:
            raise self._unfit("the samples have no fields")

    def _unfit(self, reason: object) -> TypeError:
        return TypeError(f"The samples for {self.path} do not make a table: {reason}. Give each field one type.")

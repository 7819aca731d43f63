"""A shard that is being written. It has a hidden name until it is whole."""

import os
import re
import shutil
from contextlib import closing, suppress
from typing import Any

from feedline.extras import require
from feedline.storage.compression import opener, split_compression
from feedline.writing.encoding import Record

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 16 << 20
HIDDEN_NAME = re.compile(r"\.(.+)\.\d+\.(?:part|packed)")  # around the name of the shard


class Draft:
    """`add` is called from one thread, and `finish` then from another."""

    def __init__(self, path: str, ending: bytes = b"") -> None:
        folder, name = os.path.split(path)
        self.path, self._ending = path, ending
        self._parts = [os.path.join(folder, f".{name}.{os.getpid()}.{step}") for step in ("part", "packed")]
        self.file = open(self._parts[0], "wb", _BUFFER_BYTES)  # noqa: SIM115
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
        self.file.close()
        whole = self._parts[0]
        if split_compression(self.path)[1]:
            whole = self._parts[1]
            with open(self._parts[0], "rb") as source, opener(self.path)(whole, "wb") as target:
                shutil.copyfileobj(source, target, _BUFFER_BYTES)
        with open(whole, "r+b") as written:
            os.fsync(written.fileno())  # or a power cut could leave the name on half a file
        os.replace(whole, self.path)

    def close(self) -> None:
        """Removes all but a finished shard."""
        self._keys.clear()
        with suppress(OSError):
            self.file.close()
        for part in self._parts:
            with suppress(FileNotFoundError):
                os.remove(part)

    def _write(self, record: Record) -> None:
        self.file.write(record.content)

    def _end(self) -> None:
        self.file.write(self._ending)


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
            raise _unfit(self.path, error) from error
        self._rows, self._group_ends = [], self.size + _ROW_GROUP_BYTES

    def _end(self) -> None:
        if self._rows:
            self._close_group()
        groups, self._groups, start = self._groups or [self._arrow.table({})], [], 0
        try:
            table = self._arrow.concat_tables(groups, promote_options="permissive")
            with require("pyarrow.parquet", "parquet").ParquetWriter(self.file, table.schema) as writer:
                for group in filter(len, groups):
                    writer.write_table(table.slice(start, len(group)))
                    start += len(group)
        except self._arrow.ArrowException as error:
            raise _unfit(self.path, error) from error
        if start != self.count:
            raise _unfit(self.path, "the samples have no fields")


def align_schemas(paths: list[str]) -> list[str]:
    """Rewrites the Parquet shards that lack a column or hold it in a narrower type, and returns their paths.

    Other readers take a folder's schema from its first file, and drop or refuse what does not fit.
    """
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    path, rewritten = paths[0], []
    try:
        schema = parquet.read_schema(path)
        for path in paths:
            schema = arrow.unify_schemas([schema, parquet.read_schema(path)], promote_options="permissive")
        for path in paths:
            if parquet.read_schema(path) != schema:
                _widen(path, schema)
                rewritten.append(path)
    except arrow.ArrowException as error:
        raise _unfit(path, error) from error
    return rewritten


def _widen(path: str, schema: Any) -> None:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with closing(Draft(path)) as draft:
        with parquet.ParquetFile(path) as old, parquet.ParquetWriter(draft.file, schema) as writer:
            for group in map(old.read_row_group, range(old.num_row_groups)):
                writer.write_table(arrow.concat_tables([schema.empty_table(), group], promote_options="permissive"))
        draft.finish()


def _unfit(path: str, reason: object) -> TypeError:
    return TypeError(f"The samples for {path} do not make a table: {reason}. Give each field one type.")

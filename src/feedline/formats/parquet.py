"""Parquet, decoded by pyarrow."""

import hashlib
import pickle
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise, starmap
from typing import Any

import numpy as np

from feedline.errors import StorageError
from feedline.extras import require
from feedline.formats.arrays import row_name, rows_in_a_block
from feedline.formats.arrow_columns import columns_of, take
from feedline.formats.partitions import ARROW_TYPES, partitions_of, with_partitions
from feedline.formats.row_groups import Opened, RowGroups, index_of, reading, source_of
from feedline.storage import Block, File, FileIndex, Index
from feedline.storage.compression import split_compression
from feedline.storage.ranges import Integers

type Pieces = Iterator[tuple[Integers, Any]]  # small tables, each with the numbers of its rows

_READ_BUFFER = 1 << 18
_GROUPS_AHEAD, _BYTES_AHEAD = 2, 1 << 23
_BLOCKS_AT_ONCE = 8  # Each call to pyarrow must win the GIL back.
_TRIAL_ROWS, _MOST_UNTRIED_ROWS = 64, 8192
_REPEATED_BYTES = 16  # Strings that take fewer each may be a few long ones.
_ROW_NUMBER = "feedline row number"


@dataclass(frozen=True)
class _Columns:
    """Those that are wanted of one file."""

    names: list[str]
    stored: list[str]
    partitions: dict[str, Any]

    def of(self, table: Any) -> Any:
        return with_partitions(table, self.partitions).select(self.names)


@dataclass(frozen=True, repr=False)
class Parquet(RowGroups):
    """Each row is a dict of `columns`, or of all.

    `filters` keeps some rows, and is what `pyarrow.parquet.read_table` takes: `[("lang", "==", "en")]` or an
    expression. `options` go to `pyarrow.parquet.ParquetFile`.
    Folders such as `year=2024/` are columns too: of text, unless `partition_types={"year": int}` says otherwise.
    """

    filters: Any = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    partition_types: Mapping[str, type] | None = field(default=None, kw_only=True, hash=False)

    extensions = (".parquet", ".pq")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(kind in ARROW_TYPES for kind in (self.partition_types or {}).values()):
            raise ValueError("The types of partitions are str, int, float and bool. Use map for any other.")
        if self.filters is not None:
            _ = self._condition  # so that a malformed one is refused here

    def __repr__(self) -> str:
        options = {key: value for key, value in sorted(self.options.items()) if key.startswith("coerce")}
        types = f", partition_types={sorted(self.partition_types.items())}" if self.partition_types else ""
        return f"Parquet(columns={self.columns}, filters={_described(self.filters)}, options={options}{types})"

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        with reading(file, "its footer"), source_of(file, sequential=True) as source:
            reader = self._reader(file, source)
            metadata = reader.metadata
            columns = self._columns(file, reader)
            firsts = accumulate((metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)), initial=0)
            groups = [(n, first) for n, (first, stop) in enumerate(pairwise(firsts)) if stop > max(first, offset)]

            def apart(group: int, first: int) -> Pieces:
                with source_of(file) as own:  # A reader serves one thread.
                    yield from self._pieces(file, self._reader(file, own, metadata), columns, group, first, offset)

            if file.is_local:
                each = _ahead(starmap(apart, groups))
            else:
                each = (self._pieces(file, reader, columns, group, first, offset) for group, first in groups)
            with closing(each):
                for rows, table in chain.from_iterable(each):
                    with reading(file, f"the rows from row {rows[0]} on"):
                        samples = columns_of(table)
                    yield Block(samples, (rows + 1).data, partial(_name, rows))

    def index(self, file: File) -> FileIndex:
        with reading(file, "its footer" if self.filters is None else "its filters' columns"), source_of(file) as source:
            reader, groups = self._reader(file, source), []
            columns = self._columns(file, reader)
            for group in range(reader.num_row_groups):
                if count := reader.metadata.row_group(group).num_rows:
                    kept = self._kept(file, reader, group)
                    left = count if kept is None else len(kept)
                    groups.append((left, group, left * _stored_bytes(reader, columns.stored, group) // count))
        return index_of(groups)

    def decode(self, opened: Opened, place: int) -> tuple[Any, int]:
        with source_of(file := opened.file) as source:
            reader = self._reader(file, source, opened.contents)
            opened.contents, columns = reader.metadata, self._columns(file, reader)
            self._row_bytes(file, reader, columns.stored, place)
            table = columns.of(reader.read_row_group(place, columns.stored, use_threads=file.is_local))
            if (kept := self._kept(file, reader, place)) is not None:
                table = take(table, kept)
        return table, table.get_total_buffer_size()

    def name(self, index: Index, record: int) -> str:
        return super().name(index, record) + ("" if self.filters is None else " of those that pass the filters")

    def _reader(self, file: File, source: Any, metadata: Any = None) -> Any:
        if split_compression(file.name)[1]:
            raise StorageError(f"{file.path} is compressed as a whole, which Parquet does not allow. Unpack it first.")
        # A remote file is read a whole column at a time, in order, so that fetching ahead works.
        options = {"buffer_size": _READ_BUFFER if file.is_local else 0, "pre_buffer": False}
        options |= {"page_checksum_verification": True, "metadata": metadata, **self.options}
        return require("pyarrow.parquet", "parquet").ParquetFile(source, **options)

    def _columns(self, file: File, reader: Any) -> _Columns:
        stored = reader.schema_arrow.names
        partitions = partitions_of(file, self.partition_types, stored)
        names = self.wanted(file, [*stored, *partitions]) if reader.metadata.num_rows else []
        wanted = {name: value for name, value in partitions.items() if name in names}
        return _Columns(names, [name for name in names if name not in wanted], wanted)

    def _pieces(self, file: File, reader: Any, columns: _Columns, group: int, row: int, offset: int) -> Pieces:
        """The group that begins with `row`, from the row `offset` on."""
        with reading(file, f"the group that begins with row {row}"):
            kept = self._kept(file, reader, group)
            if kept is not None and not len(kept := kept + row):
                return
            for batch in _batches(reader, group, columns.stored, self._row_bytes(file, reader, columns.stored, group)):
                first, row = row, row + len(batch)
                rows = np.arange(max(first, offset), row)
                if kept is not None:
                    rows = kept[kept.searchsorted(max(first, offset)) : kept.searchsorted(row)]
                if len(rows):
                    self.check_rows(file, batch, first)
                    table = require("pyarrow", "parquet").Table.from_batches([batch])
                    yield rows, take(columns.of(table), rows - first)

    def _row_bytes(self, file: File, reader: Any, names: list[str], group: int) -> int:
        """On average: that is all that is known before a group is decoded."""
        size = _stored_bytes(reader, names, group) // int(reader.metadata.row_group(group).num_rows)
        if size > self.max_record_bytes:
            raise self.too_large(file, f"a row of group {group}")
        return size

    @cached_property
    def _condition(self) -> Any:
        return require("pyarrow.parquet", "parquet").filters_to_expression(self.filters)

    def _kept(self, file: File, reader: Any, group: int) -> Integers | None:
        """The rows of a group that pass the filters."""
        if self.filters is None:
            return None
        # An expression tells its columns only through its text. One too many does no harm.
        text, present = str(self._condition), reader.schema_arrow.names
        partitions = partitions_of(file, self.partition_types, present)
        names = [name for name in present if name in text]
        table = reader.read_row_group(group, names if names or partitions else None, use_threads=False)
        table, present = with_partitions(table, partitions), [*present, *partitions]
        try:
            kept = table.append_column(_ROW_NUMBER, [np.arange(len(table))]).filter(self._condition)
        except (ValueError, TypeError, NotImplementedError) as error:
            reason = str(error).partition("\n")[0]
            reason += ". Folders' columns are text, unless partition_types names them." * bool(partitions)
            raise StorageError(
                f"The filters {text} do not fit {file.path}, whose columns are {present}: {reason}"
            ) from error
        return np.sort(np.asarray(kept[_ROW_NUMBER], np.int64))


def _batches(reader: Any, group: int, names: list[str], row_bytes: int) -> Iterator[Any]:
    """A group, in blocks. A long value that repeats is stored once, so rows that seem small are tried first."""
    size, meta = rows_in_a_block(row_bytes), reader.metadata.row_group(group)
    is_trial = min(size * _BLOCKS_AT_ONCE, meta.num_rows) > _MOST_UNTRIED_ROWS and any(
        chunk.physical_type == "BYTE_ARRAY" and chunk.total_uncompressed_size < _REPEATED_BYTES * chunk.num_values
        for chunk in map(meta.column, range(meta.num_columns))
    )
    for part in reader.iter_batches(_TRIAL_ROWS if is_trial else size * _BLOCKS_AT_ONCE, [group], names, False):
        if is_trial and len(part):
            # A dictionary comes whole with every part, so its size says nothing about a row's.
            held = sum(column.nbytes for column in part.columns if "dictionary<" not in str(column.type))
            size = rows_in_a_block(max(row_bytes, held // len(part)))
            reader.reader.set_batch_size(size * _BLOCKS_AT_ONCE)
        yield from (part.slice(at, size) for at in range(0, len(part), size))


def _ahead(groups: Iterator[Pieces]) -> Generator[Pieces]:
    """Begins the next groups on other threads, since decompression is most of the cost of Parquet."""
    pool = ThreadPoolExecutor(_GROUPS_AHEAD, "feedline-parquet")
    futures: deque[Future[Pieces]] = deque()
    try:
        for pieces in groups:
            futures.append(pool.submit(_begun, pieces))
            if len(futures) > _GROUPS_AHEAD:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _begun(pieces: Pieces) -> Pieces:
    done: deque[tuple[Integers, Any]] = deque()
    size = 0
    while size < _BYTES_AHEAD and (piece := next(pieces, None)):
        done.append(piece)
        size += piece[1].nbytes
    return chain((done.popleft() for _ in range(len(done))), pieces)  # so that each is freed once it is used


def _stored_bytes(reader: Any, names: list[str], group: int) -> int:
    """Encoded, but not compressed."""
    meta = reader.metadata.row_group(group)
    if len(names) == len(reader.schema_arrow):
        return int(meta.total_byte_size)
    chunks, starts = map(meta.column, range(meta.num_columns)), tuple(f"{name}." for name in names)
    return sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts))


def _name(rows: Integers, at: int) -> str:
    return row_name(0, rows[at])


def _described(filters: Any) -> str:
    """In full and alike in every process, which the reprs of sets, arrays and expressions are not."""
    if isinstance(filters, set | frozenset):
        return f"[{', '.join(sorted(map(_described, filters)))}]"
    if isinstance(filters, list | tuple):
        return f"[{', '.join(map(_described, filters))}]"
    if hasattr(filters, "tolist"):
        return _described(filters.tolist())
    if type(filters).__name__ == "Expression":
        return f"{filters} {hashlib.sha256(pickle.dumps(filters, 5)).hexdigest()[:16]}"
    return repr(filters)

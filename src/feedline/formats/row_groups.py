"""What Parquet and Arrow share: files whose rows are decoded a group at a time."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from feedline.arguments import byte_count
from feedline.errors import StorageError
from feedline.extras import require
from feedline.formats.arrays import counted, record_name, runs
from feedline.formats.arrow_columns import columns_of, take
from feedline.stages.values import Values, concatenate
from feedline.storage import File, FileIndex, Index
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES

_GROUP_OVERHEAD = 8192  # bytes, so that groups that are only mapped count too
_UNLUCKY = 16  # A shuffle over n groups all but surely comes back to each within this many times n rows.
_FIRST, _PLACE, _BYTES = range(3)  # the columns of the index's table "groups"


@dataclass(eq=False)
class Opened:
    """What was learnt of a file, kept for as long as one of its groups is."""

    file: File
    contents: Any = None


@dataclass(eq=False)
class _Group:
    opened: Opened
    lock: threading.Lock = field(default_factory=threading.Lock)
    table: Any = None
    size: int = 0


class _Decoded:
    """The groups that one process keeps. Time is counted in rows read.

    Reading in order keeps only the latest. Each time a dropped group is soon wanted again, all are kept longer.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self.opened: WeakValueDictionary[str, Opened] = WeakValueDictionary()
        self.last_used: dict[Hashable, int] = {}
        self.clock = self.patience = self.size = self.wasted = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Decoded, ()

    def advance(self, rows: int) -> int:
        with self.lock:
            self.clock += rows
            return self.clock - rows

    def use(self, file: File, key: Hashable) -> tuple[_Group, int | None]:
        """The group, perhaps still to be decoded, and when it was last used."""
        with self.lock:
            if key not in self.groups:
                self.groups[key] = _Group(self.opened.setdefault(file.path, Opened(file)))
            self.groups.move_to_end(key)
            last_used, self.last_used[key] = self.last_used.get(key), self.clock
            return self.groups[key], last_used

    def admit(
        self, key: Hashable, group: _Group, size: int, idle: int | None, now: int, count: int, limit: int
    ) -> bool:
        """Makes room for a group just decoded, one of `count`. Returns whether the limit has begun to hurt."""
        with self.lock:
            if self.groups.get(key) is group:
                group.size = size + _GROUP_OVERHEAD
                self.size += group.size
            soon = idle is not None and idle <= _UNLUCKY * min(count, limit // (size + _GROUP_OVERHEAD) + 1)
            if soon:
                self.patience = max(self.patience, 4 * (idle or 0))
            hurts = soon and size > 0 and self.size > limit
            self.wasted += hurts
            while len(self.groups) > 2:
                if self.size <= limit and now - self.last_used[next(iter(self.groups))] <= self.patience:
                    break
                self.size -= self.groups.popitem(last=False)[1].size
            return hurts and self.wasted == _UNLUCKY


@dataclass(frozen=True)
class RowGroups:
    """A subclass defines `scan`, `index` and `decode`."""

    columns: Collection[str] | None = None
    max_decoded_bytes: int | str = field(default=1 << 30, kw_only=True, repr=False)
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, kw_only=True, repr=False)
    _decoded: _Decoded = field(default_factory=_Decoded, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_decoded_bytes", byte_count("max_decoded_bytes", self.max_decoded_bytes))
        if (names := self.columns) is not None:
            names = [names] if isinstance(names, str) else sorted(names) if isinstance(names, set) else list(names)
            if not names:
                raise ValueError("columns is empty. Name some, or leave it out to read all.")
            object.__setattr__(self, "columns", tuple(dict.fromkeys(map(str, names))))

    def decode(self, opened: Opened, place: int) -> tuple[Any, int]:
        """The group that the index has at `place` as a Table, and the memory that it takes."""
        raise NotImplementedError

    def for_files(self, files: Sequence[File]) -> Self:
        """A copy, so that what it keeps goes with the dataset."""
        return replace(self)

    def read(self, index: Index, records: Integers) -> Values:
        bounds, now = self.blocks(index), self._decoded.advance(len(records))
        groups = bounds.searchsorted(records, "right") - 1
        visits = list(runs(groups))
        numbers = index.starts["groups"].searchsorted([group for group, _ in visits], "right") - 1
        files = [index.files[number] for number in np.unique(numbers).tolist()]
        for file in files:  # Before too, as touching a mapped file that has shrunk would end the process.
            file.check_unchanged()
        rows = records - bounds[groups]
        parts = [
            take(self._table(index, index.files[number], group, now)[0], rows[which])
            for number, (group, which) in zip(numbers.tolist(), visits, strict=True)
        ]
        with reading(files[0], f"the rows from {self.name(index, int(records[0]))} on"):
            join = require("pyarrow", "parquet").concat_tables
            values = [columns_of(join(alike)) for _, alike in groupby(parts, lambda part: part.schema)]
        for file in files:
            file.check_unchanged()
        return values[0] if len(values) == 1 else concatenate(values)

    def name(self, index: Index, record: int) -> str:
        return record_name(index, record)

    def blocks(self, index: Index) -> Integers:
        """The first record of each group, then the total."""
        starts = index.starts["records"]
        firsts = index.tables["groups"][:, _FIRST] + starts[:-1].repeat(np.diff(index.starts["groups"]))
        return np.append(firsts, starts[-1])

    def check_shuffle(self, index: Index, rows: int) -> None:
        """Refuses to shuffle more rows at a time than stay decoded: each row would cost a whole group."""
        sizes, limit = index.tables["groups"][:, _BYTES], int(self.max_decoded_bytes)
        if len(sizes) <= 2:
            return
        # Files do not say how large their groups are once decoded, so one is tried.
        group = int(sizes.argmax())
        file = index.files[index.starts["groups"].searchsorted(group, "right") - 1]
        growth = self._table(index, file, group, self._decoded.clock)[1] / max(sizes[group], 1)
        total, length = growth * sizes.sum(), int(index.starts["records"][-1])
        fitting = max(int(length * limit / max(total, 1)), length // len(sizes))
        if min(rows, length) > fitting:
            raise ValueError(
                f"These {type(self).__name__} files take about {total / 1e6:,.0f} MB decoded, too much to keep, so "
                f"shuffle needs a window of at most {fitting:_} rows: shuffle(seed, window={fitting // 2 + 1:_}). "
                f"Or read fewer columns, or raise max_decoded_bytes from {limit:_}."
            )

    def _table(self, index: Index, file: File, number: int, now: int) -> tuple[Any, int]:
        place, limit = int(index.tables["groups"][number, _PLACE]), int(self.max_decoded_bytes)
        group, last_used = self._decoded.use(file, key := (file.path, place))
        with group.lock:
            if group.table is None:
                with reading(file, f"the group that begins with row {index.tables['groups'][number, _FIRST]}"):
                    table, size = self.decode(group.opened, place)
                    self.check_rows(file, table, int(index.tables["groups"][number, _FIRST]))
                group.table, idle = (table, size), None if last_used is None else now - last_used
                if self._decoded.admit(key, group, size, idle, now, len(index.tables["groups"]), limit):
                    logging.getLogger("feedline").warning(
                        "Row groups such as those of %s are decoded again and again, which is slow. Read them in "
                        "order or with shuffle(seed, window=), or raise the format's max_decoded_bytes.",
                        file.path,
                    )
            return group.table  # type: ignore[no-any-return]

    def wanted(self, file: File, present: list[str]) -> list[str]:
        if missing := [name for name in self.columns or () if name not in present]:
            raise StorageError(
                f"{file.path} has no column {missing[0]!r}, only {present}. Change columns=, or leave the file out."
            )
        names = list(self.columns or present)
        if twice := [name for name in names if len(set(present)) < len(present) and present.count(name) > 1]:
            raise StorageError(f"{file.path} has two columns named {twice[0]!r}. Leave them out with columns=.")
        return names

    def check_rows(self, file: File, table: Any, first: int) -> None:
        if table.get_total_buffer_size() <= self.max_record_bytes or table.nbytes <= self.max_record_bytes:
            return
        if len(table) == 1:
            raise self.too_large(file, f"row {first}")
        self.check_rows(file, table.slice(0, half := len(table) // 2), first)
        self.check_rows(file, table.slice(half), first + half)

    def too_large(self, file: File, where: str) -> StorageError:
        return StorageError(
            f"In {file.path}, {where} has more than {self.max_record_bytes} bytes. Raise the format's max_record_bytes."
        )


def index_of(groups: Iterable[tuple[int, int, int]]) -> FileIndex:
    """From the number of rows, the place and the stored bytes of each group."""
    table = np.array([group for group in groups if group[0]], np.int64).reshape(-1, 3)
    counts = table[:, _FIRST].copy()
    table[:, _FIRST] = counts.cumsum() - counts
    return FileIndex({"records": counted(int(counts.sum())), "groups": table})


@contextmanager
def reading(file: File, where: str | Callable[[], str]) -> Iterator[None]:
    """Says which file pyarrow could not read, and where: a function is asked at the time of the fault."""
    faults = require("pyarrow", "parquet").ArrowException, OSError, ValueError, EOFError, OverflowError
    try:
        yield
    except StorageError, MemoryError:
        raise
    except faults as error:
        file.check_unchanged()
        place, cause = where() if callable(where) else where, str(error).strip().rstrip(".")
        raise StorageError(f"{file.path} cannot be read in {place}: {cause}. Copy or write the file again.") from error
    file.check_unchanged()


@contextmanager
def source_of(file: File, sequential: bool = False) -> Iterator[Any]:
    """pyarrow reads a local file by itself, without the GIL."""
    with require("pyarrow", "parquet").OSFile(file.path) if file.is_local else file.open(sequential) as source:
        yield source

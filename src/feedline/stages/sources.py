"""Indexed sources: ranges, lists, arrays, indexed files, and any object with `len` and `[]`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.order.ranges import length_of, look_up
from feedline.order.seeds import Indices, Scope, digest
from feedline.stages.chunks import Applied, Chunk, Namer, Op, Ready, Work
from feedline.stages.stage import Stage
from feedline.stages.values import Fields, Integers, Values, children, is_tensor, pick, rebuild, rows
from feedline.storage.paths import File
from feedline.storage.records import Records

_REMOTE_TASK_SAMPLES, _REMOTE_TASK_BYTES = 256, 1 << 24


def _element(index: int) -> str:
    return f"element {index} of the source"


def _named(values: Values, indices: Indices, name: Namer = _element) -> Ready:
    return Ready(values, lambda at: name(int(indices[at])))


@dataclass(frozen=True, eq=False)
class Range(Stage):
    numbers: range

    @cached_property
    def length(self) -> int:
        return length_of(self.numbers)

    def signature(self) -> str:
        return repr(self.numbers)

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return _named(Integers(look_up(self.numbers, indices)), indices)


@dataclass(frozen=True, eq=False)
class Source(Stage):
    size: int
    fetch: Op | list[Any]

    @property
    def length(self) -> int:
        return self.size

    def signature(self) -> str:
        return f"source({self.size} elements)"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        if isinstance(self.fetch, list):  # picked here, so that no worker needs a copy of the list
            return _named(pick(self.fetch, indices), indices)
        return Applied(self.fetch, _named(Integers(indices), indices))


@dataclass(frozen=True, eq=False)
class Read(Stage):
    records: Records
    format_name: str

    @property
    def length(self) -> int:
        return len(self.records)

    @cached_property
    def blocks(self) -> Indices:
        """Files, or the format's own blocks, such as row groups."""
        own = getattr(self.records.format, "blocks", None)
        return own(self.records.index) if own else self.records.starts

    def check_shuffle(self, rows: int) -> None:
        """Lets the format refuse to have a stretch of this many rows read in a random order."""
        if check := getattr(self.records.format, "check_shuffle", None):
            check(self.records.index, rows)

    @cached_property
    def _fetch(self) -> Op:
        files, fewest = self.records.files, 1
        if not all(file.is_local for file in files):  # A task's requests run at once, and wait as long as one would.
            sample_bytes = sum(file.size for file in files) // max(self.length, 1) + 1
            fewest = max(1, min(_REMOTE_TASK_SAMPLES, _REMOTE_TASK_BYTES // sample_bytes))
        read = partial(_in_any_order, self.records)
        return _Fetch("read", read_many=read, runs_user_code=False, fewest_in_a_task=fewest)

    def signature(self) -> str:
        return f"read({describe_files(self.records.files)}, {self.format_name}, {self.length} samples)"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return Applied(self._fetch, _named(Integers(indices), indices, self.records.name))


def _in_any_order(records: Records, indices: Indices) -> Values:
    # One local array is gathered at once: sorting would only cost a second copy.
    gathers = getattr(records.format, "gathers", False) and len(records.files) == 1 and records.files[0].is_local
    if gathers or (indices[1:] >= indices[:-1]).all():
        return records.read(indices)
    order = indices.argsort()
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return pick(records.read(indices[order]), places)


def describe_files(files: Sequence[File]) -> str:
    """Base names and sizes only, so that the files may move."""
    listing = digest(*(f"{file.name}/{file.size}" for file in files))
    return (
        f"{len(files)} files from {files[0].name} to {files[-1].name}, "
        f"{sum(file.size for file in files)} bytes, listing {listing:016x}"
    )


def source_of(data: Any) -> Stage:
    if type(data) is range:
        return Range(data)
    if (columns := _as_columns(data)) is not None:
        return Source(len(columns), _Gather(columns))
    if type(data) in (list, tuple):
        return Source(len(data), data if isinstance(data, list) else list(data))
    if isinstance(data, (str, bytes)) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"fl.source needs a collection with len() and [], not a {type(data).__name__}. "
            "Use fl.iterate for an iterable, or fl.read for files."
        )
    many = getattr(data, "__getitems__", None)
    by_place = getattr(data, "iloc", data)  # pandas looks up labels under []
    read_many = many and (lambda indices: many(indices.tolist()))
    return Source(len(data), _Fetch("source", by_place, read_many, getattr(data, "runs_on_threads", 0) is not True))


def _as_columns(data: Any) -> Values | None:
    """Arrays are columns. So are lists in a dict with names for keys, or in a tuple beside an array."""
    if type(data) in (np.ndarray, np.memmap):
        return np.asarray(data)
    if is_tensor(data):
        return data
    named = type(data) is dict and all(isinstance(key, str) for key in data)
    if not (named or isinstance(data, tuple)) or not data:
        return None
    columns: list[Any] = []
    for member in children(data):
        columns.append(_as_columns(member))
        if columns[-1] is None:
            if type(member) not in (list, tuple, range):
                return None
            columns[-1] = member if type(member) is list else list(member)
    if not named and all(isinstance(column, list) for column in columns):
        return None
    if len(set(map(len, columns))) > 1:
        raise ValueError(
            f"fl.source reads these as columns, but their lengths differ: {rebuild(data, map(len, columns))}. "
            "Give columns of one length, or a list if each is a sample."
        )
    return Fields(rebuild(data, columns))


@dataclass(frozen=True, eq=False)
class _Gather(Op):
    columns: Values
    label = "source"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        def gather(column: Values) -> Values:
            if isinstance(column, Fields):
                return column.each(gather)
            # np.take would first copy the whole of an array that is not contiguous.
            if not isinstance(column, np.ndarray) or not column.flags.carray or column.dtype.hasobject:
                return pick(column, values.array)
            out = work.allocate((len(values), *column.shape[1:]), column.dtype)
            return np.take(column, values.array, axis=0, out=out, mode="clip")

        return gather(self.columns)


@dataclass(frozen=True, eq=False)
class _Fetch(Op):
    label: str
    data: Any = None
    read_many: Callable[[Indices], Any] | None = None
    runs_user_code: bool = True
    fewest_in_a_task: int = 1

    @property
    def works_in_strips(self) -> bool:  # type: ignore[override]
        return self.read_many is None

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        if self.read_many is None:
            data = self.data
            for index in rows(values):
                done.append(data[index])
            return done
        if not work.one_by_one and len(values) > 1:
            with suppress(Exception):  # the loop below meets it again, and finds its element
                return self._checked(self.read_many(values.array), len(values))
        for at in range(len(values)):
            done.append(rows(self._checked(self.read_many(values.array[at : at + 1]), 1))[0])
        return done

    @staticmethod
    def _checked(samples: Any, count: int) -> Values:
        if isinstance(samples, dict) or len(samples) != count:
            raise ValueError(f"__getitems__ must return a list with one sample for each of {count} indices.")
        return samples if isinstance(samples, (Fields, Integers, np.ndarray)) else rows(samples)

"""Elements that have one key: each run of them, or all within a window."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import ne
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.batch import Collate
from feedline.stages.chunks import Chunk, Grouped, Op
from feedline.stages.horizon import horizon_of
from feedline.stages.measure import Key, Measured
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.stage import Context, StreamOperator
from feedline.stages.window import Windowed


@dataclass(frozen=True, eq=False)
class Group(StreamOperator):
    key: Key
    op: Collate

    @property
    def rereads(self) -> bool:
        return True

    def signature(self) -> str:
        return "group"

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, inner, horizon = position or (0, None, {})
        cursor, wanted = Measured(self.parent, self.key, inner, context.reaching(horizon)), 2
        while available := cursor.fill(wanted):
            keys = cursor.measures.tolist()
            ends = np.flatnonzero(np.fromiter(map(ne, keys, keys[1:], strict=False), bool, available - 1)) + 1
            if not len(ends) and available < wanted:
                cursor.raise_if_failed()
                ends = np.array([available])
            if len(ends):
                bounds, mark = np.append(0, ends), cursor.peek(available).mark
                chunk = Grouped(self.op, cursor.read(int(ends[-1])).chunk, bounds)
                yield Piece(chunk, count, partial(_mark, count, bounds, available, mark))
                count += len(ends)
            wanted = 2 * cursor.available or 2  # doubling, so that a long run is not searched again and again
        cursor.raise_if_failed()


def _mark(count: int, bounds: Indices, seen: int, inner: Mark, k: int) -> Position:
    end = int(bounds[k])
    return [count + k, inner(end), horizon_of(inner(min(end + 1, seen)))]  # the next element ended the run


@dataclass(frozen=True, eq=False)
class GroupWindows(Windowed):
    """A window's groups leave in the order of their first members."""

    key: Key
    op: Collate

    @property
    def measure(self) -> Op:
        return self.key

    def signature(self) -> str:
        return f"group(window={self.window})"

    def decisions(self, measures: Any) -> Indices:
        keys, numbers = measures.tolist(), dict[Any, int]()
        if not set(map(type, keys)) <= {int, str, bytes}:
            keys = map(_by_value, keys)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        bounds = np.append(0, np.bincount(measures).cumsum())
        return Grouped(self.op, elements.take(np.argsort(measures, kind="stable")), bounds)


def _by_value(key: Any) -> Any:
    """A dict would match tensors and NaN by identity, which depends on whether they came from another process."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if isinstance(key, (list, tuple)):
        return tuple(map(_by_value, key))
    return key if key == key else object()

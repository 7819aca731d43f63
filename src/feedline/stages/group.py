"""Runs of elements that have one key."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import ne

import numpy as np

from feedline.order.seeds import Indices
from feedline.stages.batch import Collate
from feedline.stages.chunks import Grouped
from feedline.stages.horizon import horizon_of
from feedline.stages.measure import Key, Measured
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.stage import Context, StreamOperator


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
            ends = np.flatnonzero(np.fromiter(map(ne, keys, keys[1:]), bool, available - 1)) + 1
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

"""Several passes as one epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from feedline.order.seeds import Indices, Scope, Words
from feedline.stages.chunks import Chunk
from feedline.stages.pieces import Piece, Position, counted_mark
from feedline.stages.stage import Context, Operator

NOTHING_TO_REPEAT = "repeat() would never yield: its input is empty. Check the source, filter and batch size."


@dataclass(frozen=True, eq=False)
class Repeat(Operator):
    times: int | None
    reseed: bool

    @cached_property
    def length(self) -> int | None:
        return None if self.times is None or self.parent.length is None else self.times * self.parent.length

    @cached_property
    def endless(self) -> bool:
        return self.times is None

    @property
    def scans(self) -> bool:
        return self.parent.scans

    def locate(self, index: int, scope: Scope) -> Position:
        if self.scans:
            return index
        number, inner = divmod(index, self.parent.length or 1)
        return [index, number, self.parent.locate(inner, self._scope(scope, number))]

    def signature(self) -> str:
        return f"repeat({self.times}, reseed_each_epoch={self.reseed})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        size = self.parent.length or 1
        passes = indices // size
        one_pass = len(passes) and passes.min() == passes.max()
        inner = self._scope(scope, int(passes[0]) if one_pass else passes.astype(np.uint64))
        return self.parent.get((indices - passes * size).astype(np.int64, copy=False), inner)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.scans else self._passes(position, context)

    def _scope(self, scope: Scope, passes: Words) -> Scope:
        return scope.repeated(self.times, passes if self.reseed else 0)

    def _passes(self, position: Position, context: Context) -> Iterator[Piece]:
        count, number, inner = position or (0, 0, None)
        while self.times is None or number < self.times:
            before = count
            for piece in self.parent.open(inner, context.within(self._scope(context.scope, number))):
                yield Piece(piece.chunk, count, partial(counted_mark, count, number, piece.mark))
                count += len(piece)
            if self.times is None and inner is None and count == before:
                raise ValueError(NOTHING_TO_REPEAT)
            number, inner = number + 1, None

"""Datasets end to end, or side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk, Ready, Zipped, route
from feedline.stages.pieces import Cursor, Mark, Piece, Position, counted_mark
from feedline.stages.stage import Combination, Context, Stage

UNEQUAL = 'Say stop="first" to leave the rest out, or stop="all" to fill the shorter ones.'


@dataclass(frozen=True, eq=False)
class Concatenate(Combination):
    @cached_property
    def endless(self) -> bool:
        return self.parts[-1].endless

    @cached_property
    def length(self) -> int | None:
        lengths = [part.length for part in self.parts]
        return None if None in lengths else sum(filter(None, lengths))

    @cached_property
    def blocks(self) -> Indices | None:
        inner = [part.blocks for part in self.parts]
        if any(blocks is None for blocks in inner):
            return None
        return np.concatenate([[0], *(b[1:] + s for b, s in zip(inner, self._starts, strict=True) if b is not None)])

    @cached_property
    def _starts(self) -> Indices:
        return np.array(list(accumulate((part.length or 0 for part in self.parts[:-1]), initial=0)))

    def signature(self) -> str:
        return f"concatenate({len(self.parts)})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        def fetch(number: int, at: Indices) -> Chunk:
            return self.parts[number].get(indices[at] - self._starts[number], scope.select(at).inside(number))

        return route(self._starts.searchsorted(indices, "right") - 1, fetch)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.indexed else self._in_turn(position, context)

    def _in_turn(self, position: Position, context: Context) -> Iterator[Piece]:
        count, first, inner = position or (0, 0, None)
        for number in range(first, len(self.parts)):
            for piece in self.parts[number].open(inner, context.inside(number)):
                yield Piece(piece.chunk, count, partial(counted_mark, count, number, piece.mark))
                count += len(piece)
            inner = None


@dataclass(frozen=True, eq=False)
class Zip(Combination):
    """All inputs get one scope, so that those shuffled with one seed stay paired."""

    names: tuple[Any, ...] | None  # elements are dicts with these keys, or tuples
    stop: Literal["first", "all"] | None = None  # None: finite inputs must end together
    fill: Any = None

    @cached_property
    def endless(self) -> bool:
        return (any if self.stop == "all" else all)(part.endless for part in self.parts)

    @cached_property
    def length(self) -> int | None:
        lengths: list[Any] = [part.length for part in self.parts if not part.endless]
        return None if self.endless or None in lengths else int((max if self.stop == "all" else min)(lengths))

    def signature(self) -> str:
        return f"zip({len(self.parts)}" + (f", stop={self.stop!r})" if self.stop else ")")

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return Zipped([self._column(part, indices, scope.inside("zip")) for part in self.parts], self.names)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.indexed else self._in_step(position, context)

    def _column(self, part: Stage, indices: Indices, scope: Scope) -> Chunk:
        if self.stop != "all" or part.length is None or not (ended := indices >= part.length).any():
            return part.get(indices, scope)
        owners = ended.astype(np.int64)
        return route(owners, lambda past, at: self._fills(len(at)) if past else part.get(indices[at], scope.select(at)))

    def _fills(self, count: int) -> Chunk:
        return Ready([self.fill] * count, lambda index: "the fill")

    def _in_step(self, position: Position, context: Context) -> Iterator[Piece]:
        count, saved = position or (0, [None] * len(self.parts))
        scope = context.scope.inside("zip")
        cursors = [Cursor(p.open(saved[n], context.inside(n, scope)), saved[n]) for n, p in enumerate(self.parts)]
        while size := self._ready(cursors):
            pieces = [
                cursor.read(size) if cursor.available else Piece(self._fills(size), count, _stay(cursor.position))
                for cursor in cursors
            ]
            mark = partial(_mark, count, [piece.mark for piece in pieces])
            yield Piece(Zipped([piece.chunk for piece in pieces], self.names), count, mark)
            count += size
        for number, (part, cursor) in enumerate(zip(self.parts, cursors, strict=True)):
            if cursor.available and not part.endless and self.stop is None:
                raise ValueError(
                    f"zip's input {number} goes on after another has ended, at {count} elements. {UNEQUAL}"
                )

    def _ready(self, cursors: list[Cursor]) -> int:
        """How many elements can be given at once; 0 at the end."""
        sizes = [cursor.fill(1) for cursor in cursors]
        for cursor in cursors:
            if not cursor.available:
                cursor.raise_if_failed()
        return min(filter(None, sizes), default=0) if self.stop == "all" else min(sizes)


def _stay(position: Callable[[], Position]) -> Mark:
    return lambda k: position()


def _mark(count: int, marks: list[Mark], k: int) -> Position:
    return [count + k, [mark(k) for mark in marks]]

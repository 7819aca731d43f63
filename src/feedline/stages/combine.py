"""Datasets end to end, or side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk, Zipped, route
from feedline.stages.pieces import Cursor, Mark, Piece, Position, counted_mark
from feedline.stages.stage import Combination, Context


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

    @cached_property
    def endless(self) -> bool:
        return all(part.endless for part in self.parts)

    @cached_property
    def length(self) -> int | None:
        lengths = [part.length for part in self.parts if not part.endless]
        return lengths[0] if lengths and None not in lengths else None

    def signature(self) -> str:
        return f"zip({len(self.parts)})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return Zipped([part.get(indices, scope.inside("zip")) for part in self.parts], self.names)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.indexed else self._in_step(position, context)

    def _in_step(self, position: Position, context: Context) -> Iterator[Piece]:
        count, saved = position or (0, [None] * len(self.parts))
        scope = context.scope.inside("zip")
        cursors = [Cursor(part.open(saved[n], context.inside(n, scope))) for n, part in enumerate(self.parts)]
        while size := min([cursor.fill(1) for cursor in cursors]):
            pieces = [cursor.read(size) for cursor in cursors]
            mark = partial(_mark, count, [piece.mark for piece in pieces])
            yield Piece(Zipped([piece.chunk for piece in pieces], self.names), count, mark)
            count += size
        for cursor in cursors:
            if not cursor.available:
                cursor.raise_if_failed()
        for number, (part, cursor) in enumerate(zip(self.parts, cursors, strict=True)):
            if cursor.available and not part.endless:
                raise ValueError(
                    f"zip's input {number} goes on after another has ended, at {count} elements. "
                    "Give the inputs one length, with take if the rest may be left out."
                )


def _mark(count: int, marks: list[Mark], k: int) -> Position:
    return [count + k, [mark(k) for mark in marks]]

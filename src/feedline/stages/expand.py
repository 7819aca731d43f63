"""Stages that turn each element into any number of others: filter is the case of none or one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from feedline.order.seeds import Indices
from feedline.stages.chunks import Applied, Namer, Op, Ready, Work
from feedline.stages.map import Call
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.stage import Context, Operator
from feedline.stages.values import Values, pick, rows


@dataclass(frozen=True)
class Expanded:
    """The outputs of a run of inputs, end to end, and how many each input gave."""

    outputs: Values
    counts: Indices

    def __len__(self) -> int:
        return len(self.counts)


class Keep(Call):
    works_in_strips = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.function
        for value in rows(values):
            done.append(1 if function(value) else 0)
        counts = np.array(done, np.int64)
        kept = list(compress(values, done)) if isinstance(values, list) else pick(values, counts.nonzero()[0])
        return Expanded(kept, counts)


@dataclass(frozen=True, eq=False)
class Expand(Operator):
    """Its position is the outputs so far, the parent's position, and the outputs of the input after that."""

    op: Op
    method: str

    @cached_property
    def indexed(self) -> bool:
        return False

    @cached_property
    def length(self) -> int | None:
        return None

    def signature(self) -> str:
        return self.method

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, inner, skip = position or (0, None, 0)
        before: Callable[[], Position] = partial(_constant, inner)
        applied = (piece.holding(Applied(self.op, piece.chunk)) for piece in self.parent.open(inner, context))
        for piece in context.runtime.compute(self, applied):
            expanded = piece.chunk.compute(Work())
            sources = np.repeat(np.arange(len(piece)), expanded.counts)
            chunk = Ready(expanded.outputs, partial(_name, piece.chunk.namer(), sources))
            mark = partial(_mark, count - skip, before, piece.mark, sources)
            if len(sources) > skip:
                yield Piece(chunk, count - skip, mark, piece.ids()[sources]).cut(skip, len(sources))
                count += len(sources) - skip
            before, skip = partial(piece.mark, len(piece)), 0


def _constant(position: Position) -> Position:
    return position


def _name(name: Namer, sources: Indices, index: int) -> str:
    return name(int(sources[index]))


def _mark(start: int, before: Callable[[], Position], inner: Mark, sources: Indices, k: int) -> Position:
    source = int(sources[k - 1])
    if k == len(sources) or sources[k] != source:
        return [start + k, inner(source + 1), 0]
    return [start + k, inner(source) if source else before(), k - int(np.searchsorted(sources, source))]

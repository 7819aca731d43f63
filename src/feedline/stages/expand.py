"""Stages that turn each element into any number of others: filter is the case of none or one."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from feedline.errors import StateError
from feedline.order.seeds import Indices
from feedline.stages.chunks import Applied, Namer, Op, Ready, Work
from feedline.stages.horizon import horizon_of
from feedline.stages.map import Call
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.stage import Context, StreamOperator
from feedline.stages.values import (
    Fields,
    Values,
    children,
    concatenate,
    estimate_bytes,
    is_structure,
    pick,
    rebuild,
    rows,
)

_WORTH_JOINING = 1024  # bytes in a sample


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


class FlatMap(Call):
    works_in_strips = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function, outputs = self.function, list[Any]()
        for value in rows(values):
            outputs += function(value)
            done.append(len(outputs))
        return Expanded(outputs, np.diff([0, *done]))


class Unbatch(Op):
    label = "unbatch"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        for batch in rows(values):
            done.append(_columns(batch))
        # Small batches join into longer columns. Large ones would cost more to copy than to view row by row.
        large = estimate_bytes(done[0]) > _WORTH_JOINING * len(done[0])
        return Expanded(
            concatenate(list(map(rows, done)) if large and len(done) > 1 else done[:]),
            np.fromiter(map(len, done), np.int64, len(done)),
        )


def _columns(batch: Any) -> Values:
    if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0:
        return batch
    if is_structure(batch):
        columns = list(map(_columns, children(batch)))
        if len(set(map(len, columns))) == 1:
            return Fields(rebuild(batch, columns))
        raise ValueError(f"Cannot unbatch fields of different lengths: {rebuild(batch, map(len, columns))}.")
    raise TypeError(f"Cannot unbatch a {type(batch).__name__}: every field must be an array or a list of samples.")


@dataclass(frozen=True, eq=False)
class Expand(StreamOperator):
    """Its position is the outputs so far, the parent's position, and the outputs of the input after that."""

    op: Op
    method: str

    @property
    def rereads(self) -> bool:
        return not isinstance(self.op, Keep)

    def signature(self) -> str:
        return self.method

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, inner, skip, *horizon = position or (0, None, 0)
        context = context.reaching(*horizon) if horizon else context
        applied = (piece.holding(Applied(self.op, piece.chunk)) for piece in self.parent.open(inner, context))
        return self._expanded(context.runtime.compute(applied, context.tolerant), count, inner, skip, context)

    def _expanded(
        self, pieces: Iterator[Piece], count: int, inner: Position, skip: int, context: Context
    ) -> Iterator[Piece]:
        patience, last_output = self.endless and context.runtime.timeout, time.monotonic()
        before: Callable[[], Position] = partial(_constant, inner)
        for piece in pieces:
            chunk, sources = piece.chunk, np.zeros(1, np.int64)  # a failure goes on as one output
            if isinstance(chunk, Ready):
                sources = np.repeat(np.arange(len(piece)), chunk.values.counts)
                chunk = Ready(chunk.values.outputs, partial(_name, chunk.namer(), sources))
            if skip and skip >= np.count_nonzero(sources == 0):
                raise StateError(f"The state is {skip} outputs into an element that {self.method} now gives fewer for.")
            mark = partial(_mark, count - skip, before, piece.mark, sources)
            if len(sources):
                ids = piece.ids()[sources] if isinstance(self.op, Keep) else None
                yield Piece(chunk, count - skip, mark, ids).cut(skip, len(sources))
                count, last_output = count + len(sources) - skip, time.monotonic()
            elif patience and time.monotonic() - last_output > patience:
                raise TimeoutError(
                    f"{self.method} has let nothing of its endless input through for {patience} seconds."
                )
            before, skip = partial(piece.mark, len(piece)), 0


def _constant(position: Position) -> Position:
    return position


def _name(name: Namer, sources: Indices, index: int) -> str:
    return name(int(sources[index]))


def _mark(start: int, before: Callable[[], Position], inner: Mark, sources: Indices, k: int) -> Position:
    source = int(sources[k - 1])
    if k == len(sources) or sources[k] != source:
        return [start + k, inner(source + 1), 0]
    given = k - int(np.searchsorted(sources, source))
    return [start + k, inner(source) if source else before(), given, horizon_of(inner(source + 1))]

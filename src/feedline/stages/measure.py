"""For stages that decide by something in each element: workers compute it along with the element."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.stages.chunks import Applied, Op, Ready, Work
from feedline.stages.map import Call
from feedline.stages.pieces import Cursor, Piece, Position
from feedline.stages.stage import Context, Stage
from feedline.stages.values import Fields, Values, rows


class Key(Call):
    """Gives each element with `function(element)` beside it."""

    works_in_strips = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.function
        for value in rows(values):
            done.append(function(value))
        return Fields((values, self.column(done)))

    def column(self, done: list[Any]) -> NDArray[Any]:
        return np.fromiter(done, object, len(done))


class Size(Key):
    def column(self, done: list[Any]) -> NDArray[Any]:
        sizes = np.array(done)
        if sizes.dtype.kind in "iu" and sizes.ndim == 1 and sizes.min() >= 0:
            return sizes.astype(np.int64)
        at = next(at for at, size in enumerate(done) if not (isinstance(size, (int, np.integer)) and size >= 0))
        wrong = done[at]
        del done[at:]  # so that the error names this element
        raise ValueError(f"A length must be a whole number, 0 or more, not {wrong!r}.")


class Measured(Cursor):
    """A cursor over `stage` that also knows, in `measures`, what `op` found for each available element."""

    def __init__(self, stage: Stage, op: Op, position: Position, context: Context) -> None:
        self._found: list[NDArray[Any]] = []
        applied = (piece.holding(Applied(op, piece.chunk)) for piece in stage.open(position, context))
        super().__init__(_set_aside(context.runtime.compute(applied), self._found), position)

    @property
    def measures(self) -> NDArray[Any]:
        if len(self._found) > 1:
            self._found[:] = [np.concatenate(self._found)]
        return self._found[0]

    def read(self, count: int) -> Piece:
        self._found[0] = self.measures[count:]
        return super().read(count)


def _set_aside(pieces: Iterator[Piece], found: list[NDArray[Any]]) -> Iterator[Piece]:
    for piece in pieces:
        values, measures = piece.chunk.compute(Work()).columns
        found.append(measures)
        yield piece.holding(Ready(values, piece.chunk.namer()))

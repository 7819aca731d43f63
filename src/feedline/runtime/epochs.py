"""A pipeline from some point on, epoch after epoch, as lists of finished batches."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from feedline.order.seeds import Scope
from feedline.runtime.plan import Plan, Point
from feedline.runtime.run import Run
from feedline.stages.chunks import Ready, Work
from feedline.stages.pieces import Cursor, Mark, Piece
from feedline.stages.stage import Context
from feedline.stages.values import rows


@dataclass(frozen=True)
class Delivery:
    """Empty only to say that an epoch has ended, where its last batch could not."""

    batches: list[Any]
    point_after: Callable[[int], Point]


def deliveries(plan: Plan, run: Run, start: Point, convert: Callable[[Any], Any] | None) -> Generator[Delivery]:
    # Epochs are joined before they are cut into tasks, so that the next is under way as this one ends.
    for piece in run.compute(_iterated_epoch(plan, run, start) if plan.iterates else _epochs(plan, run, start)):
        batches = rows(piece.chunk.compute(Work()))
        yield Delivery(list(map(convert, batches)) if convert else batches[:], piece.mark)


def _epochs(plan: Plan, run: Run, start: Point) -> Iterator[Piece]:
    for epoch in count(start.epoch):
        pieces = plan.stage.open(start.position if epoch == start.epoch else None, Context(run, Scope(epoch)))
        if plan.stage.endless:
            yield from (replace(piece, mark=partial(_point, epoch, piece.mark, 0)) for piece in pieces)
        cursor = Cursor(pieces)
        if not cursor.fill(1):
            cursor.raise_if_failed()
            yield _end(Point(epoch + 1))
        while cursor.available:
            piece = cursor.read(cursor.available)
            last = not cursor.fill(1) and not cursor.failed
            yield replace(piece, mark=partial(_point, epoch, piece.mark, len(piece) if last else 0))
        cursor.raise_if_failed()


def _iterated_epoch(plan: Plan, run: Run, start: Point) -> Iterator[Piece]:
    """A user's iterable is not read ahead to find its end, nor begun again before the next pass."""
    epoch, position = start
    if isinstance(position, dict):
        # A source with its own state may count its epochs, so it has to see the last one end.
        next(plan.stage.open(position["after"], Context(run, Scope(epoch - 1))), None)
        position = None
    last: Callable[[], Any] = lambda: position  # noqa: E731
    for piece in plan.stage.open(position, Context(run, Scope(epoch))):
        last = partial(piece.mark, len(piece))
        yield replace(piece, mark=partial(_point, epoch, piece.mark, 0))
    yield _end(plan.next_epoch(Point(epoch, last())))


def _point(epoch: int, mark: Mark, last: int, k: int) -> Point:
    return Point(epoch + 1) if k == last else Point(epoch, mark(k))


def _end(point: Point) -> Piece:
    return Piece(Ready([]), 0, lambda k: point)

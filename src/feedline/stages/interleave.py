"""Takes one element from each open input in turn; an input that ends gives its turn to the next unopened one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from feedline.stages.pieces import Cursor, Piece, Position, weave
from feedline.stages.stage import Combination, Context


@dataclass(frozen=True, eq=False)
class Interleave(Combination):
    width: int

    @cached_property
    def indexed(self) -> bool:
        return False

    @cached_property
    def endless(self) -> bool:
        return any(part.endless for part in self.parts)

    def signature(self) -> str:
        return f"interleave({len(self.parts)}, cycle_length={self.width})"

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        context = replace(context, side_by_side=True, needed=0)

        def open_input(number: int, inner: Position) -> Iterator[Piece]:
            return self.parts[number].open(inner, context.inside(number))

        return interleave(open_input, len(self.parts), self.width, position)


def interleave(
    open_input: Callable[[int, Position], Iterator[Piece]], inputs: int, width: int, position: Position
) -> Iterator[Piece]:
    """The position is the elements so far, the inputs opened, and the open ones in the order of their turns."""
    width = min(width, inputs)
    count, opened, saved = position or (0, width, [(number, None) for number in range(width)])
    slots = [(number, Cursor(open_input(number, inner), inner)) for number, inner in saved]
    upcoming: dict[int, Cursor] = {}
    while slots:
        available = [cursor.top_up(1) for _, cursor in slots]
        # Each input that has come to its end lets one more begin, ahead of its turn.
        for number in range(opened + len(upcoming), min(opened + sum(c.stopped for _, c in slots), inputs)):
            upcoming[number] = Cursor(open_input(number, None))
        if available[0] == 0:
            slots.pop(0)[1].raise_if_failed()
            if opened < inputs:
                slots.insert(0, (opened, upcoming.pop(opened)))
                opened += 1
            continue
        rounds, givers = (min(available), len(slots)) if all(available) else (1, available.index(0))
        chunk, progress = weave([cursor for _, cursor in slots], np.tile(np.arange(givers), rounds))
        yield Piece(chunk, count, partial(_mark, count, opened, [number for number, _ in slots], progress))
        count += rounds * givers
        slots = slots[givers:] + slots[:givers]


def _mark(
    start: int, opened: int, numbers: list[int], progress: Callable[[int], list[tuple[int, Position]]], k: int
) -> Position:
    slots = [[number, position] for number, (_, position) in zip(numbers, progress(k), strict=True)]
    return [start + k, opened, slots[k % len(slots) :] + slots[: k % len(slots)]]

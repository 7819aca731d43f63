"""Takes one element from each open input in turn; an input that ends gives its turn to the next unopened one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from feedline.stages.chunks import join
from feedline.stages.pieces import Cursor, Mark, Piece, Position

# An input's number, its position before a piece, and the mark of what it gave to that piece.
_Turn: TypeAlias = tuple[int, Callable[[], Position], Mark | None]


def interleave(
    open_input: Callable[[int, Position], Iterator[Piece]], inputs: int, width: int, position: Position
) -> Iterator[Piece]:
    """The position is the elements so far, the inputs opened, and the open ones in the order of their turns."""
    width = min(width, inputs)
    count, opened, saved = position or (0, width, [(number, None) for number in range(width)])
    slots = [(number, Cursor(open_input(number, inner), inner)) for number, inner in saved]
    while slots:
        # Topping up inputs that run low keeps pieces large when their blocks are out of step.
        available = [cursor.fill(cursor.last_piece_size // 2 + 1) for _, cursor in slots]
        if available[0] == 0:
            slots.pop(0)[1].raise_if_failed()
            if opened < inputs:
                slots.insert(0, (opened, Cursor(open_input(opened, None))))
                opened += 1
            continue
        rounds, givers = (min(available), len(slots)) if all(available) else (1, available.index(0))
        before = [cursor.position for _, cursor in slots]
        parts = [cursor.read(rounds) for _, cursor in slots[:givers]]
        marks: list[Mark | None] = [part.mark for part in parts] + [None] * (len(slots) - givers)
        turns = [(number, at, mark) for (number, _), at, mark in zip(slots, before, marks, strict=True)]
        order = np.arange(rounds * givers).reshape(givers, rounds).T.ravel()
        yield Piece(join([part.chunk for part in parts], order), count, partial(_mark, count, opened, turns))
        count += rounds * givers
        slots = slots[givers:] + slots[:givers]


def _mark(start: int, opened: int, turns: list[_Turn], k: int) -> Position:
    rounds, ahead = divmod(k, len(turns))
    slots = [
        [number, mark(taken) if mark and (taken := rounds + (slot < ahead)) else before()]
        for slot, (number, before, mark) in enumerate(turns)
    ]
    return [start + k, opened, slots[ahead:] + slots[:ahead]]

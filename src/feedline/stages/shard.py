"""Dealing elements to ranks. The position counts elements before the deal, so the world size may change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Applied, Chunk, Op, Work
from feedline.stages.pieces import Piece, Position, grouped_mark, whole_groups
from feedline.stages.stage import Context, Operator, scan
from feedline.stages.values import Fields, Values

type Remainder = Literal["drop", "pad", "uneven"]


class _Flag(Op):
    label = "shard"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        return Fields((values, extras[0]))


_FLAG = _Flag()


@dataclass(frozen=True, eq=False)
class Shard(Operator):
    rank: int
    world_size: int
    remainder: Remainder | None
    flagged: bool = False  # yields (element, valid) pairs, for the batch that follows
    dealt: bool = False  # the parent is lanes, of which only this rank's run

    @property
    def scans(self) -> bool:
        return self.parent.scans

    def count(self, position: Position) -> int:
        count = position or 0 if self.scans else self.parent.count(position)
        return count if self.dealt else -(-count // self.world_size)

    def locate(self, index: int, scope: Scope) -> Position:
        return index * self.world_size if self.scans else self.parent.locate(index * self.world_size, scope)

    @cached_property
    def length(self) -> int | None:
        return None if self.parent.length is None else self._share(self.parent.length)

    def signature(self) -> str:
        return f"shard(remainder={self.remainder!r})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self._deal(partial(self.parent.get, scope=scope), 0, self.parent.length, indices)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        if self.dealt:
            return self.parent.open(position, context)
        if self.scans:
            return self._from_index(position or 0, context)
        return self._from_stream(position, context)

    def _share(self, count: int) -> int:
        rounds, left = divmod(count, self.world_size)
        return rounds + (left > 0 if self.remainder == "pad" else self.remainder == "uneven" and left > self.rank)

    def _deal(self, get: Callable[[Indices], Chunk], start: int, stop: int | None, rounds: Indices) -> Chunk:
        places = rounds * self.world_size + (start + self.rank)
        real = places if stop is None else np.minimum(places, stop - 1)  # padding repeats the last element
        return Applied(_FLAG, get(real), (real == places,)) if self.flagged else get(real)

    def _from_index(self, start: int, context: Context) -> Iterator[Piece]:
        stop, world = self.parent.length, self.world_size
        deal = partial(self._deal, partial(self.parent.get, scope=context.scope), start, stop)
        rounds = None if stop is None else self._share(max(stop - start, 0))
        for first, chunk in scan(deal, 0, rounds, context.stride):
            yield Piece(chunk, -(-start // world) + first, partial(_count, start + first * world, world))

    def _from_stream(self, position: Position, context: Context) -> Iterator[Piece]:
        world = self.world_size
        for piece in whole_groups(self.parent.open(position, context.wider(world)), world):
            if rounds := self._share(len(piece)):
                chunk = self._deal(piece.chunk.take, 0, len(piece), np.arange(rounds))
                yield Piece(chunk, -(-piece.start // world), grouped_mark(piece, world))


def _count(start: int, world_size: int, k: int) -> int:
    return start + k * world_size

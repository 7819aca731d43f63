"""Pairs each element with the one of another dataset that has its key."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from feedline.order.seeds import Scope
from feedline.stages.chunks import Chunk, Zipped, join
from feedline.stages.measure import Key, Measured
from feedline.stages.pieces import Piece, Position
from feedline.stages.stage import Context, Stage, StreamOperator


@dataclass(frozen=True, eq=False)
class Join(StreamOperator):
    """Reads all of `right` once, for its keys. Of an indexed one it keeps nothing else."""

    right: Stage
    left_key: Key
    right_key: Key
    _table: list[tuple[dict[Any, int], Chunk]] = field(default_factory=list, compare=False)

    @property
    def branches(self) -> dict[str, Stage]:
        return {"right": self.right}

    @cached_property
    def length(self) -> int | None:
        return self.parent.length

    def signature(self) -> str:
        return "join"

    def count(self, position: Position) -> int:
        return self.parent.count(position)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        if not self._table:
            self._table.append(self._read_right(context.within(Scope())))
        (places, held), scope = self._table[0], context.scope.inside("right")
        cursor = Measured(self.parent, self.left_key, position, context)
        while cursor.fill(1):
            keys = cursor.measures.tolist()
            found = list(map(places.get, keys))
            if count := found.index(None) if None in found else len(found):
                piece, at = cursor.read(count), np.array(found[:count])
                yield piece.holding(
                    Zipped([piece.chunk, self.right.get(at, scope) if self.right.indexed else held.take(at)])
                )
            if count < len(found):
                raise KeyError(
                    f"join finds no {keys[count]!r} in its second dataset, for {cursor.read(1).chunk.namer()(0)}. "
                    "Add it there, or filter it out of the first."
                )
        cursor.raise_if_failed()

    def _read_right(self, context: Context) -> tuple[dict[Any, int], Chunk]:
        places: dict[Any, int] = {}
        cursor, held = Measured(self.right, self.right_key, None, context), []
        while cursor.fill(1):
            keys, piece = cursor.measures.tolist(), cursor.read(cursor.available)
            for at, key in enumerate(keys):
                if key in places:
                    raise ValueError(
                        f"join's second dataset has {key!r} twice, again at {piece.chunk.namer()(at)}. "
                        "Its keys must differ; group it first."
                    )
                places[key] = len(places)
            held += [] if self.right.indexed else [piece.chunk]
        cursor.raise_if_failed()
        return places, join(held)

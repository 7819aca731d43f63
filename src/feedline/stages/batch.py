"""Batching. It has no position of its own, so the batch size may change at a restore."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.order.ranges import spread
from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk, Grouped, Op, Work
from feedline.stages.collate import collate
from feedline.stages.pad import Pad
from feedline.stages.pieces import Piece, Position, grouped_mark, whole_groups
from feedline.stages.stage import Context, Operator
from feedline.stages.values import Fields, Values, pick, rows


class Collate(Op):
    label = "batch"

    def __init__(self, function: Callable[[list[Any]], Any] | None, flagged: bool = False) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"collate must be a function of a list of samples, not {function!r}.")
        self.function, self.flagged = function, flagged
        self.runs_user_code = function is not None and getattr(function, "runs_on_threads", False) is not True

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        if self.flagged:
            values, valid = values.columns if isinstance(values, Fields) else map(list, zip(*values, strict=True))
        pads_rows = isinstance(self.function, Pad) and self.function.batch_size is not None
        if self.function:
            values = rows(values)
        for first, stop in pairwise(extras):
            samples = pick(values, slice(first, stop))
            batch = self.function(samples) if self.function else collate(samples, work)
            done.append(_with_valid(batch, valid[first:stop], pads_rows) if self.flagged else batch)
        return done


def _with_valid(batch: Any, valid: Values, pads_rows: bool) -> dict[Any, Any]:
    if pads_rows and isinstance(batch, Mapping):
        return {**batch, "valid": np.append(valid, batch["valid"][len(valid) :]).astype(bool)}
    if not isinstance(batch, Mapping) or "valid" in batch:
        raise TypeError(
            'shard(remainder="pad") marks real samples in a new field "valid", so each batch must be a dict '
            f'without one, not this {type(batch).__name__}. Map the samples to dicts, or use remainder="drop".'
        )
    return {**batch, "valid": np.array(valid, bool)}


@dataclass(frozen=True, eq=False)
class Batch(Operator):
    size: int
    drop_remainder: bool
    op: Collate

    @cached_property
    def length(self) -> int | None:
        return None if self.parent.length is None else self._batches(self.parent.length)

    @property
    def scans(self) -> bool:
        return self.parent.scans

    def count(self, position: Position) -> int:
        return -(-self.parent.count(position) // self.size)

    def locate(self, index: int, scope: Scope) -> Position:
        return self.parent.locate(index * self.size, scope)

    def signature(self) -> str:
        return f"batch({self.size}, drop_remainder={self.drop_remainder})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        starts, sizes = indices * self.size, np.full(len(indices), self.size)
        if self.parent.length is not None:
            sizes = np.minimum(sizes, self.parent.length - starts).astype(np.int64)
        members, bounds = spread(starts, sizes)
        scope = scope.select(np.repeat(np.arange(len(indices)), sizes))
        return Grouped(self.op, self.parent.get(members, scope), bounds)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        for piece in whole_groups(self.parent.open(position, context.wider(self.size)), self.size):
            if count := self._batches(len(piece)):
                chunk = Grouped(self.op, piece.chunk, np.minimum(np.arange(count + 1) * self.size, len(piece)))
                yield Piece(chunk, -(-piece.start // self.size), grouped_mark(piece, self.size))

    def _batches(self, count: int) -> int:
        return count // self.size if self.drop_remainder else -(-count // self.size)

"""Parts of a dataset: slices, chosen indices and splits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from feedline.order.permutation import permute
from feedline.order.ranges import length_of, look_up
from feedline.order.seeds import Indices, Scope, Seed, digest_array
from feedline.stages.chunks import Chunk
from feedline.stages.pieces import Piece, Position
from feedline.stages.stage import Context, Operator


@dataclass(frozen=True, eq=False)
class Slice(Operator):
    """`parent[start:stop:step]`. A stream has no step, and computes nothing that it skips."""

    start: int
    stop: int | None
    step: int = 1

    @cached_property
    def length(self) -> int | None:
        known = self.parent.length
        if known is None and (self.stop is None or not self.parent.endless):
            return None
        return length_of(self._numbers)

    @cached_property
    def endless(self) -> bool:
        return self.parent.endless and self.stop is None

    @cached_property
    def _numbers(self) -> range:
        ends = [end for end in (self.stop, self.parent.length) if end is not None]
        return range(self.start, min(ends, default=2**61), self.step)

    @property
    def scans(self) -> bool:
        return self.parent.scans or (self.indexed and (self.start, self.step) != (0, 1))

    def count(self, position: Position) -> int:
        return super().count(position) if self.scans else max(self.parent.count(position) - self.start, 0)

    def locate(self, index: int, scope: Scope) -> Position:
        return index if self.scans else self.parent.locate(index, scope)

    def signature(self) -> str:
        return f"[{self.start}:{'' if self.stop is None else self.stop}:{self.step}]"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self.parent.get(look_up(self._numbers, indices), scope)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.scans else self._trimmed(position, context)

    def _trimmed(self, position: Position, context: Context) -> Iterator[Piece]:
        if self.stop == 0:
            return
        for piece in self.parent.open(position, replace(context, needed=self.stop or 0)):
            first = max(self.start - piece.start, 0)
            stop = len(piece) if self.stop is None else min(self.stop - piece.start, len(piece))
            if first < stop:
                kept = piece.cut(first, stop)
                yield replace(kept, start=kept.start - self.start)
            if self.stop is not None and piece.start + len(piece) >= self.stop:
                return


@dataclass(frozen=True, eq=False)
class Choose(Operator):
    """`parent[chosen]`."""

    chosen: Indices

    @cached_property
    def length(self) -> int:
        return len(self.chosen)

    @cached_property
    def endless(self) -> bool:
        return False

    def signature(self) -> str:
        return f"[{self.length} indices, listing {digest_array(self.chosen):016x}]"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self.parent.get(self.chosen[indices], scope)


@dataclass(frozen=True, eq=False)
class Split(Operator):
    """A stretch of one fixed permutation of the parent, whose own shuffles are held still."""

    seed: Seed
    start: int
    size: int

    @cached_property
    def length(self) -> int:
        return self.size

    @property
    def reshuffles(self) -> bool:
        return False

    def signature(self) -> str:
        return f"split({self.size} from {self.start}, seed={self.seed.value})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        members = permute(indices + self.start, self.parent.length or 0, self.seed.salt)
        return self.parent.get(members, replace(scope, order_is_fixed=True))

"""What every operator is: an immutable node that can be opened as a stream, and perhaps indexed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import add
from typing import Protocol

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk
from feedline.stages.horizon import Horizon, merge_horizons
from feedline.stages.pieces import Piece, Position

_FIRST_BLOCK = 64
_BLOCK = 8192  # index arithmetic is 40 times as fast in blocks of this size as in blocks of 64


class Runtime(Protocol):
    """What a stream may ask of whoever runs it."""

    @property
    def in_background(self) -> bool: ...

    @property
    def timeout(self) -> float | None: ...

    def compute(self, pieces: Iterator[Piece], tolerant: bool = False) -> Iterator[Piece]:
        """The same stream with every chunk `Ready`, for a stage that has to look at its input.

        If `tolerant`, an element that fails comes as a piece of its own, which `failure_in` recognises.
        """

    def read_ahead[T](self, blocks: Iterator[T], what: str, mostly_waits: bool = False) -> Iterator[T]:
        """Advances `blocks` on another thread, where there is one."""

    def report(self, whereabouts: Callable[[], str]) -> None:
        """Says what the stream is about to wait for, in case that times out."""


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    scope: Scope
    stride: int = 1  # how many of this stage's elements make one delivered batch
    needed: int = 0  # a hint that no more than this many of the epoch's elements will be used; 0 if unknown
    horizon: Horizon = field(default_factory=dict)
    path: str = ""  # the names of the inputs that lead here
    tolerant: bool = False  # a later stage skips failures, so they should flow on
    side_by_side: bool = False  # other inputs are being read too, so a slow source should not hold them up

    def wider(self, factor: int) -> Context:
        return replace(self, stride=self.stride * factor, needed=self.needed * factor)

    def inside(self, name: str | int, scope: Scope | None = None) -> Context:
        """For one of several inputs, which draws on its own unless it is given a `scope`."""
        return replace(self, scope=scope or self.scope.inside(name), path=f"{self.path}/{name}")

    def reaching(self, horizon: Horizon) -> Context:
        return replace(self, horizon=merge_horizons(self.horizon, horizon)) if horizon else self

    def within(self, scope: Scope) -> Context:
        return replace(self, scope=scope)


class Stage:
    """An indexed stage defines `get`, a stream `open`. One that defines both yields the same either way."""

    @property
    def branches(self) -> dict[str, Stage]:
        """Its inputs by name, other than an operator's parent."""
        return {}

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return tuple(self.branches.values())

    @property
    def indexed(self) -> bool:
        return True

    @property
    def scans(self) -> bool:
        """Whether its position is just an index. That of a mix is more, although it may be indexed."""
        return self.indexed

    @property
    def rereads(self) -> bool:
        """Whether a resume may read some of its input again, or its last output depended on later input."""
        return False

    @property
    def skips_indices(self) -> bool:
        """Whether its elements' indices are their pieces' `ids`, rather than consecutive."""
        return False

    @property
    def blocks(self) -> Indices | None:
        """The bounds of stretches that are stored together, such as files."""
        return None

    @property
    def length(self) -> int | None:
        """Elements in an epoch; None if that is endless, or unknown before reading."""
        return None

    @property
    def endless(self) -> bool:
        return False

    @property
    def reshuffles(self) -> bool:
        """Whether a place holds another element in each epoch."""
        return any(stage.reshuffles for stage in self.inputs)

    def signature(self) -> str:
        """All of this stage that a saved position depends on; empty if nothing."""
        raise NotImplementedError

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        raise NotImplementedError

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        """The rest of an epoch, in pieces that are never empty."""
        blocks = scan(partial(self.get, scope=context.scope), position or 0, self.length, context.stride)
        return (Piece(chunk, start, partial(add, start)) for start, chunk in blocks)

    def count(self, position: Position) -> int:
        """How many elements come before `position`."""
        return int(position[0] if isinstance(position, list) else position or 0)

    def locate(self, index: int, scope: Scope) -> Position:
        """The position of an indexed stage before element `index`."""
        return index

    def walk(self) -> Iterator[Stage]:
        yield self
        for stage in self.inputs:
            yield from stage.walk()


@dataclass(frozen=True, eq=False)
class Operator(Stage):
    """A stage with one input, which it resembles unless it says otherwise."""

    parent: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.parent, *self.branches.values())

    @cached_property
    def indexed(self) -> bool:
        return self.parent.indexed

    @cached_property
    def length(self) -> int | None:
        return self.parent.length

    @cached_property
    def endless(self) -> bool:
        return self.parent.endless


@dataclass(frozen=True, eq=False)
class StreamOperator(Operator):
    """One whose outputs cannot be found without reading its input."""

    @cached_property
    def indexed(self) -> bool:
        return False

    @cached_property
    def length(self) -> int | None:
        return None


@dataclass(frozen=True, eq=False)
class Combination(Stage):
    parts: tuple[Stage, ...]

    @property
    def branches(self) -> dict[str, Stage]:
        return {str(number): part for number, part in enumerate(self.parts)}

    @cached_property
    def indexed(self) -> bool:
        return all(part.indexed for part in self.parts)


def chain(stage: Stage) -> Iterator[Stage]:
    """`stage` and its parents, back to a source or to a stage with several inputs."""
    yield stage
    while isinstance(stage, Operator):
        yield (stage := stage.parent)


def scan(get: Callable[[Indices], Chunk], start: int, stop: int | None, stride: int) -> Iterator[tuple[int, Chunk]]:
    """Consecutive blocks of whole batches, with their first index. The first is small, to start at once."""
    count = max(1, _FIRST_BLOCK // stride) * stride
    while stop is None or start < stop:
        end = start + count if stop is None else min(start + count, stop)
        chunk = get(np.arange(start, end))
        yield start, chunk
        start, count = end, max(1, _BLOCK * len(chunk) // max(chunk.weight(), 1) // stride) * stride

"""What every operator is: an immutable node that can be opened as a stream, and perhaps indexed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import add
from typing import Protocol, TypeVar

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk
from feedline.stages.pieces import Piece, Position

T = TypeVar("T")

_FIRST_BLOCK = 64
_BLOCK = 8192  # index arithmetic is 40 times as fast in blocks of this size as in blocks of 64


class Runtime(Protocol):
    """What a stream may ask of whoever runs it."""

    @property
    def in_background(self) -> bool: ...

    def compute(self, stage: "Stage", pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The same stream with every chunk `Ready`, for a stage that has to look at its input."""

    def read_ahead(self, blocks: Iterator[T], what: str) -> Iterator[T]:
        """Advances `blocks` on another thread, where there is one."""

    def report(self, whereabouts: Callable[[], str]) -> None:
        """Says what the stream is about to wait for, in case that times out."""


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    scope: Scope
    stride: int = 1  # how many of this stage's elements make one delivered batch
    needed: int = 0  # a hint that no more than this many of the epoch's elements will be used; 0 if unknown

    def wider(self, factor: int) -> "Context":
        return replace(self, stride=self.stride * factor, needed=self.needed * factor)

    def within(self, scope: Scope) -> "Context":
        return replace(self, scope=scope)


class Stage:
    """An indexed stage defines `get`, a stream `open`. One that defines both yields the same either way."""

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return ()

    @property
    def indexed(self) -> bool:
        return True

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

    def walk(self) -> Iterator["Stage"]:
        yield self
        for stage in self.inputs:
            yield from stage.walk()


@dataclass(frozen=True, eq=False)
class Operator(Stage):
    """A stage with one input, which it resembles unless it says otherwise."""

    parent: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.parent,)

    @cached_property
    def indexed(self) -> bool:
        return self.parent.indexed

    @cached_property
    def length(self) -> int | None:
        return self.parent.length

    @cached_property
    def endless(self) -> bool:
        return self.parent.endless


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

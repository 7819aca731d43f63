"""The map family: a user's function on each element, with its index or its own random draws."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from feedline.order.seeds import Indices, Scope, Seed, combine
from feedline.stages.chunks import Applied, Chunk, Op, Work
from feedline.stages.generators import GlobalGenerators, seed_globals
from feedline.stages.pieces import Piece, Position
from feedline.stages.stage import Context, Operator
from feedline.stages.values import Values, rows

_FRESH_PHILOX = {"bit_generator": "Philox", "buffer": [0] * 4, "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Call(Op):
    """`function(x)`.

    A function may declare `runs_on_threads = True`. It may also offer `for_chunk(count, allocate)`, which
    returns the function to use for the next `count` elements, so that it can write into the batch's memory.
    """

    works_in_strips = True
    needs_indices = False

    def __init__(self, method: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{method} needs a function, not a {type(function).__name__}.")
        if is_async(function) and not self.awaits:
            raise TypeError(f"{method} cannot wait for an async function. Call that in a map before it.")
        self.function = function
        self.label = f"{method}({getattr(function, '__name__', type(function).__name__)})"
        self.runs_user_code = getattr(function, "runs_on_threads", False) is not True

    def prepared(self, work: Work) -> Any:
        if not hasattr(type(self.function), "for_chunk"):
            return self.function
        return work.once("function", lambda count: cast(Any, self.function).for_chunk(count, work.allocate))

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(work)
        for value in rows(values):
            done.append(function(value))
        return done


class CallWithIndex(Call):
    needs_indices = True

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.function
        for index, value in zip(extras[0].tolist(), rows(values), strict=True):
            done.append(function(index, value))
        return done


class CallWithGenerator(Call):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(work)
        # Giving one Philox a new key costs a twentieth of building a generator.
        rng, key = work.once("generator", lambda count: np.random.Generator(np.random.Philox(key=0))), [0, 0]
        bits: Any = rng.bit_generator
        state = {**_FRESH_PHILOX, "state": {"counter": [0] * 4, "key": key}}
        for key[0], value in zip(extras[0].tolist(), rows(values), strict=True):
            bits.state = state
            done.append(function(value, rng))
        return done


class CallSeeded(Call):
    """Seeds the global generators for each element, and puts the caller's back afterwards."""

    seeds_globals = True

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(work)
        callers = GlobalGenerators.save()
        try:
            for key, value in zip(extras[0].tolist(), rows(values), strict=True):
                seed_globals(key)
                done.append(function(value))
        finally:
            callers.restore()
        if callers.torch is None and "torch" in sys.modules:  # the function imported it, too late to be seeded
            done.clear()
            return self.apply(values, extras, done, work)
        return done


@dataclass(frozen=True, eq=False)
class Map(Operator):
    """Has no position of its own, so maps may be edited between a save and a restore."""

    op: Call
    seed: Seed | None = None

    @property
    def scans(self) -> bool:
        return self.parent.scans

    @property
    def skips_indices(self) -> bool:
        return self.parent.skips_indices

    @property
    def blocks(self) -> Indices | None:
        return self.parent.blocks

    def count(self, position: Position) -> int:
        return self.parent.count(position)

    def locate(self, index: int, scope: Scope) -> Position:
        return self.parent.locate(index, scope)

    def signature(self) -> str:
        return ""

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self._applied(self.parent.get(indices, scope), lambda: indices, scope)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        by_id = self.seed is not None or self.skips_indices
        return (
            piece.holding(self._applied(piece.chunk, piece.ids if by_id else piece.indices, context.scope))
            for piece in self.parent.open(position, context)
        )

    def _applied(self, chunk: Chunk, numbers: Callable[[], Indices], scope: Scope) -> Chunk:
        if self.seed:
            return Applied(self.op, chunk, (combine(scope.key(self.seed), numbers().astype(np.uint64)),))
        return Applied(self.op, chunk, (numbers(),) if self.op.needs_indices else ())

"""The map family: a user's function on each element, with its index or its own random draws."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Scope, Seed, combine
from feedline.stages.chunks import Applied, Chunk, Op, Work
from feedline.stages.pieces import Piece, Position
from feedline.stages.stage import Context, Operator
from feedline.stages.values import Values, rows


class Call(Op):
    """`function(x)`.

    A function may declare `runs_on_threads = True`. It may also offer `for_chunk(count, allocate)`, which
    returns the function to use for the next `count` elements, so that it can write into the batch's memory.
    """

    def __init__(self, method: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{method} needs a function, not a {type(function).__name__}.")
        self.function = function
        self.label = f"{method}({getattr(function, '__name__', type(function).__name__)})"
        self.runs_user_code = getattr(function, "runs_on_threads", False) is not True

    def prepared(self, count: int, work: Work) -> Callable[..., Any]:
        for_chunk = getattr(type(self.function), "for_chunk", None)
        return for_chunk(self.function, count, work.allocate) if for_chunk else self.function

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(len(values), work)
        for value in rows(values):
            done.append(function(value))
        return done


class CallWithIndex(Call):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.function
        for index, value in zip(extras[0].tolist(), rows(values), strict=True):
            done.append(function(index, value))
        return done


class CallWithGenerator(Call):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(len(values), work)
        # Giving one Philox a new key costs a twentieth of building a generator.
        bits: Any = np.random.Philox(key=0)
        rng, key = np.random.Generator(bits), [0, 0]
        state = {**bits.state, "state": {"counter": [0] * 4, "key": key}, "buffer": [0] * 4}
        for key[0], value in zip(extras[0].tolist(), rows(values), strict=True):
            bits.state = state
            done.append(function(value, rng))
        return done


class CallSeeded(Call):
    """Seeds the global generators for each element, and puts the caller's back afterwards."""

    seeds_globals = True

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function = self.prepared(len(values), work)
        torch = sys.modules.get("torch")
        with ExitStack() as restore:
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
            if torch:
                restore.callback(torch.set_rng_state, torch.get_rng_state())
            for key, value in zip(extras[0].tolist(), rows(values), strict=True):
                # All three are Mersenne Twisters: with one seed they would draw the same bits.
                random.seed(key)
                np.random.seed(key >> 32)
                if torch:
                    torch.default_generator.manual_seed(key)
                done.append(function(value))
        if torch is None and "torch" in sys.modules:  # the function imported it, too late to be seeded
            done.clear()
            return self.apply(values, extras, done, work)
        return done


@dataclass(frozen=True, eq=False)
class Map(Operator):
    """Has no position of its own, so maps may be edited between a save and a restore."""

    op: Op
    seed: Seed | None = None

    def signature(self) -> str:
        return ""

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self._applied(self.parent.get(indices, scope), lambda: indices, scope)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        for piece in self.parent.open(position, context):
            numbers = piece.ids if self.seed else piece.indices
            yield piece.holding(self._applied(piece.chunk, numbers, context.scope))

    def _applied(self, chunk: Chunk, numbers: Callable[[], Indices], scope: Scope) -> Chunk:
        if self.seed:
            return Applied(self.op, chunk, (combine(scope.key(self.seed), numbers().astype(np.uint64)),))
        return Applied(self.op, chunk, (numbers(),) if isinstance(self.op, CallWithIndex) else ())

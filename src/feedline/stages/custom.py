"""The base classes for users' own stages."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Scope, Seed, combine, digest
from feedline.stages.chunks import Chunk, Op, Ready, Work
from feedline.stages.stage import Operator, Stage
from feedline.stages.values import Fields, Values, rows
from feedline.stages.window import Windowed


def _signature(stage: Any) -> str:
    """The class's name and its plain fields."""
    values = {field.name: getattr(stage, field.name) for field in dataclasses.fields(stage)}
    plain = [f"{name}={value!r}" for name, value in values.items() if isinstance(value, (int, float, str))]
    return f"{type(stage).__name__}({', '.join(plain)})"


@dataclass(frozen=True, eq=False)
class IndexedStage(Operator):
    """Define `get`, and `length` if that differs from the parent's."""

    def signature(self) -> str:
        return _signature(self)

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        """The elements at an array of indices: most often `self.parent.get(other_indices, scope)`."""
        raise NotImplementedError


class _Compute(Op):
    label = "window"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        return Fields((values, np.zeros(len(values), np.int64)))


_COMPUTE = _Compute()


@dataclass(frozen=True, eq=False)
class WindowStage(Windowed):
    """Define `process`. A resume calls it again on the window that was open."""

    def process(self, elements: list[Any], rng: np.random.Generator) -> list[Any]:
        """Any number of outputs for `window` elements, or fewer at the end. It may depend on nothing else."""
        raise NotImplementedError

    @property
    def measure(self) -> Op:
        return _COMPUTE

    def signature(self) -> str:
        return _signature(self)

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        alike: list[Stage] = [stage for stage in self.walk() if type(stage) is type(self)]
        key = combine(scope.key(Seed(0, digest(self.signature(), len(alike)))), number)
        first = f"the window that begins with {elements.namer()(0)}"
        try:
            outputs = self.process(
                rows(elements.compute(Work(copies_dicts=True))), np.random.Generator(np.random.Philox(key=key))
            )
            return Ready(list(outputs), lambda index: f"output {index} of {first}")
        except Exception as error:
            error.add_note(f"In {self.signature()}, at {first}.")
            raise

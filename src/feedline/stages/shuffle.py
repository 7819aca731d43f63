"""Shuffling: everything, or within windows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.order.permutation import permute
from feedline.order.seeds import Indices, Scope, Seed, combine
from feedline.order.windows import permute_locally
from feedline.stages.chunks import Chunk
from feedline.stages.select import Choose, Slice, Split
from feedline.stages.sources import Read
from feedline.stages.stage import Operator, Stage
from feedline.stages.window import Windowed


@dataclass(frozen=True, eq=False)
class Shuffle(Operator):
    """Visits the parent in a new pseudo-random order each epoch, in constant memory."""

    seed: Seed
    window: int | None = None

    def __post_init__(self) -> None:
        _check_sources(self.parent, self.window or self.parent.length or 0)

    @property
    def reshuffles(self) -> bool:
        return True

    def signature(self) -> str:
        return f"shuffle(seed={self.seed.value}" + (f", window={self.window})" if self.window else ")")

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        length, keys = self.length or 0, scope.order_key(self.seed)
        if self.window is None:
            return self.parent.get(permute(indices, length, keys), scope)
        places = np.empty_like(indices)
        for key in [keys] if isinstance(keys, int) else np.unique(keys).tolist():
            which = slice(None) if isinstance(keys, int) else keys == key
            places[which] = permute_locally(indices[which], length, self.window, self.parent.blocks, key)
        return self.parent.get(places, scope)


def _check_sources(stage: Stage, count: int) -> None:
    """Tells each source how long a stretch of it is mixed when `count` neighbours of `stage` are."""
    if isinstance(stage, Read):
        stage.check_shuffle(count)
    elif isinstance(stage, Slice):
        _check_sources(stage.parent, count * abs(stage.step))
    elif not isinstance(stage, (Choose, Split)):  # whose order is scattered already
        for part in stage.inputs:
            _check_sources(part, count * part.length // stage.length if part.length and stage.length else count)


@dataclass(frozen=True, eq=False)
class ShuffleWindows(Windowed):
    seed: Seed

    @cached_property
    def length(self) -> int | None:
        return self.parent.length

    @property
    def reshuffles(self) -> bool:
        return True

    def signature(self) -> str:
        return f"shuffle(seed={self.seed.value}, window={self.window})"

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        key = combine(scope.order_key(self.seed), number)
        return elements.take(permute(np.arange(len(elements)), len(elements), key))

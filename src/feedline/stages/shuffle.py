"""Shuffling."""

from dataclasses import dataclass

from feedline.order.permutation import permute
from feedline.order.seeds import Indices, Scope, Seed
from feedline.stages.chunks import Chunk
from feedline.stages.stage import Operator


@dataclass(frozen=True, eq=False)
class Shuffle(Operator):
    """Visits the parent in a new pseudo-random order each epoch, in constant memory."""

    seed: Seed

    @property
    def reshuffles(self) -> bool:
        return True

    def signature(self) -> str:
        return f"shuffle(seed={self.seed.value})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return self.parent.get(permute(indices, self.length or 0, scope.order_key(self.seed)), scope)

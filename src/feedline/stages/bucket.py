"""Batches of like length."""

from dataclasses import dataclass
from typing import Any

from feedline.order.packing import buckets
from feedline.order.seeds import Scope, Seed, combine, digest
from feedline.stages.batch import Collate
from feedline.stages.chunks import Chunk, Grouped, Op
from feedline.stages.measure import Size
from feedline.stages.window import Windowed

_SEED = Seed(0, digest("bucket"))


@dataclass(frozen=True, eq=False)
class Bucket(Windowed):
    length_of: Size
    size: int | None
    max_tokens: int | None
    op: Collate

    @property
    def measure(self) -> Op:
        return self.length_of

    @property
    def reshuffles(self) -> bool:
        return True

    def signature(self) -> str:
        return f"bucket(size={self.size}, max_tokens={self.max_tokens}, window={self.window})"

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        if self.max_tokens is not None and measures.max() > self.max_tokens:
            raise ValueError(
                f"bucket: {elements.namer()(int(measures.argmax()))} has length {measures.max()}, which is over "
                f"max_tokens={self.max_tokens}. Raise that, or cut or filter such samples first."
            )
        key = combine(scope.order_key(_SEED), number)
        members, bounds = buckets(measures, self.size or self.window, self.max_tokens, key)
        return Grouped(self.op, elements.take(members), bounds)

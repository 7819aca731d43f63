"""Files read from front to back, several at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from feedline.order.permutation import permute
from feedline.order.seeds import Seed
from feedline.stages.chunks import Ready
from feedline.stages.interleave import interleave
from feedline.stages.pieces import Piece, Position
from feedline.stages.sources import describe_files
from feedline.stages.stage import Context, Stage
from feedline.storage.paths import File
from feedline.storage.records import Block, Format, scan


@dataclass(frozen=True, eq=False)
class Stream(Stage):
    files: tuple[File, ...]
    format: Format
    seed: Seed | None
    parallel: int
    share: slice = field(default_factory=lambda: slice(None))  # of the files, for one lane

    @property
    def indexed(self) -> bool:
        return False

    @property
    def reshuffles(self) -> bool:
        return self.seed is not None

    def signature(self) -> str:
        seed = self.seed and self.seed.value
        return f"stream({describe_files(self.files)}, {self.format!r}, seed={seed}, parallel={self.parallel})"

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        order = np.arange(len(self.files))[self.share]
        if self.seed:
            order = order[permute(np.arange(len(order)), len(order), context.scope.order_key(self.seed))]

        def open_file(number: int, offset: Position) -> Iterator[Piece]:
            file = self.files[order[number]]
            blocks = scan(file, self.format, offset or 0)
            blocks = context.runtime.read_ahead(blocks, f"stream, in {file.path}", mostly_waits=not file.is_local)
            return map(partial(_piece, file.path), blocks)

        return interleave(open_file, len(order), self.parallel, position)


def _piece(path: str, block: Block) -> Piece:
    return Piece(Ready(block.samples, partial(_name, path, block.name)), 0, partial(_offset, block.ends))


def _name(path: str, name: Callable[[int], str], index: int) -> str:
    return f"{name(index)} in {path}"


def _offset(ends: Sequence[int], k: int) -> int:
    return int(ends[k - 1])

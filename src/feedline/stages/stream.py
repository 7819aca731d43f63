"""Files read from front to back, several at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from feedline.order.permutation import permute
from feedline.order.seeds import Seed
from feedline.stages.chunks import Ready
from feedline.stages.interleave import interleave
from feedline.stages.pieces import Piece, Position
from feedline.stages.sources import Read, describe_files
from feedline.stages.stage import Context, Runtime, Stage
from feedline.storage.compression import split_compression
from feedline.storage.paths import File
from feedline.storage.records import Block, Format, Records, scan

_FILES_IN_A_PIECE = 4096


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

        if getattr(self.format, "whole_files", False):  # Taking a sample from each in turn is reading them in order.
            firsts = range(position or 0, len(order), _FILES_IN_A_PIECE)
            get = partial(self._indexed.get, scope=context.scope)
            return (Piece(get(order[at : at + _FILES_IN_A_PIECE]), at, at.__add__) for at in firsts)

        def open_file(number: int, offset: Position) -> Iterator[Piece]:
            file = self.files[order[number]]
            blocks, what = scan(file, self.format, offset or 0), f"stream, in {file.path}"
            # With nothing to wait for or to inflate, one more thread would only compete for the GIL.
            if file.is_local and getattr(self.format, "holds_gil", False) and not split_compression(file.name)[1]:
                return map(partial(_piece, file.path), _reported(blocks, what, context.runtime))
            return map(partial(_piece, file.path), context.runtime.read_ahead(blocks, what, not file.is_local))

        return interleave(open_file, len(order), self.parallel, position)

    @cached_property
    def _indexed(self) -> Read:
        return Read(Records(self.files, self.format), repr(self.format))


def _reported(blocks: Iterator[Block], what: str, runtime: Runtime) -> Iterator[Block]:
    runtime.report(lambda: what)
    for block in blocks:
        yield block
        runtime.report(lambda: what)


def _piece(path: str, block: Block) -> Piece:
    return Piece(Ready(block.samples, partial(_name, path, block.name)), 0, partial(_offset, block.ends))


def _name(path: str, name: Callable[[int], str], index: int) -> str:
    return f"{name(index)} in {path}"


def _offset(ends: Sequence[int], k: int) -> int:
    return int(ends[k - 1])

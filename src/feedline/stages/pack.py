"""Several samples in each row of a fixed length."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from feedline.errors import StateError
from feedline.order.packing import Layout, end_to_end, fit
from feedline.order.seeds import Indices, Scope, digest, digest_array
from feedline.stages.chunks import Applied, Chunk, Grouped, Namer, Op
from feedline.stages.horizon import horizon_of
from feedline.stages.measure import Measured
from feedline.stages.pack_rows import Cut, FillRows, Prepare, RowFormat
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.stage import Context, Operator, StreamOperator
from feedline.stages.window import Windowed

type PackMethod = Literal["best_fit", "first_fit", "concat"]
type Overflow = Literal["error", "split", "truncate", "drop"]

_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Packing:
    """What all three ways to pack have in common."""

    format: RowFormat
    method: PackMethod
    overflow: Overflow
    most: int | None

    def signature(self, window: int | None) -> str:
        return (
            f"pack({dict(self.format.lengths)}, {self.method}, window={window}, overflow={self.overflow!r}, "
            f"max_sequences_per_bin={self.most})"
        )

    @cached_property
    def prepare(self) -> Op:
        return Prepare(self.format)

    @cached_property
    def cut(self) -> Op:
        return Cut(self.format)

    @cached_property
    def fill(self) -> Op:
        return FillRows(self.format)

    def fitted(self, sizes: Indices, number: int, name: Namer) -> Layout:
        room = np.array([length for _, length in self.format.lengths])
        for sample, field in np.argwhere(sizes > room).tolist() if self.overflow in ("error", "drop") else ():
            what = f"{name(sample)} has {sizes[sample, field]} in {self.format.lengths[field][0]!r}"
            what += f", over the row's {room[field]}"
            if self.overflow == "error":
                raise ValueError(f'pack: {what}. Lengthen the rows, or say overflow="split", "truncate" or "drop".')
            _log.warning("pack drops a sample: %s.", what)
        key = digest("pack", number, digest_array(sizes))
        return fit(sizes, room, self.most or 2**62, self.method == "best_fit", self.overflow, key)

    def concatenated(self, sizes: Indices, offset: int, last: bool, name: Namer) -> Layout:
        """The first field that is not carried decides. The others are as long, or are carried single values."""
        carried = np.array([field in self.format.carried for field, _ in self.format.lengths])
        lead = int(carried.argmin())
        room, tokens = self.format.lengths[lead][1], sizes[:, lead : lead + 1]
        if len(wrong := np.argwhere((sizes != tokens) & ~(carried & (sizes == 1)))):
            raise ValueError(
                f'pack(method="concat") cuts all fields at the same places, but {name(int(wrong[0, 0]))} has lengths '
                f'{sizes[wrong[0, 0]].tolist()}. Use method="best_fit" for fields with lengths of their own.'
            )
        most = min(self.most or room, *(length for _, length in self.format.lengths))
        layout = end_to_end(tokens[:, 0].tolist(), offset, room, most, last)
        whole = sizes[layout.samples] != tokens[layout.samples]
        return Layout(
            layout.bounds, layout.samples, np.where(whole, 0, layout.starts), np.where(whole, 1, layout.stops)
        )

    def rows(self, samples: Chunk, sizes: Indices, layout: Layout, checked: bool = True) -> Chunk:
        """`samples` and `sizes` have an entry for each stretch of the layout."""
        if not checked or layout.starts.any() or (layout.stops != sizes).any():
            samples = Applied(self.cut, samples, (layout.starts, layout.stops, sizes))
        return Grouped(self.fill, samples, layout.bounds)


@dataclass(frozen=True, eq=False)
class PackWindows(Windowed):
    packing: Packing

    @property
    def measure(self) -> Op:
        return self.packing.prepare

    def signature(self) -> str:
        return self.packing.signature(self.window)

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        layout = self.packing.fitted(measures, number, elements.namer())
        return self.packing.rows(elements.take(layout.samples), measures[layout.samples], layout)


@dataclass(frozen=True, eq=False)
class PackEndToEnd(StreamOperator):
    """Its position is the parent's before the last sample that was used, how much of it was, and its length."""

    packing: Packing

    @property
    def rereads(self) -> bool:
        return True

    def signature(self) -> str:
        return self.packing.signature(None)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, inner, offset, expected, horizon = position or (0, None, 0, None, {})
        cursor, wanted = Measured(self.parent, self.packing.prepare, inner, context.reaching(horizon)), 2
        while (available := cursor.fill(wanted)) or expected:
            if not available:
                cursor.raise_if_failed()
            if expected and (not available or cursor.measures[0].max() != expected):
                raise StateError(
                    f"The sample that pack was in the middle of no longer has length {expected}. "
                    "Has a tokenizer, a filter or the data before it changed?"
                )
            piece, sizes, expected = cursor.peek(available), cursor.measures, None
            stopped = available < wanted
            layout = self.packing.concatenated(sizes, offset, stopped and not cursor.failed, piece.chunk.namer())
            if len(layout):
                last = layout.bounds[1:] - 1
                ends = layout.samples[last], layout.stops[last].max(axis=1), sizes[layout.samples[last]].max(axis=1)
                chunk = self.packing.rows(piece.chunk.take(layout.samples), sizes[layout.samples], layout)
                yield Piece(chunk, count, partial(_mark, count, cursor.position, piece.mark, ends))
                count, offset = count + len(layout), int(ends[1][-1])
                if ends[0][-1]:
                    cursor.read(int(ends[0][-1]))
            if stopped:
                break
            wanted = cursor.available + max(1, cursor.available // 2)
        cursor.raise_if_failed()


def _mark(count: int, before: Callable[[], Position], inner: Mark, ends: tuple[Indices, ...], k: int) -> Position:
    sample, offset, size = (int(column[k - 1]) for column in ends)
    return [count + k, inner(sample) if sample else before(), offset, size, horizon_of(inner(sample + 1))]


@dataclass(frozen=True, eq=False)
class PackKnown(Operator):
    """With all lengths known ahead, the rows are planned once and can be read in any order."""

    packing: Packing
    window: int
    sizes: Indices

    @cached_property
    def length(self) -> int:
        return len(self._layout)

    @cached_property
    def _layout(self) -> Layout:
        if self.packing.method == "concat" or not len(self.sizes):
            return self.packing.concatenated(self.sizes, 0, True, partial(_name, 0))
        firsts = range(0, len(self.sizes), self.window)
        parts = [
            self.packing.fitted(self.sizes[first : first + self.window], number, partial(_name, first))
            for number, first in enumerate(firsts)
        ]
        return Layout(
            np.concatenate([[0], *(np.diff(part.bounds) for part in parts)]).cumsum(),
            np.concatenate([part.samples + first for part, first in zip(parts, firsts, strict=True)]),
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.stops for part in parts]),
        )

    def signature(self) -> str:
        return f"{self.packing.signature(self.window)} of sizes {digest_array(self.sizes):016x}"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        layout = self._layout.rows(indices)
        samples = self.parent.get(layout.samples, scope.select(np.arange(len(indices)).repeat(np.diff(layout.bounds))))
        return self.packing.rows(samples, self.sizes[layout.samples], layout, checked=False)


def _name(first: int, index: int) -> str:
    return f"element {first + index}"

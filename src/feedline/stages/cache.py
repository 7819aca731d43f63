"""Keeps elements once they are computed, in memory or on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Applied, Chunk, Op, Ready, Work, route
from feedline.stages.pieces import Mark, Piece, Position
from feedline.stages.snapshots import from_bytes, to_bytes
from feedline.stages.stage import Context, Operator, scan
from feedline.stages.values import Integers, Values, detached, rows
from feedline.storage.blobs import Blobs


class Store(Protocol):
    """Elements by index. A stream's length is kept at index -1, once it has been read to its end."""

    def has(self, indices: Indices) -> NDArray[np.bool_]: ...

    def get(self, indices: Indices) -> Chunk: ...

    def put(self, indices: Indices, values: list[Any]) -> None: ...


def _name(indices: Indices, at: int) -> str:
    return f"element {indices[at]} of the cache"


class _Hand(Op):
    """Hands out dicts of their own, since whoever gets one may change it."""

    label = "cache"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        return Ready(values).compute(Work(copies_dicts=True))


class MemoryStore:
    _hand = _Hand()

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def has(self, indices: Indices) -> NDArray[np.bool_]:
        return np.fromiter(map(self._values.__contains__, indices.tolist()), bool, len(indices))

    def get(self, indices: Indices) -> Chunk:
        return Applied(
            self._hand, Ready(list(map(self._values.__getitem__, indices.tolist())), partial(_name, indices))
        )

    def put(self, indices: Indices, values: list[Any]) -> None:
        self._values.update(zip(indices.tolist(), values, strict=True))


@dataclass(frozen=True, eq=False)
class DiskStore(Op):
    blobs: Blobs
    label = "cache"
    runs_user_code = False

    def has(self, indices: Indices) -> NDArray[np.bool_]:
        return np.array(self.blobs.has(indices.tolist()), bool)

    def get(self, indices: Indices) -> Chunk:
        return Applied(self, Ready(Integers(indices), partial(_name, indices)))

    def put(self, indices: Indices, values: list[Any]) -> None:
        self.blobs.put(indices.tolist(), list(map(to_bytes, values)))

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        return list(map(from_bytes, self.blobs.get(rows(values))))


@dataclass(frozen=True, eq=False)
class _Tap(Op):
    """Sends a copy of its input back with the task's results, for the loader to store."""

    store: Store | None
    label = "cache"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        work.kept.append((self, extras[0], list(map(detached, rows(values)))))
        return values

    def keep(self, indices: Indices, values: list[Any]) -> None:
        assert self.store
        self.store.put(indices, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tap, (None,)


@dataclass(frozen=True, eq=False)
class Cache(Operator):
    """A stream's position holds the parent's too, unless the element came from the cache."""

    store: Store = field(compare=False)

    @cached_property
    def _tap(self) -> Op:
        return _Tap(self.store)

    @property
    def blocks(self) -> Indices | None:
        return self.parent.blocks

    def signature(self) -> str:
        return "" if self.indexed else "cache"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        def fetch(stored: int, at: Indices) -> Chunk:
            if stored:
                return self.store.get(indices[at])
            return Applied(self._tap, self.parent.get(indices[at], scope.select(at)), (indices[at],))

        return route(self.store.has(indices).astype(np.int64), fetch)

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        return super().open(position, context) if self.indexed else self._stream(position, context)

    def _stream(self, position: Position, context: Context) -> Iterator[Piece]:
        count, inner = position or (0, None)
        end = np.array([-1])
        if self.store.has(end)[0]:
            length = self.store.get(end).compute(Work())[0]
            for start, chunk in scan(self.store.get, count, length, context.stride):
                yield Piece(chunk, start, partial(_mark, start, None))
            return
        # Only a pass from the very start makes the cache whole. It also finds a place that was saved from one.
        whole, stop = inner is None, 0
        for piece in context.runtime.compute(self.parent.open(inner, context)):
            stop = piece.start + len(piece)
            if whole:
                self.store.put(piece.indices(), list(map(detached, rows(piece.chunk.compute(Work())))))
            if stop > count:
                piece = Piece(piece.chunk, piece.start, partial(_mark, piece.start, piece.mark))
                yield piece.cut(max(count - piece.start, 0), len(piece))
        if whole:
            self.store.put(end, [stop])


def _mark(count: int, inner: Mark | None, k: int) -> Position:
    return [count + k, inner and inner(k)]

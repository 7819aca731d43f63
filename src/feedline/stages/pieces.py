"""A running stream is an iterator of pieces: chunks that know the position after each of their elements."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from feedline.order.seeds import Indices
from feedline.stages.chunks import Chunk, join

# Where a stage is in an epoch: a small value that JSON can hold. None is the start.
type Position = Any
# `mark(k)` is the position after a piece's first `k` elements, from 1 on. It is called only when a state
# is taken, and long after the piece was made, so it must hold neither data nor anything that changes.
type Mark = Callable[[int], Position]


@dataclass(slots=True)
class Piece:
    chunk: Chunk
    start: int  # how many elements of the epoch came before
    mark: Mark
    kept_ids: Indices | None = None  # set by a filter, so that dropping one element moves no other's draws

    def __len__(self) -> int:
        return len(self.chunk)

    def indices(self) -> Indices:
        return np.arange(self.start, self.start + len(self))

    def ids(self) -> Indices:
        """What tells this piece's elements apart to a random stage."""
        return self.indices() if self.kept_ids is None else self.kept_ids

    def cut(self, first: int, stop: int) -> Piece:
        if first == 0 and stop >= len(self):
            return self
        which, mark = slice(first, stop), self.mark
        ids = None if self.kept_ids is None else self.kept_ids[which]
        return Piece(self.chunk.take(which), self.start + first, lambda k: mark(first + k), ids)

    def holding(self, chunk: Chunk) -> Piece:
        return Piece(chunk, self.start, self.mark, self.kept_ids)


def merge(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    marks, starts = [piece.mark for piece in pieces], list(accumulate(map(len, pieces), initial=0))

    def mark(k: int) -> Position:
        part = bisect_left(starts, k) - 1
        return marks[part](k - starts[part])

    ids = None if all(piece.kept_ids is None for piece in pieces) else np.concatenate([piece.ids() for piece in pieces])
    return Piece(join([piece.chunk for piece in pieces]), pieces[0].start, mark, ids)


class Cursor:
    """Reads a stream in counts of the reader's choosing.

    An error upstream waits until the elements before it have been read, so what comes out before an
    error does not depend on where pieces were cut.
    """

    def __init__(self, pieces: Iterator[Piece], position: Position = None) -> None:
        self.available = 0
        self.last_piece_size = 0
        self.position: Callable[[], Position] = lambda: position
        self._pieces: Iterator[Piece] | None = pieces
        self._buffer: deque[Piece] = deque()
        self._used = 0  # of the first piece in the buffer
        self._error: Exception | None = None

    def fill(self, count: int) -> int:
        """Gathers `count` elements or more, and says how many there are: fewer if the stream has stopped."""
        while self.available < count and self._pieces is not None:
            try:
                piece = next(self._pieces)
            except StopIteration:
                self._pieces = None
            except Exception as error:
                self._pieces, self._error = None, error
            else:
                self._buffer.append(piece)
                self.last_piece_size = len(piece)
                self.available += self.last_piece_size
        return self.available

    @property
    def stopped(self) -> bool:
        """Whether nothing will follow what is available."""
        return self._pieces is None

    @property
    def failed(self) -> bool:
        return self._error is not None

    def raise_if_failed(self) -> None:
        """For a reader that `fill` left short: tells a failure from the end."""
        if self._error is not None:
            raise self._error

    def top_up(self, count: int) -> int:
        """As `fill`, but also when running low, so that inputs whose pieces are out of step still give large ones."""
        return self.fill(max(count, self.last_piece_size // 2 + 1))

    def peek(self, count: int) -> Piece:
        parts, first = [], self._used
        for piece in self._buffer:
            parts.append(piece.cut(first, min(first + count, len(piece))))
            first, count = 0, count - len(parts[-1])
            if not count:
                break
        return merge(parts)

    def read(self, count: int) -> Piece:
        piece = self.peek(count)
        self.available, self._used = self.available - count, self._used + count
        while self._buffer and self._used >= len(self._buffer[0]):
            self._used -= len(self._buffer.popleft())
        self.position = partial(piece.mark, count)
        return piece


def weave(cursors: list[Cursor], owners: Indices) -> tuple[Chunk, Callable[[int], list[tuple[int, Position]]]]:
    """Takes element `i` from cursor `owners[i]`. Also gives each cursor's count and position after any `k`."""
    before = [cursor.position for cursor in cursors]
    counts = np.bincount(owners, minlength=len(cursors)).tolist()
    parts = {number: cursors[number].read(count) for number, count in enumerate(counts) if count}
    marks = {number: part.mark for number, part in parts.items()}
    order = np.empty_like(owners)
    order[np.argsort(owners.astype(np.min_scalar_type(len(cursors))), kind="stable")] = np.arange(len(owners))

    def progress(k: int) -> list[tuple[int, Position]]:
        taken = np.bincount(owners[:k], minlength=len(before)).tolist()
        return [(count, marks[number](count) if count else before[number]()) for number, count in enumerate(taken)]

    return join([part.chunk for part in parts.values()], order if len(parts) > 1 else None), progress


def counted_mark(count: int, detail: int, inner: Mark, k: int) -> Position:
    return [count + k, detail, inner(k)]


def whole_groups(pieces: Iterator[Piece], size: int) -> Iterator[Piece]:
    """The same stream, cut at multiples of `size`. A last, short group comes alone."""
    cursor = Cursor(pieces)
    while (available := cursor.fill(size)) >= size:
        yield cursor.read(available - available % size)
    cursor.raise_if_failed()
    if available:
        yield cursor.read(available)


def grouped_mark(piece: Piece, size: int) -> Mark:
    """The mark of a piece whose every element stands for `size` of `piece`'s."""
    mark, count = piece.mark, len(piece)
    return lambda k: mark(min(k * size, count))

"""A running stream is an iterator of pieces: chunks that know the position after each of their elements."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from feedline.order.seeds import Indices
from feedline.stages.chunks import Chunk, join

# Where a stage is in an epoch: a small value that JSON can hold. None is the start.
Position: TypeAlias = Any
# `mark(k)` is the position after a piece's first `k` elements, from 1 on. It is called only when a state
# is taken, and long after the piece was made, so it must hold neither data nor anything that changes.
Mark: TypeAlias = Callable[[int], Position]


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

    def cut(self, first: int, stop: int) -> "Piece":
        if first == 0 and stop >= len(self):
            return self
        which, mark = slice(first, stop), self.mark
        ids = None if self.kept_ids is None else self.kept_ids[which]
        return Piece(self.chunk.take(which), self.start + first, lambda k: mark(first + k), ids)

    def holding(self, chunk: Chunk) -> "Piece":
        return Piece(chunk, self.start, self.mark, self.kept_ids)


def merge(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    marks, starts = [piece.mark for piece in pieces], list(accumulate(map(len, pieces), initial=0))

    def mark(k: int) -> Position:
        part = bisect_left(starts, k) - 1
        return marks[part](k - starts[part])

    ids = None if pieces[0].kept_ids is None else np.concatenate([piece.ids() for piece in pieces])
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
    def failed(self) -> bool:
        return self._error is not None

    def raise_if_failed(self) -> None:
        """For a reader that `fill` left short: tells a failure from the end."""
        if self._error is not None:
            raise self._error

    def read(self, count: int) -> Piece:
        parts, missing = [], count
        while missing:
            size = len(self._buffer[0])
            taken = min(missing, size - self._used)
            parts.append(self._buffer[0].cut(self._used, self._used + taken))
            missing -= taken
            self._used += taken
            if self._used == size:
                self._buffer.popleft()
                self._used = 0
        self.available -= count
        piece = merge(parts)
        mark = piece.mark
        self.position = lambda: mark(count)
        return piece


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

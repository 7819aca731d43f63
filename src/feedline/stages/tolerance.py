"""Going on after samples that fail: without them, or with others in their place."""

import errno
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.errors import CannotTravel, StateError, StorageError, WorkerError
from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Applied, Chunk, Op, Work, join
from feedline.stages.failures import failure_in
from feedline.stages.pieces import Cursor, Piece, Position, counted_mark
from feedline.stages.stage import Context, Operator, Stage, StreamOperator
from feedline.stages.values import Values

_log = logging.getLogger("feedline")

_SCRAP = 1024  # elements
_GATHER_SECONDS = 0.002
_NOT_THE_SAMPLES_FAULT = (
    StorageError,
    StateError,
    WorkerError,
    CannotTravel,
    TimeoutError,
    ConnectionError,
    MemoryError,
)
_OF_THE_SYSTEM = {errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN}


def _tolerates(method: str, error: BaseException, count: int, limit: int) -> bool:
    """Logs the `count`-th failure of an epoch, if it may be passed over."""
    if isinstance(error, _NOT_THE_SAMPLES_FAULT) or (isinstance(error, OSError) and error.errno in _OF_THE_SYSTEM):
        return False
    if count > limit:
        error.add_note(f"That is failure {count} of this epoch, and {method}({limit}) allows no more.")
        return False
    where = " ".join(getattr(error, "__notes__", ()))
    _log.warning("%s: failure %d of at most %d. %r %s", method, count, limit, error, where)
    return True


@dataclass(frozen=True, eq=False)
class SkipErrors(StreamOperator):
    """Its position includes the failures so far, so the limit holds across a resume."""

    limit: int

    def signature(self) -> str:
        return "skip_errors"

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, failures, inner = position or (0, 0, None)
        pieces = context.runtime.compute(self.parent.open(inner, replace(context, tolerant=True)), tolerant=True)
        cursor, last_output = Cursor(self._good(pieces, count, failures)), 0.0
        while available := cursor.fill(1):
            # Frequent failures cut the stream into scraps, which cost less to hand over together.
            while cursor.last_piece_size < _SCRAP and time.monotonic() < last_output + _GATHER_SECONDS:
                if not context.runtime.in_background or available == (available := cursor.fill(available + 1)):
                    break
            yield cursor.read(available)
            last_output = time.monotonic()
        cursor.raise_if_failed()

    def _good(self, pieces: Iterator[Piece], count: int, failures: int) -> Iterator[Piece]:
        for piece in pieces:
            if error := failure_in(piece.chunk):
                failures += 1
                if not _tolerates("skip_errors", error, failures, self.limit):
                    raise error
            else:
                yield Piece(piece.chunk, count, partial(counted_mark, count, failures, piece.mark), piece.ids())
                count += len(piece)


@dataclass(frozen=True, eq=False)
class ReplaceErrors(Operator):
    limit: int

    @cached_property
    def _guard(self) -> Op:
        return Guard(self.parent, self.limit)

    def signature(self) -> str:
        return ""

    @property
    def blocks(self) -> Indices | None:
        return self.parent.blocks

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        scopes = np.empty((len(indices), 3), np.uint64)
        scopes[:, 0], scopes[:, 1], scopes[:, 2] = scope.epoch, scope.salt, scope.order_is_fixed
        return Applied(self._guard, self.parent.get(indices, scope), (indices, np.zeros_like(indices), scopes))


@dataclass(frozen=True, eq=False)
class Guard(Op):
    """Does nothing to values. It marks the part of a chunk in which the loader may swap a failed element."""

    parent: Stage | None
    limit: int
    label = "replace_errors"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (None, self.limit)  # workers swap nothing, and need no dataset

    def swap(self, node: Applied, at: int, error: BaseException, failed: dict[Any, set[int]]) -> bool:
        """Puts the next element in the place of element `at` of `node`, if it may. `failed` is the run's record."""
        assert self.parent
        indices, tries, scopes = node.extras
        length, (epoch, salt, fixed) = self.parent.length or 2**62, scopes[at].tolist()
        known, index = failed.setdefault((self, epoch, salt), set()), int(indices[at] + tries[at]) % length
        if index not in known:
            if not _tolerates("replace_errors", error, len(known) + 1, self.limit):
                return False
            known.add(index)
        if tries[at] + 1 >= length:
            return False
        other = self.parent.get(np.array([(index + 1) % length]), Scope(epoch, salt, bool(fixed)))
        parts = [node.inner.take(slice(0, at)), other, node.inner.take(slice(at + 1, len(node)))]
        node.inner = join([part for part in parts if len(part)])
        node.extras = (indices, tries + (np.arange(len(node)) == at), scopes)
        return True

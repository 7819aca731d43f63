"""What takes the place of a task that failed."""

from typing import Any, cast

from feedline.runtime.tasks import Outcome
from feedline.stages.chunks import Applied
from feedline.stages.failures import failed
from feedline.stages.pieces import Piece
from feedline.stages.tolerance import Guard


def recover(piece: Piece, outcome: Outcome, replaced: dict[Any, set[int]]) -> list[Piece]:
    """The piece cut around its failed element, which is swapped for another if replace_errors covers it.

    So the elements before a failure come out, as they would have under any other cut into tasks.
    """
    chunk, place = piece.chunk, outcome.place
    error = outcome.failure(chunk)
    if place is None:
        raise error
    bad = place.first_affected(chunk) or 0
    guards = [node for node in chunk.walk() if isinstance(node, Applied) and isinstance(node.op, Guard)]
    swapped = any(
        (at := place.first_affected(chunk, node)) is not None and cast(Guard, node.op).swap(node, at, error, replaced)
        for node in reversed(guards)
    )
    pieces = [piece.cut(0, bad)] if bad else []
    if not swapped:
        pieces.append(piece.cut(bad, bad + 1).holding(failed(error, chunk.namer()(bad))))
    # The rest in growing steps: where failures are frequent, little is computed in vain.
    first, size = bad + (not swapped), 2 * bad + 16
    while first < len(piece):
        pieces.append(piece.cut(first, min(first + size, len(piece))))
        first, size = first + size, 4 * size
    return pieces

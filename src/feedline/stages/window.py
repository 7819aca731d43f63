"""Stream stages whose output is a pure function of one window of their input."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from feedline.errors import StateError
from feedline.order.seeds import Scope, digest_array
from feedline.stages.chunks import Chunk, Op
from feedline.stages.horizon import horizon_of
from feedline.stages.measure import Measured
from feedline.stages.pieces import Cursor, Piece, Position
from feedline.stages.stage import Context, StreamOperator

_PARTS = 8


@dataclass(frozen=True, eq=False)
class Windowed(StreamOperator):
    """Its position is where the open window starts, and how many outputs of it were delivered.

    With that go the window's size, a digest of what was measured in it, and how far it reaches into any mixes.
    """

    window: int

    @property
    def rereads(self) -> bool:
        return True

    @property
    def measure(self) -> Op | None:
        """What must be known of each element before `arrange`; with None, elements stay uncomputed."""
        return None

    def decisions(self, measures: Any) -> Any:
        """A window's measures as whole numbers, which `arrange` gets and a resume checks."""
        return measures

    def arrange(self, elements: Chunk, measures: Any, number: int, scope: Scope) -> Chunk:
        """The outputs of the epoch's window `number`."""
        raise NotImplementedError

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        count, number, start, delivered, expected, horizon = position or (0, 0, None, 0, None, {})
        context = replace(context.reaching(horizon), stride=self.window, needed=0)
        op = self.measure
        cursor = Measured(self.parent, op, start, context) if op else Cursor(self.parent.open(start, context), start)
        # A window that was short stays so, even if new weights let a mix go on after it.
        wanted = expected[0] if expected else self.window
        while (size := min(cursor.fill(wanted), wanted)) or delivered:
            if size < wanted:
                cursor.raise_if_failed()
            measures = self.decisions(cursor.measures[:size]) if size and isinstance(cursor, Measured) else None
            found = [size] if measures is None else [size, digest_array(measures) % 2**32]
            if expected not in (None, found):
                raise StateError(
                    f"The samples that reach {self.signature()} are not those that the state was saved from: their "
                    "lengths, keys or number differ. Has a tokenizer, a filter or the data before it changed?"
                )
            before = cursor.position
            outputs = self.arrange(cursor.read(size).chunk, measures, number, context.scope)
            mark = partial(_mark, count - delivered, number, _edges(before, cursor.position), found)
            whole = Piece(outputs, count - delivered, mark)
            step = max(1, -(-len(whole) // _PARTS)) if context.runtime.in_background else max(1, len(whole))
            parts = deque(whole.cut(at, min(at + step, len(whole))) for at in range(delivered, len(whole), step))
            count, number, delivered, expected = count + len(whole) - delivered, number + 1, 0, None
            wanted = self.window
            del outputs, whole
            while parts:
                yield parts.popleft()
                if context.runtime.in_background:  # the next window fills as this one empties: no pause between
                    cursor.fill(self.window // (len(parts) + 1))
        cursor.raise_if_failed()


def _edges(start: Callable[[], Position], end: Callable[[], Position]) -> Callable[[], tuple[Position, Any]]:
    return cache(lambda: (start(), horizon_of(end())))


def _mark(count: int, number: int, edges: Callable[[], tuple[Position, Any]], found: list[int], k: int) -> Position:
    start, horizon = edges()
    return [count + k, number, start, k, found, horizon]

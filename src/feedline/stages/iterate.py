"""A user's iterable or generator function as a stream."""

import inspect
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import inf
from time import perf_counter
from typing import Any

from feedline.errors import StateError
from feedline.stages.chunks import Ready
from feedline.stages.pieces import Piece, Position
from feedline.stages.snapshots import freeze, thaw
from feedline.stages.stage import Context, Stage
from feedline.stages.values import estimate_bytes, new_bytes

_log = logging.getLogger("feedline")

_PIECE_SECONDS = 0.001
_PIECE_BYTES = 4 << 20
_MOST_IN_A_PIECE = 4096
_SPENT = (
    "fl.iterate was given an iterator, which can be read only once. For more than one pass, give it the "
    "generator function itself (fl.iterate(f), not fl.iterate(f())) or an iterable that starts again."
)


@dataclass
class _History:
    """What feedline has done to the user's object, which unlike a recipe remembers it."""

    opened: bool = False
    ended: tuple[int, Position] | None = None  # the epoch and position at which it ran out, if it has
    gave_any: bool = False
    has_state: bool = False
    warned: bool = False
    initial: Any = None


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class NodeSource:
    """A node of `feedline.nodes` or of torchdata as an iterable with a state."""

    def __init__(self, node: Any) -> None:
        self._node, self._loaded = node, None
        self._is_used = self._is_fresh = False

    def __iter__(self) -> Iterator[Any]:
        if self._loaded is not None or not self._is_fresh:
            self._node.reset(self._loaded)
        self._loaded, self._is_used, self._is_fresh = None, True, False
        iterator: Iterator[Any] = iter(self._node)
        return iterator

    def state_dict(self) -> Any:
        if not self._is_used:  # it has no state until it is reset, and a second reset may count as an epoch
            self._node.reset(None)
            self._is_used = self._is_fresh = True
        return self._node.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loaded = state


@dataclass(frozen=True, eq=False)
class Iterate(Stage):
    """Its position is the elements so far, and the source's own state after them if it has one."""

    source: Any
    history: _History = field(default_factory=_History, compare=False)

    @property
    def indexed(self) -> bool:
        return False

    @property
    def share(self) -> tuple[int, int] | None:
        """The rank and the world size, if the source is known to be one rank's part of the data."""
        return getattr(self.source, "rank_and_world_size", None)

    def signature(self) -> str:
        return "iterate"

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        pieces = self._read(position, context)
        return context.runtime.read_ahead(pieces, "iterate", mostly_waits=True) if context.side_by_side else pieces

    def _read(self, position: Position, context: Context) -> Iterator[Piece]:
        count, state = position or (0, None)
        history = self.history
        items: list[Any] = []
        if state is not None and history.ended == (context.scope.epoch, [count, state]):
            return

        def whereabouts() -> str:
            return f"iterate, at {_name(count, len(items))}"

        context.runtime.report(whereabouts)
        iterator, keeper = self._start(count, state, context)
        # In the caller's thread, nothing is read before it is needed: the source may depend on the caller.
        at_hand = type(self.source) in (list, tuple, range)
        ahead = context.runtime.in_background or at_hand
        size, ended = context.stride, False
        while not ended:
            items, states, failure = [], [], None
            size = min(size, context.needed - count) if context.needed > count else size
            began = perf_counter()
            deadline = began + _PIECE_SECONDS if ahead else inf
            context.runtime.report(whereabouts)
            try:
                items += islice(iterator, size if at_hand else 0)  # nothing there can be slow
                for item in islice(iterator, size - len(items)):
                    if keeper is not None:
                        states.append(state := freeze(keeper.state_dict()))
                    items.append(item)
                    if perf_counter() > deadline:
                        break
                else:
                    ended = len(items) < size
            except Exception as error:
                error.add_note(f"In {whereabouts()}.")
                failure = error
            if items:
                history.gave_any = True
                cost = new_bytes(estimate_bytes(items), perf_counter() - began) if ahead else inf
                fitting = int(_PIECE_BYTES * len(items) / cost)
                size = max(min(fitting, 4 * size, _MOST_IN_A_PIECE), context.stride)
                yield Piece(Ready(items, partial(_name, count)), count, partial(_mark, count, states))
            count += len(items)
            if failure:
                raise failure
        history.ended = (context.scope.epoch, [count, state])
        if count == 0 and history.gave_any and isinstance(self.source, Iterator):
            raise ValueError(_SPENT)

    def _start(self, count: int, state: Any, context: Context) -> tuple[Iterator[Any], Any]:
        """An iterator that goes on after `count` elements, and the object that keeps its state, if any."""
        source, history = self.source, self.history
        if is_stateful(source):
            if not history.opened:
                history.initial = freeze(source.state_dict())
            if state is not None:
                source.load_state_dict(thaw(state))
            elif history.opened and not (history.ended and history.ended[0] == context.scope.epoch - 1):
                source.load_state_dict(thaw(history.initial))  # or it might go on from where it was left
        elif history.opened and isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__):
            raise ValueError(_SPENT)
        history.opened, history.ended = True, None
        if is_told_epoch := hasattr(source, "iterate_epoch"):  # so it has no need to see the last one end
            source = source.iterate_epoch(context.scope.epoch)
        iterator = iter(source if isinstance(source, Iterable) or not callable(source) else source())
        keeper = next(filter(is_stateful, (self.source, iterator)), None)
        history.has_state = keeper is not None and not is_told_epoch
        if state is None and count:
            self._replay(iterator, count, context)
        elif state is not None and keeper is None:
            raise StateError("The state was saved from a source with state_dict(), and this source has none.")
        elif state is not None and keeper is not self.source:
            iterator.load_state_dict(thaw(state))
        return iterator, keeper

    def _replay(self, iterator: Iterator[Any], count: int, context: Context) -> None:
        if not self.history.warned:
            self.history.warned = True
            _log.warning(
                "Resuming fl.iterate by replaying %d elements. To resume at once, give the source "
                "state_dict() and load_state_dict().",
                count,
            )
        seen = 0
        context.runtime.report(lambda: f"iterate, replaying {_name(0, seen)}")
        for _ in islice(iterator, count):
            seen += 1
        if seen < count:
            raise StateError(f"The state is {count} elements into fl.iterate, whose source now has only {seen}.")


def _name(start: int, index: int) -> str:
    return f"element {start + index} of the source"


def _mark(start: int, states: list[Any], k: int) -> Position:
    return [start + k, states[k - 1] if states else None]

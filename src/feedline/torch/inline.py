"""One epoch's batches, made in the caller's thread."""

import copy
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from feedline.runtime.arena import Arena
from feedline.torch.fetching import Copies, Fetcher, Job, Mark, Snapshot, describe, in_place_of_stop
from feedline.torch.order import Order
from feedline.torch.reader import END, Moment, parts_of, revisiting

_SNAPSHOTS_SHARE = 0.01  # of the time


class InlinePass:
    """A batch that fails, or is interrupted, stays owed in the state until the caller goes on without it."""

    def __init__(self, job: Job, order: Order | None, arena: Arena, pin: Callable[[Any], Any] | None) -> None:
        self.order, self._fetcher, self._parts, self._pin = order, Fetcher(job, arena.empty), parts_of(job.dataset), pin
        self.delivered = 0
        self._current: int | None = None
        self._opening: Moment | None = None
        self._first: Moment | None = None
        # Half-way through a batch, an iterable dataset's own state would skip what it has read of it.
        self._snapshot, self._next_snapshot = Snapshot(), 0.0
        self._failed: tuple[int, ...] = ()
        self._is_released = False

    def begin(self, may_be_spent: bool) -> None:
        self._opening = None if self.order else Moment.of(self._parts)
        self._fetcher.reader.may_be_spent = may_be_spent
        self._fetcher.begin()

    def resume(self, copies: Copies) -> None:
        fetcher, mark = self._fetcher, copies.marks[0]
        self._opening, self._first, own = copies.opening, copies.first, copy.deepcopy(mark.snapshot.own)
        with revisiting(self._parts) as go_to:
            go_to(copies.opening or Moment())
            if self.order:
                fetcher.begin(own)
            elif not mark.ended:
                fetcher.restore(mark.snapshot.count, own)
                go_to(copies.first or Moment())
                fetcher.replay(mark)
            elif own:
                fetcher.reader.carry_over(own)
        self.delivered = self.order.drawn - len(self.order.owed) if self.order else mark.count
        self._snapshot, self._failed = mark.snapshot, mark.failed
        fetcher.reader.ended |= mark.ended

    def copies(self) -> Copies:
        is_between_batches = self._current is None and not self._is_released
        if self.order or is_between_batches:
            self._take_snapshot()
        ended = self._fetcher.reader.ended and self._current is None
        mark = Mark(self.delivered, ended, snapshot=self._snapshot, failed=self._failed)
        return Copies([mark], 0, self._opening, self._first)

    def release(self) -> None:
        """Lets go of the dataset's iterator, so that it closes its files as it would under torch."""
        if not self.order:
            with suppress(Exception):
                self.copies()
            self._fetcher.reader.iterator, self._is_released = None, True

    def is_spent(self) -> bool:
        return self.order.is_spent() if self.order else self._fetcher.reader.ended and self._current is None

    @property
    def may_be_spent(self) -> bool:
        return self._fetcher.reader.may_be_spent

    def next(self) -> Any:
        at: list[Any] = []
        try:
            batch = self._fetch(self.order, at) if self.order else self._read()
        except Exception as error:
            failure = in_place_of_stop(error)
            if self.order and self._current is not None:
                failure.add_note(f"In DataLoader, at {describe(self.order.owed[self._current], at)}.")
            raise failure from failure.__cause__
        self._current = None
        if batch is END:
            return END
        self.delivered += 1
        return self._pin(batch) if self._pin else batch

    def _fetch(self, order: Order, at: list[Any]) -> Any:
        if self._current is not None:
            del order.owed[self._current]
            self._current = None
        number = self._current = order.draw()
        order.keep_up(order.drawn + (number is None))
        if number is None:
            return END
        batch = self._fetcher.fetch(order.owed[number], at)
        del order.owed[number]
        return batch

    def _read(self) -> Any:
        if self._current is not None:
            self._failed, self.delivered = (*self._failed, self.delivered), self.delivered + 1
        self._first = self._first or Moment.of(self._parts)
        if (began := perf_counter()) > self._next_snapshot:
            with suppress(Exception):  # it is an error only if the loader's state is asked for
                self._take_snapshot()
            self._next_snapshot = began + (perf_counter() - began) / _SNAPSHOTS_SHARE
        self._current = self.delivered
        return self._fetcher.read()

    def _take_snapshot(self) -> None:
        if own := self._fetcher.reader.own_state():
            self._snapshot, self._failed = Snapshot(self.delivered, own=copy.deepcopy(own)), ()

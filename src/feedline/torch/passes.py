"""One epoch's batches, made in the caller's thread or taken from workers in torch's order."""

import copy
import pickle
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.errors import StateError
from feedline.runtime.arena import Arena
from feedline.runtime.pinned import Raised
from feedline.torch.crew import Crew, Lane
from feedline.torch.fetching import Fetcher, Job, Mark, Snapshot, describe, in_place_of_stop
from feedline.torch.order import Order
from feedline.torch.reader import END, Moment, parts_of, revisiting
from feedline.torch.worker import Unsaved


@dataclass(frozen=True)
class Copies:
    """Where each copy of the dataset stands. Their own states are values here, not pickles."""

    marks: list[Mark] = field(default_factory=list)
    turn: int = 0
    opening: Moment | None = None  # with no workers, before iter(dataset)
    first: Moment | None = None  # and before its first batch


def with_own(mark: Mark, convert: Any) -> Mark:
    own = mark.snapshot.own
    return replace(mark, snapshot=replace(mark.snapshot, own=convert(own))) if own else mark


class InlinePass:
    def __init__(self, job: Job, order: Order | None, arena: Arena, pin: Any) -> None:
        self.order, self._fetcher, self._parts = order, Fetcher(job, arena.empty), parts_of(job.dataset)
        self.delivered = 0
        self._current: int | None = None  # owed until it is handed out, or until the caller goes on without it
        self._opening: Moment | None = None
        self._first: Moment | None = None
        self._pin = pin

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
                fetcher.resume(own)
                go_to(copies.first or Moment())
                fetcher.skip(0 if own else mark.count)
            elif own:
                fetcher.reader.carry_over(own)
        self.delivered = self.order.drawn - len(self.order.owed) if self.order else mark.count
        fetcher.reader.ended |= mark.ended

    def copies(self) -> Copies:
        reader = self._fetcher.reader
        own = copy.deepcopy(reader.own_state()) if self.order or self._first else None
        snapshot = Snapshot(self.delivered if own else 0, own=own)
        return Copies([Mark(self.delivered, reader.ended, snapshot=snapshot)], 0, self._opening, self._first)

    def is_spent(self) -> bool:
        return self.order.is_spent() if self.order else self._fetcher.reader.ended

    @property
    def may_be_spent(self) -> bool:
        return self._fetcher.reader.may_be_spent

    def next(self) -> Any:
        batch = self._fetch() if self.order else self._read()
        return self._pin(batch) if self._pin and batch is not END else batch

    def _fetch(self) -> Any:
        order: Any = self.order
        if self._current is not None:
            del order.owed[self._current]
        number = self._current = order.draw()
        order.keep_up(order.drawn + (number is None))
        if number is None:
            return END
        at: list[Any] = []
        try:
            batch = self._fetcher.fetch(order.owed[number], at)
        except Exception as error:
            (failure := in_place_of_stop(error)).add_note(f"In DataLoader, at {describe(order.owed[number], at)}.")
            raise failure from failure.__cause__
        del order.owed[number]
        self._current = None
        self.delivered += 1
        return batch

    def _read(self) -> Any:
        self._first = self._first or Moment.of(self._parts)
        try:
            batch = self._fetcher.read()
        except StopIteration as error:
            raise in_place_of_stop(error) from error
        self.delivered += batch is not END
        return batch


class WorkersPass:
    """Keeps `depth` batches asked of each worker. If it `may_deepen`, quick and small ones are asked for in runs."""

    may_be_spent = False

    def __init__(self, crew: Crew, order: Order | None, depth: int, may_deepen: bool, in_order: bool) -> None:
        self.crew, self.order, self._depth, self._may_deepen, self._in_order = crew, order, depth, may_deepen, in_order
        self.delivered = self._turn = 0
        self._failed: Lane | None = None  # its reply is settled only if the caller goes on without the batch

    def begin(self, may_be_spent: bool = False) -> None:
        crew, order = self.crew, self.order
        if order:
            self.delivered = order.drawn - len(order.owed)
            self._turn = self.delivered % len(crew.lanes)
        for _ in range(self._depth):
            for lane in crew.lanes[self._turn :] + crew.lanes[: self._turn]:
                self._ask(lane)
        crew.start([lane for lane in crew.lanes if lane.owed or (order and not self.delivered)])
        crew.flush(crew.lanes)

    def resume(self, copies: Copies) -> None:
        self._turn, self.delivered = copies.turn, sum(mark.count for mark in copies.marks)
        self.begin()

    def copies(self) -> Copies:
        return _with_values(self._marks())

    def is_spent(self) -> bool:
        return self.order.is_spent() if self.order else all(lane.mark.ended for lane in self.crew.lanes)

    def next(self) -> Any:
        crew = self.crew
        if crew.is_closed and not self.is_spent():
            raise RuntimeError("This iterator's workers have ended. To go on, load the loader's state_dict() into it.")
        if self._failed:
            lane, self._failed = self._failed, None
            self._settle(lane)
        while candidates := self._candidates():
            lane = crew.wait(candidates)
            if type(result := lane.replies[0][0]) is Raised:
                self._failed = lane
                raise result.error
            self._settle(lane)
            if result:
                return result[0]
        return END

    def _marks(self) -> Copies:
        return Copies([lane.mark for lane in self.crew.lanes], self._turn)

    def _candidates(self) -> list[Lane]:
        lanes, turn = self.crew.lanes, self._turn
        if self._in_order and lanes[turn].owed:
            return [lanes[turn]]
        busy = [lane for lane in lanes[turn:] + lanes[:turn] if lane.owed]
        return busy[:1] if self._in_order else busy

    def _settle(self, lane: Lane) -> None:
        crew, order, workers = self.crew, self.order, len(self.crew.lanes)
        self.delivered += bool(lane.replies[0][0])
        if order:
            del order.owed[lane.owed[0][0]]
        crew.settle(lane)
        self._turn = (lane.number + 1) % workers
        depth = max(self._depth, 3 * crew.run - 2) if self._may_deepen else self._depth
        while len(order.owed) < depth * workers if order else len(lane.owed) < depth:
            if (asked := self._ask(lane)) is None:
                return crew.flush(crew.lanes if order else [])
            if len(asked.unsent) >= min(crew.run, depth // 2):
                crew.flush([asked])
        if order:
            order.keep_up(self.delivered + self._depth * workers)

    def _ask(self, lane: Lane) -> Lane | None:
        """Asks for one more batch, and gives the lane that owes it: in order, the one that torch would choose."""
        order, lanes, number, indices = self.order, self.crew.lanes, 0, None
        if order:
            drawn = order.draw()
            order.keep_up(self.delivered + self._depth * len(lanes))
            if drawn is None:
                return None
            number, indices, lane = drawn, order.owed[drawn], lanes[drawn % len(lanes)] if self._in_order else lane
        elif lane.mark.ended:
            return None
        lane.owed.append((number, indices))
        lane.unsent.append(indices)
        return lane


class GatheringPass(WorkersPass):
    """The workers give samples, which are collated here."""

    def __init__(self, *arguments: Any) -> None:
        *usual, self._job, self._pin = arguments
        super().__init__(*usual)
        self._samples: list[Any] = []
        self._before: Copies | None = None  # while a batch is incomplete

    def copies(self) -> Copies:
        return _with_values(self._before or self._marks())

    def next(self) -> Any:
        job, self._before = self._job, self._before or self._marks()
        if self.order:
            samples = super().next()
        else:
            while len(self._samples) < job.batch_size and (sample := super().next()) is not END:
                self._samples.append(sample)
            samples, self._samples = self._samples, []
            samples = END if len(samples) < (job.batch_size if job.drop_last else 1) else samples
        self._before = None
        try:
            batch = END if samples is END else job.collate_fn(samples)
        except StopIteration as error:
            raise in_place_of_stop(error) from error
        return self._pin(batch) if self._pin and batch is not END else batch


def _with_values(copies: Copies) -> Copies:
    return replace(copies, marks=[with_own(mark, _unpickled) for mark in copies.marks])


def _unpickled(own: bytes | Unsaved) -> Any:
    if isinstance(own, Unsaved):
        raise StateError(f"A worker could not take its dataset's state_dict(), or pickle it: {own.reason}")
    return pickle.loads(own)

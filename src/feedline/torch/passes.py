"""One epoch's batches, taken from workers in torch's order."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

from feedline.errors import StateError
from feedline.runtime.pinned import Raised
from feedline.torch.crew import Crew, Lane
from feedline.torch.fetching import Copies, Job, in_place_of_stop, with_own
from feedline.torch.order import Order
from feedline.torch.reader import END
from feedline.torch.worker import Unsaved

_AHEAD_SECONDS = 0.02  # of the training loop's time
_FAILED = Raised(Exception())


class WorkersPass:
    """Keeps `depth` batches asked of each worker. If it `may_deepen`, quick and small ones are asked for in runs."""

    may_be_spent = False

    def __init__(self, crew: Crew, order: Order | None, depth: int, may_deepen: bool, in_order: bool) -> None:
        self.crew, self.order, self._depth, self._may_deepen, self._in_order = crew, order, depth, may_deepen, in_order
        self.delivered = self._turn = 0
        self._last_step, self._step_seconds = perf_counter(), 0.0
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
            reply = lane.replies[0]
            if reply.failure:  # it must not stay here: its traceback would keep the iterator, and the workers, alive
                self._failed, lane.replies[0] = lane, reply._replace(failure=_FAILED)
                raise reply.failure.error
            self._settle(lane)
            if reply.batches:
                return reply.batches[0]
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
        self.delivered += bool(lane.replies[0].batches or lane.replies[0].failure)
        if order:
            del order.owed[lane.owed[0][0]]
        crew.settle(lane)
        self._turn = (lane.number + 1) % workers
        depth = max(self._depth, self._useful_depth()) if self._may_deepen else self._depth
        while order.under_way < depth * workers if order and self._in_order else len(lane.owed) < depth:
            if (asked := self._ask(lane)) is None:
                return crew.flush(crew.lanes if order else [])
            if len(asked.unsent) >= min(crew.run, depth // 2):
                crew.flush([asked])
        if order:
            order.keep_up(self.delivered + self._depth * workers)

    def _useful_depth(self) -> int:
        """Only a loop that is itself very quick gains from runs."""
        last, self._last_step = self._last_step, perf_counter()
        self._step_seconds += (self._last_step - last - self._step_seconds) / 8
        return min(3 * self.crew.run - 2, int(_AHEAD_SECONDS / len(self.crew.lanes) / (self._step_seconds + 1e-9)))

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

    def __init__(
        self,
        crew: Crew,
        order: Order | None,
        depth: int,
        may_deepen: bool,
        in_order: bool,
        job: Job,
        pin: Callable[[Any], Any] | None,
    ) -> None:
        self._size = 1 if order else job.batch_size or 1
        super().__init__(crew, order, depth * self._size, may_deepen, in_order)
        self._job, self._pin = job, pin
        self._samples: list[Any] = []
        self._before: Copies | None = None  # while a batch is incomplete

    def copies(self) -> Copies:
        return _with_values(self._before or self._marks())

    def next(self) -> Any:
        job, self._before = self._job, self._before or self._marks()
        if self.order:
            samples = super().next()
        else:
            while len(self._samples) < self._size and (sample := super().next()) is not END:
                self._samples.append(sample)
            samples, self._samples = self._samples, []
            samples = END if len(samples) < (self._size if job.drop_last else 1) else samples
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

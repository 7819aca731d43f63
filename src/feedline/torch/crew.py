"""The loader's side of its workers. Each has a lane of batches that it owes, and is replaced from its mark."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from feedline.errors import WorkerError
from feedline.runtime.pinned import Died, Pinned, PinnedProcess, PinnedThread, Raised, close_all
from feedline.runtime.processes import cause_of_death
from feedline.stages.generators import GlobalGenerators
from feedline.stages.iterate import is_stateful
from feedline.torch.fetching import Mark, Snapshot, describe
from feedline.torch.worker import At, Begin, Reply, Retry, Setup, Unsaved, Worker, answer_worker_info_in_threads

_RUN_SECONDS = 0.004
_RUN_BYTES = 1 << 21
_LONGEST_RUN = 32


@dataclass(eq=False)
class Lane:
    number: int
    mark: Mark
    worker: Pinned | None = None
    owed: deque[tuple[int, Any]] = field(default_factory=deque)  # the number and indices of each batch
    unsent: list[Any] = field(default_factory=list)
    replies: deque[Any] = field(default_factory=deque)
    suspects: int = 0  # batches that are being done again after a death
    at: list[Any] = field(default_factory=list)


class Crew:
    def __init__(
        self, setup: Setup, marks: list[Mark], context: Any, timeout: float, finish: Callable[[Any], Any] | None
    ) -> None:
        self.setup, self._context, self._timeout, self._finish = setup, context, timeout, finish
        self.lanes = [Lane(number, mark) for number, mark in enumerate(marks)]
        self.pipe_seed: int | None = None
        self.run = 1  # batches that are worth one message
        self.is_closed = self.is_persistent = False
        self._inbox: SimpleQueue[tuple[Lane, list[Any], float, int]] = SimpleQueue()
        self._pid = os.getpid()

    def start(self, lanes: list[Lane]) -> None:
        lanes = [lane for lane in lanes if lane.worker is None]
        for lane in lanes:
            server, deliver = partial(Worker, self.setup, lane.number), partial(self._deliver, lane)
            if self.setup.in_threads:
                answer_worker_info_in_threads()
                lane.worker = PinnedThread(server, deliver)
            else:
                lane.worker = PinnedProcess(server, deliver, self._context)
        for lane in lanes:
            assert lane.worker
            lane.worker.send(Begin(self.pipe_seed, lane.mark))

    def flush(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            if lane.unsent:
                if lane.worker is None:
                    self.start([lane])
                assert lane.worker
                batches, lane.unsent = lane.unsent, []
                lane.worker.send(batches, eager=min(len(batches), self.run) == 1)

    def wait(self, lanes: list[Lane]) -> Lane:
        """The first of `lanes` to have a reply, which stays in it until `settle`."""
        deadline = self._timeout and time.monotonic() + self._timeout
        while True:
            for lane in lanes:
                while lane.replies and type(lane.replies[0]) is not Reply:
                    self._handle(lane, lane.replies.popleft())
                if lane.replies:
                    return lane
                if len(lane.unsent) == len(lane.owed):
                    self.flush([lane])
            self._receive(lanes[0], deadline)

    def settle(self, lane: Lane) -> None:
        batches, failure, ended, moved, own = lane.replies.popleft()
        mark, count = lane.mark, lane.mark.count + bool(batches or failure)
        failed = () if own else (*mark.failed, mark.count) if failure and self.setup.job.is_iterable else mark.failed
        generators = mark.generators.then(moved) if moved else mark.generators
        lane.mark = Mark(count, ended, generators, Snapshot(count, generators, own) if own else mark.snapshot, failed)
        lane.owed.popleft()
        if lane.suspects:
            lane.suspects, lane.at = lane.suspects - 1, []
        if ended:
            lane.owed.clear()
            lane.unsent.clear()

    def drain(self) -> None:
        """Lets the workers finish what they were asked for, as torch's do before they serve another epoch."""
        self.flush(self.lanes)
        for lane in self.lanes:
            while lane.owed:
                self.settle(self.wait([lane]))

    def renew(self, pipe_seed: int | None) -> None:
        self.pipe_seed = pipe_seed
        while not self._inbox.empty():
            self._receive(self.lanes[0], 0)
        for lane in self.lanes:
            lane.mark = lane.mark.renewed()
            if lane.worker and any(type(reply) is Died for reply in lane.replies):  # while idle, so nothing is lost
                close_all([lane.worker])
                lane.worker, lane.replies = None, deque()
            if lane.worker:
                lane.worker.send(Begin(pipe_seed))

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked child must leave its parent's workers alone
            workers, self.is_closed = [lane.worker for lane in self.lanes if lane.worker], True
            for lane in self.lanes:
                lane.worker, lane.replies = None, deque()
            close_all(workers)
            self._inbox = SimpleQueue()

    def _deliver(self, lane: Lane, replies: list[Any], seconds: float, size: int) -> None:
        replies = [Reply._make(reply) if type(reply) is tuple else reply for reply in replies]
        if finish := self._finish:
            replies = [_finished(reply, finish) for reply in replies]
        self._inbox.put((lane, replies, seconds, size))

    def _receive(self, awaited: Lane, deadline: float) -> None:
        try:
            lane, replies, seconds, size = self._inbox.get(
                timeout=max(deadline - time.monotonic(), 0) if deadline else None
            )
        except Empty:
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout} seconds, waiting for worker {awaited.number} "
                f"at {describe(awaited.owed[0][1], awaited.at)}."
            ) from None
        lane.replies += replies
        fitting = len(replies) / max(seconds / _RUN_SECONDS, size / _RUN_BYTES, 1e-9)
        self.run = max(1, min(int(fitting), 2 * self.run, _LONGEST_RUN))

    def _handle(self, lane: Lane, message: At | GlobalGenerators | Raised | Died) -> None:
        if isinstance(message, At):
            lane.at = [message.index]
        elif isinstance(message, GlobalGenerators):
            lane.mark = replace(lane.mark, generators=message, snapshot=replace(lane.mark.snapshot, generators=message))
        elif isinstance(message, Raised):
            self.close()
            raise message.error
        else:
            self._replace(lane)

    def _replace(self, lane: Lane) -> None:
        assert lane.worker
        worker, lane.worker, own = lane.worker, None, lane.mark.snapshot.own
        cause, place = cause_of_death(close_all([worker])[0] or 0), describe(lane.owed[0][1], lane.at)
        # A replay could lose samples that the dead worker took from a queue or a socket.
        is_lost = isinstance(own, Unsaved) or (
            self.setup.job.is_iterable and own is None and not is_stateful(self.setup.job.dataset)
        )
        if lane.suspects or is_lost:
            self.close()
            if is_lost:
                cause += " To have it replaced, give the dataset state_dict() and load_state_dict()."
            raise WorkerError(
                f"DataLoader worker {lane.number} died{' twice' * bool(lane.suspects)} at {place} {cause}"
            )
        self.start([lane])
        lane.suspects, lane.unsent = len(lane.owed), []
        lane.worker.send(Retry([indices for _, indices in lane.owed]), eager=True)  # type: ignore[attr-defined]


def _finished(reply: Any, finish: Callable[[Any], Any]) -> Any:
    if type(reply) is not Reply:
        return reply
    try:
        return reply._replace(batches=[finish(batch) for batch in reply.batches])
    except Exception as error:
        return reply._replace(batches=[], failure=Raised(error))

"""Forked workers as a pool. They inherit the function, so it need not be picklable and nothing is imported again."""

import multiprocessing
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

from feedline.errors import CannotTravel, WorkerError
from feedline.nodes.ahead import Failure
from feedline.runtime import host
from feedline.runtime.pickling import dump_by_name
from feedline.runtime.pinned import PinnedProcess, Raised, close_all
from feedline.runtime.processes import cause_of_death
from feedline.runtime.tasks import Attempt, Outcome, Task, settle
from feedline.stages.chunks import Allocate, Applied, Op, Ready, Work
from feedline.stages.generators import seed_globals


def should_fork(context: str | None) -> bool:
    return (context or host.start_method()) == "fork" and not multiprocessing.current_process().daemon


class ForkedPool:
    """For tasks that apply `op` to elements at hand."""

    def __init__(self, size: int, op: Op) -> None:
        self._seats: list[_Seat] = []
        try:
            for _ in range(size):
                self._seats.append(_Seat(op))
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        try:
            request = dump_by_name(task.chunk.inputs()[0].compute(Work()))
        except Exception as error:
            settle(task, None, _cannot_travel(error))
        else:
            min(self._seats, key=lambda seat: len(seat.jobs)).submit(task, request)

    def close(self) -> None:
        close_all(filter(None, [seat.leave() for seat in self._seats]))


class _Seat:
    """A worker, and those that replace it."""

    def __init__(self, op: Op) -> None:
        self.jobs: deque[tuple[Task, bytes]] = deque()  # in the order in which they are answered
        self._op, self._lock, self._closed = op, threading.RLock(), False
        self._suspects: WeakSet[Task] = WeakSet()
        self._worker: PinnedProcess | None = self._fork()

    def submit(self, task: Task, request: bytes) -> None:
        with self._lock:
            if not self._closed:
                self._worker = self._worker or self._fork()
                self.jobs.append((task, request))
                self._worker.send(request, eager=True)

    def leave(self) -> PinnedProcess | None:
        self._closed = True
        if worker := self._worker:
            worker.stop()  # first, as a sender that waits for this worker holds the lock
        with self._lock:
            worker, self._worker = self._worker, None
        return worker

    def _fork(self) -> PinnedProcess:
        return PinnedProcess(partial(_serve, self._op), self._deliver, multiprocessing.get_context("fork"))

    def _deliver(self, replies: list[Any], seconds: float, size: int) -> None:
        for reply in replies:
            if isinstance(reply, Outcome):
                settle(self.jobs.popleft()[0], reply)
            elif isinstance(reply, Raised) and isinstance(reply.error, CannotTravel):
                settle(self.jobs.popleft()[0], None, reply.error)
            elif not self._closed:
                self._replace(reply.error if isinstance(reply, Raised) else None)

    def _replace(self, error: BaseException | None) -> None:
        """The running task fails if it can be split or has met a death before. The others are sent again."""
        if worker := self._worker:
            worker.stop()
        with self._lock:
            worker, self._worker = self._worker, None
            status = worker.join(0) if worker else None
            jobs, self.jobs = self.jobs, deque()
        if jobs and (error or len(jobs[0][0].chunk) > 1 or jobs[0][0] in self._suspects):
            error = error or WorkerError(f"A worker died twice on one element {cause_of_death(status or 0)}")
            settle(jobs.popleft()[0], None, error)
        elif jobs:
            self._suspects.add(jobs[0][0])
        for task, request in jobs:
            try:
                self.submit(task, request)
            except OSError as trouble:  # out of memory or processes
                settle(task, None, trouble)


def _serve(op: Op, allocate: Allocate, tell: object) -> Callable[[bytes], Iterator[Outcome]]:
    seed_globals(None)  # or all workers, in all epochs, would draw alike
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork

    def answer(request: bytes) -> Iterator[Outcome]:
        try:
            inputs = pickle.loads(request)
        except Exception as error:
            yield Outcome(error=_cannot_travel(error))
            return
        outcome = Attempt(Applied(op, Ready(inputs)), Work(allocate)).run()
        for value in outcome.values or ():
            if type(value) is Failure:
                value.dump = dump_by_name
        yield outcome

    return answer


def _cannot_travel(error: Exception) -> CannotTravel:
    return CannotTravel(f'An element cannot pass between processes ({error!r}). Use method="thread".')

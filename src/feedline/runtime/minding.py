"""What pools of workers in other processes share: each has a thread that feeds it, and replaces it if it dies."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from feedline.errors import CannotTravel, WorkerError
from feedline.runtime.pickling import dump_request
from feedline.runtime.tasks import Outcome, Place, Task, settle
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.chunks import Op


@dataclass(frozen=True)
class Definition:
    """Ops and classes, pickled once for all workers. Each pool has its own way to carry the pickle."""

    things: dict[int, Any]


@dataclass
class Job:
    task: Task
    data: bytes
    needs: dict[int, Definition]
    deaths: int = 0
    place: Place | None = None


class Link(Protocol):
    """The loader's end of one life of a worker. The other end is a `worker.Port`."""

    def send(self, *header: Any, body: bytes = b"") -> None: ...

    def define(self, numbers: list[int], definition: Any) -> None: ...

    def receive(self) -> tuple[tuple[Any, ...], bytes]: ...

    def load(self, data: bytes, large: Any, /) -> Any:
        """Undoes the port's `pack`."""


class Minder:
    """A subclass says how a worker starts and ends."""

    spare_lives = 0  # deaths after which a job is simply done again
    advice = 'Open files and connections inside the function, or use method="thread" or workers=0.'

    def __init__(self, index: int, init: dict[int, Definition], starts_at_once: bool = False) -> None:
        self.jobs: deque[Job] = deque()  # in the order in which the worker will answer them
        self._init, self._wanted = init, starts_at_once
        self._changed = threading.Condition()
        self._stopped = False
        self._link: Link | None = None
        self._defined: set[int] = set()
        self.thread = start_thread(self._mind, f"minder-{index}")

    def _one_life(self) -> str:
        """Starts a worker, calls `_serve`, cleans up, and says how it died."""
        raise NotImplementedError

    def _kill(self) -> None:
        raise NotImplementedError

    def submit(self, job: Job) -> None:
        with self._changed:
            self.jobs.append(job)
            if self._link:
                self._send(self._link, job)
            self._changed.notify()

    def stop(self) -> None:
        self._stopped = True
        self._kill()  # first, as a sender that waits for this worker holds the lock
        with self._changed:
            self._changed.notify()

    def refuse(self, task: Task, reason: str) -> None:
        stages = ", ".join(reversed([op.label for op in task.chunk.ops()]))
        what = f"A function, its input or its result cannot pass between processes ({reason}). The stages: {stages}."
        settle(task, None, CannotTravel(f"{what} {self.advice}"))

    def _mind(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.jobs or self._wanted or self._stopped)
            if self._stopped:
                return
            self._wanted = False
            try:
                self._blame(self._one_life())
            except Exception as error:  # out of memory, processes or descriptors
                with self._changed:
                    while self.jobs:
                        settle(self.jobs.popleft().task, None, error)

    def _serve(self, link: Link) -> NoReturn:
        """Until the link breaks. The caller then sets `_link` to None."""
        self._defined = set()
        self._define(link, self._init)
        for number in self._init:
            link.send("init", number)
        with self._changed:
            self._link = link
            for job in list(self.jobs):
                self._send(link, job)
        while True:
            self._handle(link, *link.receive())

    def _define(self, link: Link, needs: dict[int, Definition]) -> None:
        for number, known in needs.items():
            if number not in self._defined:
                numbers = list(known.things.keys() - self._defined)
                self._defined.update(numbers)
                link.define(numbers, known)

    def _send(self, link: Link, job: Job) -> None:
        with suppress(OSError):  # the worker has died; its minder is about to see that
            self._define(link, job.needs)
            link.send("task", list(job.needs), job.deaths > self.spare_lives, body=job.data)

    def _handle(self, link: Link, header: tuple[Any, ...], body: bytes) -> None:
        match header:
            case "at", place if self.jobs:
                self.jobs[0].place = place
                self.jobs[0].task.place = lambda: place
            case "unfit", reason:
                self.refuse(self.jobs.popleft().task, reason)
            case "done", seconds, error, place, large:
                task = self.jobs.popleft().task
                try:
                    values, kept = link.load(body, large)
                    settle(task, Outcome(values, seconds, error and pickle.loads(error), place, kept))
                except Exception as trouble:
                    self.refuse(task, f"{type(trouble).__name__}: {trouble}")

    def _blame(self, cause: str) -> None:
        """The job that was running is done once more, element by element; the others are simply sent again."""
        if self._stopped or not self.jobs:
            return
        job = self.jobs[0]
        job.deaths += 1
        if job.deaths <= self.spare_lives + 1:
            job.place = None
            return
        self.jobs.popleft()
        often = "twice" if job.deaths == 2 else f"{job.deaths} times"
        when = "on one element" if job.place else "before it came to an element"
        settle(job.task, Outcome(error=WorkerError(f"A worker died {often} {when} {cause}"), place=job.place))


class MindedPool:
    def __init__(
        self,
        size: int,
        worker_init: Op | None,
        define: Callable[[Any], Definition],
        mind: Callable[[int, dict[int, Definition]], Minder],
    ) -> None:
        self._define = define
        self._definitions: dict[int, Definition] = {}
        self._alike: dict[Any, Op] = {}
        try:
            init = self._pickle(worker_init)[1] if worker_init else {}
        except Exception as error:
            raise TypeError(f"worker_init cannot be sent to a worker process: {error}") from error
        self._workers: Sequence[Minder] = [mind(index, init) for index in range(size)]

    def submit(self, task: Task) -> None:
        try:
            job = Job(task, *self._pickle(task.chunk))
        except Exception as error:
            self._workers[0].refuse(task, f"{type(error).__name__}: {error}")
        else:
            min(self._workers, key=lambda worker: len(worker.jobs)).submit(job)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        join_threads([worker.thread for worker in self._workers], seconds=10)

    def _pickle(self, request: Any) -> tuple[bytes, dict[int, Definition]]:
        data, mentioned = dump_request(request, self._alike)
        needs = {}
        for number, thing in mentioned.items():
            needs[number] = self._definitions.get(number) or self._define(thing)
            for covered in needs[number].things:
                self._definitions.setdefault(covered, needs[number])
        return data, needs

"""One run of a pipeline: cuts pieces into tasks, keeps a bounded number under way, and returns them in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet

from feedline.errors import CannotTravel
from feedline.order.seeds import Scope
from feedline.runtime.engine import Engine, Settings
from feedline.runtime.likeness import likeness
from feedline.runtime.pace import Pace
from feedline.runtime.recovery import recover
from feedline.runtime.tasks import Attempt, Outcome, Task
from feedline.stages.chunks import Chunk, Ready, Work
from feedline.stages.failures import failure_in
from feedline.stages.generators import GlobalGenerators
from feedline.stages.pieces import Piece
from feedline.stages.stage import Context, Stage
from feedline.stages.values import estimate_bytes, rows

_TASKS_PER_WORKER = 2  # one running and one waiting, so that a worker never waits for the loader


class Stopped(BaseException):
    """Unwinds a driver that is no longer wanted. Not an Exception, which stages keep until its turn."""


@dataclass
class _Flight:
    piece: Piece
    task: Task | None = None  # None: it is computed here when its turn comes
    reserved: int = 0


class Run:
    def __init__(self, engine: Engine, in_background: bool) -> None:
        self.in_background, self.timeout = in_background, engine.settings.timeout
        self.caller_waits = False  # for the first batch, so that any draws until then are the pipeline's
        self._engine, self._settings = engine, engine.settings
        self._under_way: dict[Future[Any], None] = {}
        self._readers: WeakSet[threading.Lock] = WeakSet()
        self._replaced: dict[Any, set[int]] = {}
        self._reserved = 0
        self._steps = 0
        self._whereabouts: Callable[[], str] = _somewhere
        self._stopped = False

    def compute(self, pieces: Iterator[Piece], tolerant: bool = False) -> Iterator[Piece]:
        if (first := next(pieces, None)) is None:
            return
        # By what is done and not by the stage, so that lanes learn from each other.
        pace = self._engine.paces[frozenset(map(likeness, first.chunk.ops()))]
        flights: deque[_Flight] = deque()
        parts: Iterator[Piece] | None = _cut(chain(iter([first]), pieces), pace)
        del first
        failure = None
        try:
            while True:
                while parts and (not flights or self._has_room(flights, pace)):
                    try:
                        flights.append(self._launch(next(parts), pace))
                    except StopIteration:
                        parts = None
                    except Exception as error:  # it comes after the elements before it
                        parts, failure = None, error
                if not flights:
                    break
                yield from self._land(flights.popleft(), pace, tolerant)
        finally:
            for flight in flights:
                self._retire(flight)
        if failure:
            raise failure

    def read_ahead[T](self, blocks: Iterator[T], what: str, mostly_waits: bool = False) -> Iterator[T]:
        if not self._settings.workers:
            return blocks
        self._readers.add(reading := threading.Lock())

        def read() -> T | None:
            with reading:
                return None if self._stopped else next(blocks, None)

        def request() -> Future[Any]:
            future: Future[Any] = self._track(Future())
            self._engine.readers(mostly_waits).call(future, read)
            return future

        def receive(future: Future[Any]) -> Iterator[T]:
            try:
                while (block := self._result(future, lambda: what)) is not None:
                    future = request()
                    yield block
            finally:
                future.cancel()

        return receive(request())

    def report(self, whereabouts: Callable[[], str]) -> None:
        if self._stopped:
            raise Stopped
        self._steps += 1
        self._whereabouts = whereabouts

    def stop(self) -> None:
        """From any thread. The driver raises Stopped at its next step."""
        self._stopped, self._whereabouts = True, _somewhere  # it held a task, and so a batch
        for future in list(self._under_way):
            future.cancel()

    def readers_rest(self, seconds: float) -> bool:
        """After `stop`: waits until no thread is inside a source any more."""
        deadline = time.monotonic() + seconds
        for reading in list(self._readers):
            if not reading.acquire(timeout=max(deadline - time.monotonic(), 0)):
                return False
            reading.release()
        return True

    def watch(self, wait: Callable[[float | None], object]) -> None:
        """Calls `wait(seconds)` until it returns true, for as long as the pipeline makes progress."""
        timeout = self.timeout
        seen, since = None, time.monotonic()
        while not wait(timeout and timeout / 4):
            progress = (self._steps, self._whereabouts(), [task.place() for task in self._tasks()])
            if progress != seen:
                seen, since = progress, time.monotonic()
            elif timeout and time.monotonic() - since >= timeout * 0.99:
                raise TimeoutError(
                    f"No progress for {timeout} seconds in {progress[1]}. "
                    "If it may really take that long, raise the loader's timeout."
                )

    def _has_room(self, flights: deque[_Flight], pace: Pace) -> bool:
        if flights[-1].task is None or len(flights) >= _TASKS_PER_WORKER * self._settings.workers:
            return False
        if not pace.bytes_each:  # not measured yet
            return len(flights) < self._settings.unmeasured_tasks
        return self._reserved + pace.bytes_each * pace.count <= self._settings.memory_limit // 2

    def _launch(self, piece: Piece, pace: Pace) -> _Flight:
        if self._stopped:
            raise Stopped
        pool = None if _failure_of(piece) else self._engine.choose(piece.chunk, pace, self._await_start)
        if pool is None:
            return _Flight(piece)
        flight = _Flight(piece, self._track(Task(piece.chunk)), int(pace.bytes_each * len(piece)))
        self._reserved += flight.reserved
        pool.submit(flight.task)  # type: ignore[arg-type]
        return flight

    def _land(self, flight: _Flight, pace: Pace, tolerant: bool) -> Iterator[Piece]:
        instead: list[Piece] = []  # of a task that failed; the next is last
        while True:
            piece, chunk = flight.piece, flight.piece.chunk
            if (error := _failure_of(piece)) and not tolerant:
                raise error
            if error or isinstance(chunk, Ready):
                yield piece
            elif (outcome := self._outcome(flight, pace)).error is not None:
                instead += reversed(recover(piece, outcome, self._replaced))
            else:
                self._note(flight, outcome, pace)
                yield piece.holding(Ready(outcome.values, chunk.namer()))
            if not instead:
                return
            flight = self._launch(instead.pop(), pace)

    def _note(self, flight: _Flight, outcome: Outcome, pace: Pace) -> None:
        chunk, away = flight.piece.chunk, flight.task is not None
        inputs = [node.values for node in chunk.walk() if isinstance(node, Ready)]
        size = estimate_bytes(outcome.values) + sum(map(estimate_bytes, inputs))
        pace.record(len(chunk), sum(map(len, inputs)), outcome.seconds, size, self._settings.task_bytes, away)
        if outcome.waited and any(op.awaits for op in chunk.ops()):
            pace.worth_processes = pace.worth_threads = False  # more workers would only share out the same waits
        _keep(outcome)

    def _outcome(self, flight: _Flight, pace: Pace) -> Outcome:
        chunk, task = flight.piece.chunk, flight.task
        try:
            if task:
                return self._result(task, partial(self._describe_wait, task))
        except CannotTravel:
            if not self._engine.may_fall_back(chunk.ops()):
                raise
            pace.must_stay = True
        finally:
            self._retire(flight)
        attempt = Attempt(chunk, Work(self._engine.arena.empty))
        self.report(partial(_describe, chunk, attempt))
        if pace.draws_globally is not None or not self.in_background:
            return attempt.run()
        before = GlobalGenerators.save() if any(op.runs_user_code for op in chunk.ops()) else None
        outcome = attempt.run()
        pace.draws_globally = before is not None and before.have_moved()
        if before and pace.draws_globally and self.caller_waits:
            before.restore()
        return outcome

    def _await_start(self, task: Task) -> None:
        with suppress(Exception):  # the real tasks meet the same trouble
            self._result(self._track(task), partial(self._describe_wait, task))

    def _retire(self, flight: _Flight) -> None:
        self._reserved -= flight.reserved
        if flight.task:
            flight.task.cancel()

    def _track[T](self, future: T) -> T:
        assert isinstance(future, Future)
        self._under_way[future] = None
        future.add_done_callback(self._under_way.pop)
        return future

    def _result[T](self, future: Future[T], whereabouts: Callable[[], str]) -> T:
        self.report(whereabouts)
        if not self.in_background:
            self.watch(partial(_is_done_within, future))
        try:
            error = future.exception()
        except CancelledError:
            raise Stopped from None
        if error:  # raised from here, to keep the standard library out of the traceback
            raise error
        return future.result()

    def _tasks(self) -> list[Task]:
        return [future for future in list(self._under_way) if isinstance(future, Task)]

    def _describe_wait(self, awaited: Task) -> str:
        """The awaited task's element or, if it has not begun, that of a task in its way."""
        for task in (awaited, *self._tasks()):
            if place := task.place():
                return place.describe(task.chunk)
        stages = ", ".join(reversed([op.label for op in awaited.chunk.ops()]))
        return f"a worker that is starting, or in {stages}, at or after {awaited.chunk.namer()(0)}"


def _somewhere() -> str:
    return "the pipeline"


def _is_done_within(future: Future[Any], seconds: float | None) -> bool:
    with suppress(TimeoutError):
        future.exception(seconds)
    return future.done()


def _describe(chunk: Chunk, attempt: Attempt) -> str:
    place = attempt.place()
    return place.describe(chunk) if place else _somewhere()


def _cut(pieces: Iterator[Piece], pace: Pace) -> Iterator[Piece]:
    for piece in pieces:
        first, size = 0, len(piece)
        if isinstance(piece.chunk, Ready):
            yield piece
            continue
        fewest = max([op.fewest_in_a_task for op in piece.chunk.ops()], default=1)
        fewest = fewest if fewest == 1 else fewest * size // piece.chunk.weight()
        while first < size:
            stop = min(first + max(pace.count, fewest), size)
            yield piece.cut(first, stop)
            first = stop


def _failure_of(piece: Piece) -> BaseException | None:
    return failure_in(piece.chunk) if len(piece) == 1 else None


def first_epoch(stage: Stage) -> Iterator[list[Any]]:
    """All in the calling thread, with no state kept."""
    run = Run(Engine(Settings()), in_background=False)
    for piece in run.compute(stage.open(None, Context(run, Scope()))):
        yield rows(piece.chunk.compute(Work()))


def only_element(chunk: Chunk) -> Any:
    """Computes a chunk of one element in the calling thread."""
    piece, replaced = Piece(chunk, 0, int), dict[Any, set[int]]()
    while (outcome := Attempt(chunk, Work()).run()).error is not None:
        if error := _failure_of(recover(piece, outcome, replaced)[0]):
            raise error
    _keep(outcome)
    return rows(outcome.values)[0]


def _keep(outcome: Outcome) -> None:
    for tap, indices, values in outcome.kept:
        tap.keep(indices, values)

"""One epoch of a ParallelMapper: what is read goes to a pool in runs of a few milliseconds."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from feedline.errors import without_our_frames
from feedline.nodes.ahead import Entry, Failure, ReadAhead, when_dropped
from feedline.nodes.base import BaseNode, State
from feedline.nodes.transforms import not_an_end
from feedline.runtime.pace import Pace
from feedline.runtime.tasks import Outcome, Pool, Task, settle
from feedline.stages.chunks import Applied, Ready, Work
from feedline.stages.map import Call
from feedline.stages.values import Values, estimate_bytes

_READ_SECONDS = 0.001  # a run is cut short rather than wait for a slow source
_LONGEST_RUN_SECONDS = 0.012
_RUN_BYTES = 8 << 20


class CallEach(Call):
    """Goes on after an error, so that nothing is computed twice: a function may change its input in place.

    It leaves the rest of a run that proves slow, for other workers to share.
    """

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        function, clock = self.prepared(work), time.perf_counter
        deadline = clock() + _LONGEST_RUN_SECONDS
        for value in values:
            try:
                done.append(function(value))
            except Exception as error:
                done.append(Failure(not_an_end(error)))
            if clock() > deadline:
                break
        return done


@dataclass(frozen=True)
class Options:
    op: CallEach
    start_pool: Callable[[], Pool]
    workers: int
    in_order: bool
    least_in_a_run: int
    most_elements: int | None  # read and not yet handed out
    pace: Pace  # what one epoch learns serves the next


@dataclass(slots=True)
class _Run:
    numbers: list[int]
    inputs: list[Any]
    task: Task


class _Bell:
    """Wakes one thread, which then looks for itself. A ring is never missed, and is far cheaper than a Condition."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()
        self.wait = self._rings.get

    def ring(self, *_: object) -> None:
        if self._rings.empty():
            self._rings.put(None)


class MapAhead(ReadAhead):
    """Has its own workers, so that they see the function as it is in this epoch, and end with it."""

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, state: State | None, options: Options) -> None:
        super().__init__(source, snapshot_frequency, state)
        self._options, self._pool = options, options.start_pool()
        self._close_pool = when_dropped(self, self._pool.close)
        self._open: deque[Entry] = deque()  # read, and not yet in a run
        self._runs: list[_Run] = []
        self._hand: Iterator[Entry] = iter(())
        self._read = self._given = 0
        self._ended = self._caller_starves = False
        self._result, self._room_made = _Bell(), _Bell()
        self._queueing, self._submitting = threading.Lock(), threading.Lock()  # both threads start runs

    def next(self) -> Any:
        while (entry := next(self._hand, None)) is None:
            self._refill()
        number, element = entry
        if self._options.most_elements:
            self._given += 1
            if self._has_room():
                self._room_made.ring()
        if number == self._first_owed and not self._given_later:
            self._first_owed = number + 1
        else:
            self._settle(number)
        if type(element) is Failure:
            element.error.add_note(f"At element {number} since the last reset of {self._options.op.label}.")
            raise without_our_frames(element.error)
        return element

    def stop(self, seconds: float) -> bool:
        left = super().stop(seconds)
        runs, self._runs = self._runs, []
        for run in runs:
            run.task.cancel()
        self._close_pool()
        return left

    def _wake(self) -> None:
        self._room_made.ring()

    def _refill(self) -> None:
        self._forget_snapshots()
        run, options = self._await_run(), self._options
        try:
            outcome = run.task.result()
        except BaseException as error:
            outcome = Outcome(error=error)
        if outcome.error is None:
            values = outcome.values
            if options.most_elements is None:
                size = estimate_bytes(values) + estimate_bytes(run.inputs) * len(values) // len(run.inputs)
                options.pace.record(len(values), len(values), outcome.seconds, size, _RUN_BYTES, True)
        else:  # in a longer run, one element cannot travel or kills its worker, and the others are still owed
            values = [Failure(outcome.error)] if len(run.inputs) == 1 else []
        self._hand = zip(run.numbers, values, strict=False)
        if len(values) < len(run.inputs):
            self._share_out(list(zip(run.numbers, run.inputs, strict=True))[len(values) :])
        if options.most_elements is None:
            self._room_made.ring()

    def _share_out(self, entries: list[Entry]) -> None:
        self._options.pace.count, size = 1, -(-len(entries) // (32 * self._options.workers))
        parts = [self._run(entries[at : at + size]) for at in range(0, len(entries), size)]
        with self._queueing:
            self._runs[:0] = parts
        self._submit(parts)

    def _await_run(self) -> _Run:
        while True:
            ended = self._ended
            for at, run in enumerate(self._runs[:1] if self._options.in_order else self._runs):
                if run.task.done():
                    return self._runs.pop(at)
            if not self._runs:
                if ended:
                    self.stop(0.1)
                    raise self._trouble or StopIteration
                # The source may block for long, or until the caller acts: what is read must not wait for it.
                self._caller_starves = True
                if len(self._open) >= self._options.least_in_a_run:
                    self._flush()
            self._result.wait()

    def _has_room(self) -> bool:
        options = self._options
        if options.most_elements:
            return self._read - self._given + options.least_in_a_run <= options.most_elements
        return len(self._runs) < 2 * options.workers

    def _work(self) -> None:
        options, least, waiting = self._options, self._options.least_in_a_run, self._open
        size, deadline = least, 0.0
        try:
            for entry in self._entries():
                if type(entry[1]) is Failure:
                    self._flush(entry)
                else:
                    waiting.append(entry)
                    if (count := len(waiting)) < least:
                        continue
                    if count < size and not self._caller_starves and time.perf_counter() < deadline:
                        continue
                    self._flush()
                while not (self._stopped or self._has_room()):
                    self._room_made.wait()
                size, deadline = options.pace.count, time.perf_counter() + _READ_SECONDS
            self._flush()
        finally:
            self._ended = True
            self._result.ring()

    def _flush(self, failure: Entry | None = None) -> None:
        """Makes a run of what is read. A failure of the source takes its place after that."""
        with self._queueing:
            entries = [self._open.popleft() for _ in range(len(self._open))]
            started = [self._run(entries)] if entries and not self._stopped else []
            if started:  # before the run is seen, or this might undo the caller's next complaint
                self._caller_starves = False
            self._read += len(entries) + bool(failure)
            self._runs.extend(started)
            if failure:
                self._runs.append(run := self._run([failure]))
                settle(run.task, Outcome([failure[1]]))
        self._submit(started)

    def _run(self, entries: list[Entry]) -> _Run:
        numbers, inputs = [number for number, _ in entries], [element for _, element in entries]
        task = Task(Applied(self._options.op, Ready(inputs)))
        task.add_done_callback(self._result.ring)
        return _Run(numbers, inputs, task)

    def _submit(self, runs: list[_Run]) -> None:
        for run in runs:
            try:
                with self._submitting:
                    self._pool.submit(run.task)
            except Exception as error:  # out of threads or processes
                settle(run.task, None, error)

"""Reads a node on a thread of its own, and hands what it reads to a pool in runs."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from feedline.errors import without_our_frames
from feedline.nodes.base import BaseNode, State
from feedline.runtime.engine import Engine
from feedline.runtime.pace import Pace
from feedline.runtime.recovery import recover
from feedline.runtime.tasks import Outcome, Task, settle
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.chunks import Applied, Op, Ready
from feedline.stages.failures import failure_in
from feedline.stages.pieces import Piece
from feedline.stages.values import estimate_bytes

_READ_SECONDS = 0.001  # a run is cut short rather than wait for a slow source


@dataclass(frozen=True)
class Options:
    op: Op | None
    in_order: bool
    most_elements: float  # read and not yet handed out
    most_runs: float
    least_in_a_run: int
    snapshot_frequency: int


class ReadAhead:
    """One epoch. Elements are numbered from where it began, and a state says which of them were handed out."""

    def __init__(self, source: BaseNode[Any], engine: Engine, options: Options, state: State | None) -> None:
        source.reset(state and state["source"])
        self._source, self._engine, self._options = source, engine, options
        self._snapshots = deque([(0, state["source"] if state else source.state_dict())])
        self._first_owed: int = state["count"] if state else 0
        self._given_later = set(state["later"] if state else ())
        self._skip = (self._first_owed, frozenset(self._given_later))
        self._runs: list[tuple[Piece, Task]] = []
        self._hand: Iterator[tuple[int, Any]] = iter(())
        self._read = self._given = 0
        self._end: BaseException | None = None  # StopIteration, or what the source raised
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = start_thread(self._work, "nodes")

    def next(self) -> Any:
        while (entry := next(self._hand, None)) is None:
            self._refill()
        self._settle(entry[0])
        return entry[1]

    def state(self) -> State:
        number, snapshot = self._snapshots[0]
        later = sorted(other - number for other in self._given_later)
        return {"source": snapshot, "count": self._first_owed - number, "later": later}

    def stop(self, seconds: float) -> bool:
        """Whether the thread has left the source."""
        with self._changed:
            self._stopped, runs, self._runs = True, self._runs, []
            self._changed.notify_all()
        for _, task in runs:
            task.cancel()
        join_threads([self._thread], seconds)
        return not self._thread.is_alive()

    def _settle(self, number: int) -> None:
        later, snapshots = self._given_later, self._snapshots
        later.add(number)
        while self._first_owed in later:
            later.remove(self._first_owed)
            self._first_owed += 1
        while len(snapshots) > 1 and snapshots[1][0] <= self._first_owed:
            snapshots.popleft()
        self._given += 1
        if self._options.most_elements < inf:
            self._notify()

    def _notify(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _finished(self) -> int | None:
        candidates = self._runs[:1] if self._options.in_order else self._runs
        return next((at for at, (_, task) in enumerate(candidates) if task.done()), None)

    def _refill(self) -> None:
        with self._changed:
            while (at := self._finished()) is None:
                if self._end is not None and not self._runs:
                    raise StopIteration if isinstance(self._end, StopIteration) else self._end
                self._changed.wait()
            piece, task = self._runs.pop(at)
            self._changed.notify_all()
        outcome = Outcome(error=error) if (error := task.exception()) else task.result()
        if outcome.error is None:
            self._note(piece, outcome)
            self._hand = zip(piece.ids().tolist(), outcome.values, strict=True)
        elif outcome.place is None:  # the failure of one element, or of the whole run
            self._settle_all(piece)
            raise without_our_frames(outcome.error)
        else:
            again = [self._submit(part) for part in recover(piece, outcome, {})]
            with self._changed:
                self._runs[at:at] = again

    def _settle_all(self, piece: Piece) -> None:
        for number in piece.ids().tolist():
            self._settle(number)

    def _note(self, piece: Piece, outcome: Outcome) -> None:
        size = 2 * estimate_bytes(outcome.values)
        self._pace.record(len(piece), len(piece), outcome.seconds, size, self._engine.settings.task_bytes, True)

    @property
    def _pace(self) -> Pace:
        return self._engine.paces[None]

    def _submit(self, piece: Piece) -> tuple[Piece, Task]:
        task = Task(piece.chunk)
        task.add_done_callback(self._notify)
        if isinstance(piece.chunk, Ready):
            settle(task, Outcome(piece.chunk.values))
        elif error := failure_in(piece.chunk):
            settle(task, Outcome(error=error))
        elif pool := self._engine.choose(piece.chunk, self._pace, id):
            pool.submit(task)
        return piece, task

    def _room(self) -> float:
        if len(self._runs) >= self._options.most_runs:
            return 0
        return self._options.most_elements - (self._read - self._given)

    def _work(self) -> None:
        options, elements = self._options, self._numbered()
        end: BaseException | None = None
        while end is None and not self._stopped:
            with self._changed:
                self._changed.wait_for(lambda: self._room() >= options.least_in_a_run or self._stopped)
                size = min(self._room(), max(self._pace.count, options.least_in_a_run))
            run: list[tuple[int, Any]] = []
            deadline = time.perf_counter() + _READ_SECONDS
            try:
                while len(run) < size and (len(run) < options.least_in_a_run or time.perf_counter() < deadline):
                    if self._stopped:
                        return
                    run.append(next(elements))
            except StopIteration:
                end = StopIteration()  # with no traceback, which would keep the source and its workers alive
            except BaseException as error:
                end = error
            started = [self._submit(self._piece(run))] if run else []
            with self._changed:
                self._runs += [] if self._stopped else started
                self._read, self._end = self._read + len(run), end
                self._changed.notify_all()

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        first, later = self._skip
        every = self._options.snapshot_frequency
        for number, element in enumerate(self._source):
            if every and (number + 1) % every == 0:
                self._snapshots.append((number + 1, self._source.state_dict()))
            if number >= first and number not in later:
                yield number, element

    def _piece(self, run: list[tuple[int, Any]]) -> Piece:
        numbers = np.array([number for number, _ in run])
        chunk = Ready([element for _, element in run], lambda at: f"element {numbers[at]} since the last reset")
        return Piece(Applied(self._options.op, chunk) if self._options.op else chunk, 0, int, numbers)

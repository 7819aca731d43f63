"""A task is a chunk to compute. Here is how one is done, wherever that is, and what a pool must offer."""

import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from feedline.errors import without_our_frames
from feedline.order.seeds import Indices
from feedline.stages.chunks import Applied, Chunk, Grouped, Work
from feedline.stages.values import Values


class Place(NamedTuple):
    """One element at one op of a chunk, in numbers that mean the same in every process."""

    prefix: int  # how much of the chunk was being computed
    node: int
    index: int  # type: ignore[assignment]

    def describe(self, chunk: Chunk) -> str:
        node = list(_prefix(chunk, self.prefix).walk())[self.node]
        assert isinstance(node, (Applied, Grouped))
        return f"{node.op.label}, at {node.namer()(self.index)}"


@dataclass
class Outcome:
    """The results of a whole chunk, or of the elements before the first that failed."""

    values: Values
    seconds: float
    error: BaseException | None = None
    place: Place | None = None

    def raise_if_failed(self, chunk: Chunk) -> None:
        error = self.error
        if error is None:
            return
        self.error = None
        if isinstance(error, StopIteration):  # it would end the caller's loop as if the epoch were over
            cause, error = without_our_frames(error), RuntimeError("A function raised StopIteration.")
            error.__cause__ = cause
        if self.place:
            error.add_note(f"In {self.place.describe(chunk)}.")
        raise error


class Attempt:
    """Computes a chunk. Another thread may ask where it is."""

    def __init__(self, chunk: Chunk, work: Work) -> None:
        self._chunk = self._part = chunk
        self._work = work

    def place(self) -> Place | None:
        part, current = self._part, self._work.current
        for number, node in enumerate(part.walk()):
            if current and node is current[0]:
                return Place(len(part), number, min(len(current[1]), len(node) - 1))
        return None

    def run(self) -> Outcome:
        began, outcome = time.perf_counter(), Outcome([], 0.0)
        # After a failure, the elements before it are computed again: they must come out as in any other cut.
        while len(self._part):
            try:
                outcome.values = self._part.compute(self._work)
                break
            except Exception as error:
                outcome.error, outcome.place = error, self.place()
                self._part = _prefix(self._chunk, self._first_affected(outcome.place))
        self._work.current = None
        self._work.arrays.clear()
        outcome.seconds = time.perf_counter() - began
        return outcome

    def _first_affected(self, place: Place | None) -> int:
        if place is None:
            return 0
        node = list(self._part.walk())[place.node]
        return int(_affected(self._part, node, np.array([place.index])).min())


def _prefix(chunk: Chunk, count: int) -> Chunk:
    return chunk if count == len(chunk) else chunk.take(slice(0, count))


def _affected(chunk: Chunk, node: Chunk, failed: Indices) -> Indices:
    """The elements of `chunk` that need the elements `failed` of `node`, somewhere inside it."""
    if chunk is node:
        return failed
    for number, inner in enumerate(chunk.inputs()):
        if len(found := _affected(inner, node, failed)):
            return chunk.fed_by(number, found)
    return failed[:0]


class Task(Future[Outcome]):
    """Never marked as running, so that cancelling it always wakes whoever waits for it."""

    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self.chunk = chunk
        self.place: Callable[[], Place | None] = lambda: None


def settle(
    future: Future[Outcome] | Future[object], result: object, error: BaseException | None = None
) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        future.set_result(result) if error is None else future.set_exception(error)  # type: ignore[arg-type]


class CannotTravel(TypeError):
    """A function, its input or its result cannot pass between processes."""


class Pool(Protocol):
    """Workers that keep nothing between tasks, so that any of them can do any task, or do it again."""

    def submit(self, task: Task) -> None:
        """Settles `task` in due course, and meanwhile keeps `task.place` up to date."""

    def close(self) -> None:
        """Ends the workers and frees what they hold."""

"""A task is a chunk to compute. Here is how one is done, wherever that is, and what a pool must offer."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feedline.errors import without_our_frames
from feedline.order.seeds import Indices
from feedline.stages.chunks import Applied, Chunk, Grouped, Work
from feedline.stages.failures import failure_in
from feedline.stages.values import Values


@dataclass(frozen=True)
class Place:
    """One element at one op of a chunk, in numbers that mean the same in every process."""

    node: int
    index: int

    def node_in(self, chunk: Chunk) -> Applied | Grouped:
        node = list(chunk.walk())[self.node]
        assert isinstance(node, (Applied, Grouped))
        return node

    def describe(self, chunk: Chunk) -> str:
        node = self.node_in(chunk)
        return f"{node.op.label}, at {node.namer()(self.index)}"

    def first_affected(self, chunk: Chunk, within: Chunk | None = None) -> int | None:
        """The first element of `within`, or of the chunk itself, that needs this one."""
        found = _affected(chunk if within is None else within, self.node_in(chunk), np.array([self.index]))
        return int(found.min()) if len(found) else None


@dataclass
class Outcome:
    """The results of a whole chunk, or what went wrong and where."""

    values: Values = None
    seconds: float = 0.0
    error: BaseException | None = None
    place: Place | None = None
    kept: Sequence[tuple[Any, Indices, list[Any]]] = ()  # for caches
    waited: bool = False  # for most of that time

    def failure(self, chunk: Chunk) -> BaseException:
        """The error as the user should see it."""
        error, self.error = self.error, None
        assert error
        if self.place and (earlier := failure_in(self.place.node_in(chunk), self.place.index)):
            return earlier
        if isinstance(error, StopIteration):  # it would end the caller's loop as if the epoch were over
            cause, error = without_our_frames(error), RuntimeError("A function raised StopIteration.")
            error.__cause__ = cause
        if self.place:
            error.add_note(f"In {self.place.describe(chunk)}.")
        return error


@dataclass(frozen=True)
class Attempt:
    """Computes a chunk. Another thread may ask where it is."""

    chunk: Chunk
    work: Work

    def place(self) -> Place | None:
        current = self.work.current
        for number, node in enumerate(self.chunk.walk()):
            if current and node is current[0]:
                return Place(number, min(current[1] + len(current[2]), len(node) - 1))
        return None

    def run(self) -> Outcome:
        began, worked = time.perf_counter(), time.thread_time()
        # Functions often change the dict that they are given, and it may be needed again.
        self.work.copies_dicts = any(op.runs_user_code for op in self.chunk.ops())
        try:
            values, seconds = self.chunk.compute(self.work), time.perf_counter() - began
            return Outcome(values, seconds, kept=self.work.kept, waited=time.thread_time() - worked < seconds / 2)
        except Exception as error:
            return Outcome(error=error, place=self.place())
        finally:
            self.work.current = None
            self.work.arrays.clear()
            self.work.made.clear()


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


def settle(future: Future[Any], result: object, error: BaseException | None = None) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        future.set_result(result) if error is None else future.set_exception(error)


class Pool(Protocol):
    """Workers that keep nothing between tasks, so that any of them can do any task, or do it again."""

    def submit(self, task: Task) -> None:
        """Settles `task` in due course, and meanwhile keeps `task.place` up to date."""

    def close(self) -> None:
        """Ends the workers and frees what they hold."""

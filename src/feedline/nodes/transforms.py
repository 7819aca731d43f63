"""Nodes with one source that work in the calling thread."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from feedline.arguments import optional_count, whole_number
from feedline.errors import StateError
from feedline.extras import require
from feedline.nodes.base import BaseNode, State, is_unordered
from feedline.order.seeds import combine, digest
from feedline.stages.values import detached


class _OnSource[T](BaseNode[T]):
    SOURCE_KEY = "source"

    def __init__(self, source: BaseNode[Any]) -> None:
        self.source = source

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self.source.reset(initial_state and initial_state["source"])

    def get_state(self) -> State:
        return {"source": self.source.state_dict()}


def call(function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return function(value)
    except StopIteration as error:
        raise not_an_end(error) from error


def not_an_end(error: Exception) -> Exception:
    """A function's StopIteration would pass for the end of the epoch."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("A function raised StopIteration.")
    replacement.__cause__ = error
    return replacement


def _copy(element: Any) -> Any:
    """For an element that a state holds too: later nodes may change theirs in place."""
    try:
        return detached(element)
    except TypeError, RuntimeError:  # an open file, say; no checkpoint can hold that either
        return element


class Mapper[T](_OnSource[T]):
    def __init__(self, source: BaseNode[Any], map_fn: Callable[[Any], T]) -> None:
        super().__init__(source)
        self.map_fn = map_fn

    def next(self) -> T:
        result: T = call(self.map_fn, next(self.source))
        return result


class Filter[T](_OnSource[T]):
    def __init__(self, source_node: BaseNode[T], filter_fn: Callable[[T], object]) -> None:
        super().__init__(source_node)
        self.filter_fn = filter_fn

    def next(self) -> T:
        element: T
        while not call(self.filter_fn, element := next(self.source)):
            pass
        return element


class Batcher[T](_OnSource[list[T]]):
    def __init__(self, source: BaseNode[T], batch_size: int, drop_last: bool = True) -> None:
        super().__init__(source)
        self.batch_size, self.drop_last = whole_number("batch_size", batch_size, 1), drop_last

    def next(self) -> list[T]:
        batch = list(islice(self.source, self.batch_size))
        if len(batch) < (self.batch_size if self.drop_last else 1):
            raise StopIteration
        return batch


def Collator(
    source: BaseNode[Any], batch_size: int, drop_last: bool = True, collate_fn: Callable[[list[Any]], Any] | None = None
) -> BaseNode[Any]:
    """Batches through `collate_fn`, by default torch's."""
    collate_fn = collate_fn or require("torch.utils.data", "torch").default_collate
    return Mapper(Batcher(source, batch_size, drop_last), collate_fn)


class Unbatcher[T](_OnSource[T]):
    """Resumes by reading the open batch again. If that might be another batch, the state holds it instead."""

    def __init__(self, source: BaseNode[Sequence[T]]) -> None:
        super().__init__(source)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._keeps_batch = is_unordered(self.source)
        self._given = initial_state["given"] if initial_state else 0
        self._mark = dict(initial_state or {})
        self._batch: Sequence[T] = ()
        if self._given:
            self._batch = _copy(self._mark["batch"]) if "batch" in self._mark else next(self.source, ())
            if len(self._batch) < self._given:
                raise StateError(f"The state is {self._given} elements into a batch that has {len(self._batch)}.")

    def next(self) -> T:
        while self._given >= len(self._batch):
            self._batch, self._given = (), 0
            if self._keeps_batch:
                self._batch = next(self.source)
                self._mark = {"source": self.source.state_dict(), "batch": _copy(self._batch)}
            else:
                self._mark = {"source": self.source.state_dict()}
                self._batch = next(self.source)
        self._given += 1
        return self._batch[self._given - 1]

    def get_state(self) -> State:
        if self._given < len(self._batch):
            return {**self._mark, "given": self._given}
        return {"source": self.source.state_dict(), "given": 0}


class Header[T](_OnSource[T]):
    """The first `n` elements of each epoch."""

    def __init__(self, source_node: BaseNode[T], n: int) -> None:
        super().__init__(source_node)
        self.n = whole_number("n", n, 0)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._given = initial_state["given"] if initial_state else 0

    def next(self) -> T:
        if self._given >= self.n:
            raise StopIteration
        element: T = next(self.source)
        self._given += 1
        return element

    def get_state(self) -> State:
        return {**super().get_state(), "given": self._given}


class Cycler[T](_OnSource[T]):
    """`max_cycles` passes over the source, or endless ones. It ends if a pass is empty."""

    def __init__(self, source_node: BaseNode[T], max_cycles: int | None = None) -> None:
        super().__init__(source_node)
        self.max_cycles = optional_count("max_cycles", max_cycles)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._cycle = initial_state["cycle"] if initial_state else 1

    def next(self) -> T:
        element: T
        for element in self.source:
            return element
        if self._cycle == self.max_cycles:
            raise StopIteration
        self._cycle += 1
        self.source.reset(None)
        element = next(self.source)
        return element

    def get_state(self) -> State:
        return {**super().get_state(), "cycle": self._cycle}


class Shuffler[T](_OnSource[T]):
    """Gives a random one of `buffer_size` elements, anew in each epoch. Its state holds the buffer."""

    def __init__(self, source_node: BaseNode[T], buffer_size: int, seed: int | None = None) -> None:
        super().__init__(source_node)
        self.buffer_size = whole_number("buffer_size", buffer_size, 1)
        self._key = digest("Shuffler", int.from_bytes(os.urandom(8)) if seed is None else whole_number("seed", seed))
        self._epoch = self._draws = 0

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        fresh = {"key": self._key, "epoch": self._epoch + bool(self._draws), "draws": 0, "buffer": []}
        state: State = initial_state or fresh
        self._key, self._epoch, self._draws = state["key"], state["epoch"], state["draws"]
        self._buffer: list[T] = list(state["buffer"])
        self._is_in_a_state = bool(initial_state)

    def next(self) -> T:
        buffer = self._buffer
        buffer += islice(self.source, self.buffer_size - len(buffer))
        if not buffer:
            raise StopIteration
        at = combine(combine(self._key, self._epoch), self._draws) % len(buffer)
        self._draws += 1
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        element: T = _copy(buffer.pop()) if self._is_in_a_state else buffer.pop()
        return element

    def get_state(self) -> State:
        self._is_in_a_state = True
        own = {"key": self._key, "epoch": self._epoch, "draws": self._draws, "buffer": self._buffer[:]}
        return {**super().get_state(), **own}


class Compose:
    """One function that applies `fns` in order."""

    def __init__(self, fns: Iterable[Callable[[Any], Any]]) -> None:
        self.fns = list(fns)

    def __call__(self, value: Any) -> Any:
        for function in self.fns:
            value = function(value)
        return value

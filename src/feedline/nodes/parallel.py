"""Nodes that work ahead of the caller."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal

from feedline.arguments import one_of, optional_count, whole_number
from feedline.extras import require
from feedline.nodes.ahead import Options, ReadAhead
from feedline.nodes.base import BaseNode, State, T
from feedline.nodes.transforms import Mapper
from feedline.runtime.engine import Engine, Settings
from feedline.stages.map import Call

_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 600.0


@dataclass
class _Running:
    """Threads and processes. None of them refers to the node, so dropping the node ends them."""

    engine: Engine
    epoch: ReadAhead | None = None

    def close(self) -> None:
        if self.epoch:
            self.epoch.stop(_GRACE_SECONDS)
        self.engine.close()


class _Ahead(BaseNode[T]):
    def __init__(self, source: BaseNode[Any], settings: Settings, options: Options) -> None:
        self.source, self._options = source, options
        self._running = _Running(Engine(settings))
        weakref.finalize(self, self._running.close)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        running = self._running
        if running.epoch and not running.epoch.stop(_PATIENCE_SECONDS):
            raise TimeoutError(f"The source of this {type(self).__name__} is stuck, and cannot be reset.")
        running.epoch = self._epoch = ReadAhead(self.source, running.engine, self._options, initial_state)

    def next(self) -> T:
        element: T = self._epoch.next()
        return element

    def get_state(self) -> State:
        return self._epoch.state()


class Prefetcher(_Ahead[T]):
    """Keeps up to `prefetch_factor` elements ready. The source's state is taken every `snapshot_frequency`."""

    def __init__(self, source: BaseNode[T], prefetch_factor: int, snapshot_frequency: int = 1) -> None:
        most = whole_number("prefetch_factor", prefetch_factor, 1)
        every = whole_number("snapshot_frequency", snapshot_frequency, 0)
        super().__init__(source, Settings(), Options(None, True, most, inf, 1, every))


class PinMemory(Prefetcher[T]):
    """Copies tensors to page-locked memory in the background. Without an accelerator they pass unchanged."""

    def __init__(self, source: BaseNode[T], pin_memory_device: str = "", snapshot_frequency: int = 1) -> None:
        torch = require("torch", "torch")
        if torch.accelerator.is_available():
            source = Mapper(source, partial(_pinned, torch.accelerator.current_device_index()))
        super().__init__(source, 1, snapshot_frequency)


def _pinned(device: int, element: Any) -> Any:
    require("torch", "torch").accelerator.set_device_index(device)  # a new thread would use the first
    return require("torch.utils.data._utils.pin_memory", "torch").pin_memory(element)


class ParallelMapper(_Ahead[T]):
    """`map_fn` on threads or in processes. A worker that dies is replaced.

    At most `max_concurrent` elements (or groups of `prebatch`) are read and not yet handed out. Without it,
    each worker has two runs of a few milliseconds. Processes are always fresh interpreters, whatever
    `multiprocessing_context` says.
    """

    def __init__(
        self,
        source: BaseNode[Any],
        map_fn: Callable[[Any], T],
        num_workers: int,
        in_order: bool = True,
        method: Literal["thread", "process"] = "thread",
        multiprocessing_context: str | None = None,
        max_concurrent: int | None = None,
        snapshot_frequency: int = 1,
        prebatch: int | None = None,
    ) -> None:
        one_of("method", method, ("thread", "process"))
        workers, least = whole_number("num_workers", num_workers, 0), optional_count("prebatch", prebatch) or 1
        most = least * (optional_count("max_concurrent", max_concurrent) or inf)
        every = whole_number("snapshot_frequency", snapshot_frequency, 0)
        options = Options(Call("map", map_fn), in_order, most, inf if max_concurrent else 2 * workers, least, every)
        super().__init__(source, Settings(workers, method), options)
        self.map_fn, self.num_workers = map_fn, workers
        self._inline = None if workers else Mapper(source, map_fn)

    def reset(self, initial_state: State | None = None) -> None:
        if self._inline is None:
            return super().reset(initial_state)
        BaseNode.reset(self, initial_state)
        self._inline.reset(initial_state)
        # A state that workers saved may stand some elements after its snapshot.
        for _ in range(initial_state["count"] if initial_state else 0):
            next(self.source)
        if initial_state and initial_state["later"]:
            raise ValueError("This state was saved with in_order=False, and needs num_workers above 0 to resume.")

    def next(self) -> T:
        element: T = self._epoch.next() if self._inline is None else self._inline.next()
        return element

    def get_state(self) -> State:
        return self._epoch.state() if self._inline is None else {**self._inline.get_state(), "count": 0, "later": []}

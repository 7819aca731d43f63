"""Nodes that work ahead of the caller."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, Literal

from feedline.arguments import one_of, optional_count, whole_number
from feedline.errors import StateError
from feedline.extras import require
from feedline.nodes.ahead import Prefetch, ReadAhead, when_dropped
from feedline.nodes.base import BaseNode, State, is_unordered
from feedline.nodes.forks import ForkedPool, should_fork
from feedline.nodes.mapping import CallEach, MapAhead, Options
from feedline.nodes.transforms import Mapper, call
from feedline.runtime.arena import Arena
from feedline.runtime.pace import Pace
from feedline.runtime.pinned import SPARE_BYTES
from feedline.runtime.processes import ProcessPool
from feedline.runtime.tasks import Pool
from feedline.runtime.threads import ThreadPool

_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 600.0


class _Ahead[T](BaseNode[T]):
    """No thread refers to the node, so dropping the node ends them."""

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int) -> None:
        self.source, self.snapshot_frequency = source, whole_number("snapshot_frequency", snapshot_frequency, 0)
        self._finalizer: weakref.finalize[Any, Any] | None = None

    def _new_epoch(self, unordered: bool, state: State | None) -> ReadAhead:
        """An `unordered` source cannot be replayed, so a state must never stand after its snapshot."""
        raise NotImplementedError

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if self._finalizer:
            if not self._epoch.stop(_PATIENCE_SECONDS):
                raise TimeoutError(f"The source of this {type(self).__name__} is stuck, and cannot be reset.")
            self._finalizer.detach()
        self._epoch: ReadAhead = self._new_epoch(is_unordered(self.source), initial_state)
        self._epoch.start()
        # Weakly: the function is often a method of the object that holds the loader.
        self._finalizer = when_dropped(self, partial(_stop, weakref.ref(self._epoch)))

    def next(self) -> T:
        element: T = self._epoch.next()
        return element

    def get_state(self) -> State:
        return self._epoch.state()


def _stop(reference: weakref.ref[ReadAhead]) -> None:
    if epoch := reference():
        epoch.stop(_GRACE_SECONDS)


class Prefetcher[T](_Ahead[T]):
    """Keeps up to `prefetch_factor` elements ready. The source's state is taken every `snapshot_frequency`."""

    def __init__(self, source: BaseNode[T], prefetch_factor: int, snapshot_frequency: int = 1) -> None:
        super().__init__(source, snapshot_frequency)
        self.prefetch_factor = whole_number("prefetch_factor", prefetch_factor, 1)

    def _new_epoch(self, unordered: bool, state: State | None) -> ReadAhead:
        return Prefetch(self.source, 1 if unordered else self.snapshot_frequency, state, self.prefetch_factor)


class PinMemory[T](Prefetcher[T]):
    """Copies tensors to page-locked memory in the background. Without an accelerator they pass unchanged."""

    def __init__(self, source: BaseNode[T], pin_memory_device: str = "", snapshot_frequency: int = 1) -> None:
        torch = require("torch", "torch")
        if torch.accelerator.is_available():
            source = Mapper(source, partial(_pinned, torch.accelerator.current_device_index()))
        super().__init__(source, 1, snapshot_frequency)


def _pinned(device: int, element: Any) -> Any:
    require("torch", "torch").accelerator.set_device_index(device)  # a new thread would use the first
    return require("torch.utils.data._utils.pin_memory", "torch").pin_memory(element)


class ParallelMapper[T](_Ahead[T]):
    """`map_fn` on threads or in processes. A worker that dies is replaced.

    At most `max_concurrent` elements (or groups of `prebatch`) are read and not yet handed out. Without it,
    each worker has two runs of a few milliseconds. Workers start anew in each epoch.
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
        super().__init__(source, snapshot_frequency)
        one_of("method", method, ("thread", "process"))
        one_of("multiprocessing_context", multiprocessing_context, (None, "fork", "forkserver", "spawn"))
        self.map_fn, self.num_workers = map_fn, whole_number("num_workers", num_workers, 0)
        self.in_order, self.method, self.multiprocessing_context = in_order, method, multiprocessing_context
        self.max_concurrent = optional_count("max_concurrent", max_concurrent) if num_workers else max_concurrent
        self.prebatch = optional_count("prebatch", prebatch)
        self._pace = Pace()

    def _new_epoch(self, unordered: bool, state: State | None) -> ReadAhead:
        least, most = self.prebatch or 1, self.max_concurrent
        op = CallEach("map", self.map_fn)
        options = Options(
            op,
            self._pool_for(op),
            self.num_workers,
            in_order=self.in_order or unordered,
            least_in_a_run=least,
            most_elements=most and most * least,
            pace=self._pace,
        )
        return MapAhead(self.source, 1 if unordered else least * self.snapshot_frequency, state, options)

    def _pool_for(self, op: CallEach) -> Callable[[], Pool]:
        if self.method == "thread":
            return partial(ThreadPool, self.num_workers, Arena(SPARE_BYTES))
        if should_fork(self.multiprocessing_context):
            return partial(ForkedPool, self.num_workers, op)
        return partial(ProcessPool, self.num_workers, None, None, SPARE_BYTES)

    def reset(self, initial_state: State | None = None) -> None:
        if self.num_workers:
            return super().reset(initial_state)
        BaseNode.reset(self, initial_state)
        state = initial_state or {}
        if state.get("later"):
            raise StateError("This state was saved with in_order=False, and needs num_workers above 0 to resume.")
        self.source.reset(state.get("source"))
        count = state.get("count", 0)  # a state that workers saved may stand some elements after its snapshot
        if sum(1 for _ in islice(self.source, count)) < count:
            raise StateError(f"The state is {count} elements into a source that has fewer.")

    def next(self) -> T:
        element: T = self._epoch.next() if self.num_workers else call(self.map_fn, next(self.source))
        return element

    def get_state(self) -> State:
        return self._epoch.state() if self.num_workers else {"source": self.source.state_dict()}

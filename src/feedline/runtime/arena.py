"""Reused memory for large arrays. Fresh pages cost more than filling them does."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

SMALLEST = 128 * 1024  # below this, malloc reuses memory by itself
_IDLE_TURNS = 64


@dataclass(eq=False)
class Segment:
    address: int
    size: int
    owner: object  # frees the memory when it is collected
    number: int = 0  # by which a worker and its loader both know it; 0 if they do not
    last_used: int = 0
    lease: Callable[[], Lease | None] = lambda: None  # the arena's current one, held weakly


class Lease:
    """The base of every array over a segment. It ends, and the segment may be reused, with the last view."""

    def __init__(self, segment: Segment, release: Callable[[], object]) -> None:
        self.segment, self._release = segment, release
        self.__array_interface__ = {
            "data": (segment.address, False),
            "shape": (segment.size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self._release()


def private_segment(size: int) -> Segment:
    memory = np.empty(size + 64, np.uint8)
    return Segment(memory.ctypes.data + -memory.ctypes.data % 64, size, memory)


@cache
def widen_heap() -> None:
    """glibc hands memory back whenever more is free than twice the largest block that it has seen freed.

    Each task's samples would then fault in fresh pages. This is what freeing one large array does in any program.
    """
    np.empty(8 << 20, np.uint8)


class Arena:
    def __init__(
        self,
        spare_bytes: int,
        create: Callable[[int], Segment] = private_segment,
        on_drop: Callable[[Segment], object] = lambda segment: None,
    ) -> None:
        self._spare_bytes, self._create, self._on_drop = spare_bytes, create, on_drop
        self._returned: deque[Segment] = deque()  # leases end on any thread, even inside the lock
        self._spare: list[Segment] = []  # oldest first
        self._turn = 0
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < SMALLEST:
            return np.empty(shape, dtype)
        step = 1 << (size.bit_length() - 3)  # four sizes to each doubling, so that near sizes share segments
        with self._lock:
            segment = self._take(-(-size // step) * step)
        lease = Lease(segment, lambda: self._returned.append(segment))
        segment.lease = weakref.ref(lease)
        return np.asarray(lease)[:size].view(dtype).reshape(shape)

    def close(self) -> None:
        """Frees what is spare. Arrays still in use keep their own segment only, and free it when they go."""
        with self._lock:
            self._returned, self._spare = deque(maxlen=0), []

    def age(self) -> None:
        """For a task that is done elsewhere: spare memory is freed once work has moved away."""
        with self._lock:
            self._turn += _IDLE_TURNS // 8
            self._collect()
            self._drop(0)

    def _take(self, size: int) -> Segment:
        self._collect()
        fit = next((segment for segment in reversed(self._spare) if segment.size == size), None)
        if fit:
            self._spare.remove(fit)
        self._drop(0 if fit else sum(segment.size for segment in self._spare) - self._spare_bytes)
        return fit or self._create(size)

    def _collect(self) -> None:
        self._turn += 1
        while self._returned:
            self._spare.append(self._returned.popleft())
            self._spare[-1].last_used = self._turn

    def _drop(self, excess: int) -> None:
        """Frees `excess` bytes, and whatever has long been idle."""
        spare = self._spare
        while spare and (excess > 0 or spare[0].last_used < self._turn - _IDLE_TURNS):
            excess -= spare[0].size
            self._on_drop(spare.pop(0))

"""Large arrays stay in the worker's shared memory. It lends them, and the loader says when its last view is gone."""

import itertools
import os
import pickle
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.runtime.arena import SMALLEST, Arena, Lease, Segment
from feedline.runtime.channel import Channel
from feedline.runtime.pickling import BufferCallback
from feedline.runtime.shared import live_mappings, map_memory, new_memory

type Loan = tuple[int, int, int, int]  # token, segment, offset and size

_MOST_MAPPINGS = 20_000  # Linux allows a process 65,530


class Lender:
    """The worker's side. What is built in `arena` travels without a copy."""

    def __init__(self, channel: Channel, spare_bytes: int) -> None:
        self._channel = channel
        self._numbers = itertools.count(1)
        self._lent: dict[int, Lease] = {}
        self._segments: dict[int, Segment] = {}  # by address
        self._starts = [0]
        self.arena = Arena(spare_bytes, self._share, self._drop) if channel.shares_memory else Arena(spare_bytes)

    def take_back(self, tokens: list[int]) -> None:
        for token in tokens:
            del self._lent[token]

    def pack(self, values: Any, dump: Callable[[Any, BufferCallback | None], bytes]) -> tuple[bytes, list[Loan]]:
        """Pickles `values` without their large arrays."""
        large: list[memoryview] = []

        def travels_inline(buffer: pickle.PickleBuffer) -> bool:
            memory = buffer.raw()
            if memory.nbytes < SMALLEST // 4:
                return True
            large.append(memory)
            return False

        data = dump(values, travels_inline if self._channel.shares_memory else None)
        return data, self._lend(large) if large else []

    def _lend(self, large: list[memoryview]) -> list[Loan]:
        arrays = [np.frombuffer(memory, np.uint8) for memory in large]
        leases = [self._lease_behind(array) for array in arrays]
        strangers = [at for at, lease in enumerate(leases) if lease is None]
        if strangers:  # built by the user's code in its own memory: one copy brings them all into a segment
            starts = list(itertools.accumulate((-(-len(arrays[at]) // 64) * 64 for at in strangers), initial=0))
            block = self.arena.empty((max(starts[-1], SMALLEST),), np.uint8)
            for at, start in zip(strangers, starts, strict=False):
                block[start : start + len(arrays[at])] = arrays[at]
                arrays[at], leases[at] = block[start : start + len(arrays[at])], self._lease_behind(block)
        tokens = {lease: next(self._numbers) for lease in leases if lease}
        self._lent.update({token: lease for lease, token in tokens.items()})
        return [
            (tokens[lease], lease.segment.number, array.ctypes.data - lease.segment.address, len(array))
            for lease, array in zip(filter(None, leases), arrays, strict=True)
        ]

    def _lease_behind(self, array: NDArray[Any]) -> Lease | None:
        """By address, since a tensor does not tell which array it was made from."""
        address = array.ctypes.data
        start = self._starts[bisect_right(self._starts, address) - 1]
        segment = self._segments.get(start)
        return segment.lease() if segment and address < start + segment.size else None

    def _drop(self, segment: Segment) -> None:
        self._starts.remove(segment.address)
        del self._segments[segment.address]
        self._channel.send("drop", segment.number)

    def _share(self, size: int) -> Segment:
        descriptor = new_memory(size)
        try:
            segment = map_memory(descriptor, size)
            segment.number = next(self._numbers)
            self._channel.send("segment", segment.number, size, descriptor=descriptor)
        finally:
            os.close(descriptor)
        self._segments[segment.address] = segment
        insort(self._starts, segment.address)
        return segment


class Borrower:
    """The loader's side, for one life of a worker."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._segments: dict[int, Segment] = {}
        self._released: deque[int] = deque()

    def receive(self) -> tuple[tuple[Any, ...], bytes]:
        """The next message that is not about memory."""
        while True:
            header, body = self.channel.receive()
            if header[0] == "segment":
                self._segments[header[1]] = self.channel.receive_memory(header[2])
            elif header[0] == "drop":
                del self._segments[header[1]]
            else:
                return header, body

    def released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def load(self, data: bytes, loans: list[Loan]) -> Any:
        if not loans:
            return pickle.loads(data)
        segments = {token: self._segments[number] for token, number, _, _ in loans}
        whole = {
            token: np.asarray(Lease(segment, partial(self._released.append, token)))
            for token, segment in segments.items()
        }
        views = [whole[token][offset : offset + size] for token, _, offset, size in loans]
        crowded = len(live_mappings) >= _MOST_MAPPINGS
        return pickle.loads(data, buffers=[view.copy() for view in views] if crowded else views)

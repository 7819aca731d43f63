"""Copies batches to a GPU from pinned, reused buffers, while the GPU computes."""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from feedline.extras import require
from feedline.runtime.arena import SMALLEST, Arena, Segment
from feedline.runtime.leaves import map_leaves
from feedline.stages.values import is_tensor

MOST_COPIES = 3  # under way at once: nothing else holds back a loop that never waits for the GPU
_ALIGNMENT = 64
_SPARE_BYTES = 256 << 20


class Event(Protocol):
    """The end of a copy."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Link(Protocol):
    """All that `Staging` asks of a device."""

    device: Any

    def pin(self, size: int) -> Segment: ...

    def copy(self, tensors: list[Any]) -> tuple[list[Any], Event]:
        """Returns at once. Until the event, `tensors` are being read and their copies are not ready."""

    def hand_over(self, copies: list[Any], end: Event) -> None:
        """Makes the copies safe for the work that this thread queues from now on."""


@dataclass(frozen=True)
class Sent:
    batch: Any
    copies: list[Any]
    end: Event


class Staging:
    """Gives each batch one pinned buffer, and holds it until the copy from it has ended."""

    def __init__(self, link: Link) -> None:
        self._torch, self._link = require("torch", "torch"), link
        self._arena = Arena(_SPARE_BYTES, link.pin)
        self._under_way: deque[tuple[Event, Any]] = deque()  # a buffer returns to the arena when it leaves this

    def send(self, batch: Any) -> Sent:
        tensors: list[Any] = []
        map_leaves(lambda leaf, path: tensors.append(leaf) if self._is_plain(leaf) else None, batch)
        self._release(keep=MOST_COPIES - 1)
        *starts, size = accumulate((-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in tensors), initial=0)
        buffer = self._torch.from_numpy(self._arena.empty((max(size, SMALLEST),), np.uint8))
        copies, end = self._link.copy([self._stage(t, buffer[at:]) for t, at in zip(tensors, starts, strict=True)])
        self._under_way.append((end, buffer))
        rest = iter(copies)
        return Sent(map_leaves(lambda leaf, path: next(rest) if self._is_plain(leaf) else leaf, batch), copies, end)

    def claim(self, sent: Sent) -> Any:
        self._link.hand_over(sent.copies, sent.end)
        return moved(self._link.device, sent.batch)  # for the tensors that are not plain

    def finish(self) -> None:
        self._release(keep=0)
        self._arena.close()

    def _release(self, keep: int) -> None:
        while self._under_way and (len(self._under_way) > keep or self._under_way[0][0].query()):
            self._under_way[0][0].synchronize()
            self._under_way.popleft()

    def _is_plain(self, leaf: Any) -> bool:
        """Whether it is no more than numbers in host memory."""
        if type(leaf) is not self._torch.Tensor or leaf.layout != self._torch.strided:
            return False
        return bool(leaf.is_cpu and not (leaf.requires_grad or leaf.is_quantized or leaf.is_nested))

    def _stage(self, tensor: Any, room: Any) -> Any:
        strides = self._torch.empty_like(tensor, device="meta").stride()  # channels-last stays so, as under `.to`
        return room[: tensor.nbytes].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)


class CudaLink:
    def __init__(self, device: Any) -> None:
        self._torch, self.device, self._stream = require("torch", "torch"), device, _side_stream(device)

    def pin(self, size: int) -> Segment:
        with self._torch.cuda.device(self.device):  # or a new thread would open a context on the first GPU
            memory = self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return Segment(memory.data_ptr(), size, memory)

    def copy(self, tensors: list[Any]) -> tuple[list[Any], Event]:
        cuda = self._torch.cuda
        with cuda.device(self.device), cuda.stream(self._stream):
            try:
                copies = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
            except BaseException:
                self._stream.synchronize()  # earlier tensors are still being read
                raise
            return copies, self._stream.record_event(cuda.Event(blocking=True))  # waiting on it does not spin

    def hand_over(self, copies: list[Any], end: Event) -> None:
        stream = self._torch.cuda.current_stream(self.device)
        stream.wait_event(end)
        for tensor in copies:
            # Else a dropped batch's memory would take the next copy while queued kernels have yet to read it.
            tensor.record_stream(stream)


@cache
def _side_stream(device: Any) -> Any:
    """One for each GPU, because torch keeps freed memory for the stream that it was taken on."""
    return require("torch", "torch").cuda.Stream(device)


def moved(device: Any, batch: Any) -> Any:
    return map_leaves(lambda leaf, path: leaf.to(device) if is_tensor(leaf) else leaf, batch)

"""Reading a file from front to back through one reused buffer."""

import mmap
import os
from contextlib import ExitStack

from feedline.errors import StorageError
from feedline.storage.compression import decompressed
from feedline.storage.paths import File

_SALVAGE_STEP = 512
_AHEAD_BYTES = 1 << 22


class Window:
    """Bytes `start` to `end` of a file, decompressed, at the front of `buffer`. It only moves forward."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.start = self.end = self._fetch_at = 0
        # Unlike a bytearray, anonymous memory gives `bytes` when sliced, with a single copy.
        self.buffer = mmap.mmap(-1, 1, access=mmap.ACCESS_COPY)
        self._fault: Exception | None = None
        self._opened = ExitStack()
        self._open()

    def close(self) -> None:
        self._opened.close()

    def move(self, start: int, size: int) -> int:
        """Holds `size` bytes from `start` on, or all that are left. Returns how many it holds."""
        kept = self.buffer[start - self.start : self.end - self.start] if start < self.end else b""
        if len(self.buffer) < size:
            self.buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.buffer[: len(kept)] = kept
        held = len(kept) + self._fill(memoryview(self.buffer)[len(kept) : size], start + len(kept))
        if start <= self.end:  # not when skipping from header to header
            self._fetch_ahead()
        self.start, self.end = start, start + held
        return held

    def take(self, start: int, size: int) -> bytes:
        """Reads a range that begins in the window and runs past it. Short if the data ends first."""
        head = self.buffer[start - self.start : self.end - self.start]
        rest = memoryview(bytearray(size - len(head)))
        count = self._fill(rest, self.end)
        self.start = self.end = self.end + count
        return head + rest[:count]

    def check_end(self) -> None:
        """Raises if the data ended because of a fault. Until then, the bytes before the fault can be used."""
        if self._fault is not None:
            raise StorageError(
                f"{self.file.path} cannot be read beyond byte {self.end} of its contents: {self._fault}. "
                "Copy or write the file again."
            ) from self._fault

    def _fetch_ahead(self) -> None:
        """Has the system read on while this is parsed, which matters on slow disks and network file systems."""
        if self.file.is_local and hasattr(os, "posix_fadvise") and (at := self._stored.tell()) >= self._fetch_at:
            os.posix_fadvise(self._stored.fileno(), at, 2 * _AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
            self._fetch_at = at + _AHEAD_BYTES

    def _open(self) -> None:
        self.close()
        with ExitStack() as stack:
            self._stored = stack.enter_context(self.file.open(sequential=True))
            self._source = stack.enter_context(decompressed(self.file.name, self._stored))
            self._opened = stack.pop_all()

    def _fill(self, target: memoryview, position: int) -> int:
        if self._fault is not None:
            return 0
        try:
            if position != self.end:
                self._source.seek(position)
            count: int = self._source.readinto(target)
        except StorageError:  # The storage failed, not the data, and has been tried again already.
            raise
        except Exception:  # Each codec has error types of its own.
            count = self._salvage(target, position)
        self.file.check_unchanged()
        return count

    def _salvage(self, target: memoryview, position: int) -> int:
        """A read that fails drops its good bytes too, so this repeats it in small steps."""
        count = 0
        try:
            self._open()
            self._source.seek(position)
            while step := self._source.read1(min(_SALVAGE_STEP, len(target) - count)):
                target[count : count + len(step)] = step
                count += len(step)
        except Exception as error:
            self._fault = error
        return count

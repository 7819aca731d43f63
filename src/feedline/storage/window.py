"""Reading a file from front to back through one reused buffer."""

import mmap

from feedline.errors import StorageError
from feedline.storage.compression import opener
from feedline.storage.paths import File

_SALVAGE_STEP = 512


class Window:
    """Bytes `start` to `end` of a file, decompressed, at the front of `buffer`. It only moves forward."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.start = self.end = 0
        # Unlike a bytearray, anonymous memory gives `bytes` when sliced, with a single copy.
        self.buffer = mmap.mmap(-1, 1, access=mmap.ACCESS_COPY)
        self._open = opener(file.name)
        self._fault: Exception | None = None
        try:
            self._source = self._open(file.path, "rb")
        except OSError as error:
            raise file.unreadable(error) from error

    def close(self) -> None:
        self._source.close()

    def move(self, start: int, size: int) -> int:
        """Holds `size` bytes from `start` on, or all that are left. Returns how many it holds."""
        kept = self.buffer[start - self.start : self.end - self.start] if start < self.end else b""
        if len(self.buffer) < size:
            self.buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.buffer[: len(kept)] = kept
        held = len(kept) + self._fill(memoryview(self.buffer)[len(kept) : size], start + len(kept))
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

    def _fill(self, target: memoryview, position: int) -> int:
        if self._fault is not None:
            return 0
        try:
            if position != self.end:
                self._source.seek(position)
            count: int = self._source.readinto(target)
        except Exception:  # Each codec has error types of its own.
            count = self._salvage(target, position)
        self.file.check_unchanged()
        return count

    def _salvage(self, target: memoryview, position: int) -> int:
        """A read that fails drops its good bytes too, so this repeats it in small steps."""
        count = 0
        try:
            self._source.close()
            self._source = self._open(self.file.path, "rb")
            self._source.seek(position)
            while step := self._source.read1(min(_SALVAGE_STEP, len(target) - count)):
                target[count : count + len(step)] = step
                count += len(step)
        except Exception as error:
            self._fault = error
        return count

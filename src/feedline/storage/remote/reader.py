"""A seekable file over ranged requests, which fetches ahead once it is read in order."""

import io
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

PIECE_BYTES = 1 << 22
LEAST_BYTES = 1 << 16
# Enough to hide 50 ms at 600 MB/s. Files that are read side by side share the larger amount.
_AHEAD_BYTES, _SHARED_AHEAD_BYTES = 1 << 25, 1 << 27

_open_readers: set[int] = set()


class Reader(io.RawIOBase):
    def __init__(self, size: int, request: Callable[[int, int], Future[bytes]], sequential: bool) -> None:
        self._size, self._request = size, request
        self._position = 0
        self._pieces: deque[tuple[int, int, Future[bytes]]] = deque()  # adjacent ranges: start, end, bytes
        self._streak = _AHEAD_BYTES if sequential else 0  # bytes read since the last jump
        _open_readers.add(id(self))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("A seek went before the start of the file.")
        if self._pieces and not self._pieces[0][0] <= position <= self._pieces[-1][1]:
            self._forget()
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        first, last = self._position, min(self._position + len(target), self._size)
        while self._position < last:
            self._top_up(last)
            start, end, piece = self._pieces[0]
            end = min(end, last)
            data = memoryview(piece.result())[self._position - start : end - start]
            target[self._position - first : end - first] = data
            self._position = end
        self._streak += self._position - first
        return self._position - first

    def close(self) -> None:
        self._forget()
        _open_readers.discard(id(self))
        super().close()

    def _top_up(self, needed: int) -> None:
        """Leaves the piece that holds the position at the front."""
        while self._pieces and self._pieces[0][1] <= self._position:
            self._pieces.popleft()[2].cancel()
        share = max(min(_AHEAD_BYTES, _SHARED_AHEAD_BYTES // len(_open_readers)), PIECE_BYTES)
        # No more is fetched on a guess than was read since the last jump, so little is fetched in vain.
        goal = min(needed + self._streak, self._position + share, self._size)
        start = self._pieces[-1][1] if self._pieces else self._position
        while start < goal:
            end = min(start + min(max(needed - start, self._streak) + LEAST_BYTES, PIECE_BYTES), self._size)
            self._pieces.append((start, end, self._request(start, end)))
            start = end

    def _forget(self) -> None:
        self._streak = 0
        while self._pieces:
            self._pieces.pop()[2].cancel()

"""Messages between a loader and one worker: two pipes, and on Linux a socket that carries descriptors."""

import os
import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import IO, Any

from feedline.runtime.arena import Segment
from feedline.runtime.shared import map_memory

HELLO = b"feedline worker\n"
_SIZES = struct.Struct("<QQ")


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], courier: socket.socket | None) -> None:
        self._incoming, self._outgoing, self._courier = incoming, outgoing, courier
        self._sending = threading.Lock()

    @property
    def shares_memory(self) -> bool:
        return self._courier is not None

    def send(self, *header: Any, body: bytes = b"", descriptor: int | None = None) -> None:
        """The header holds plain values. The body is left for the receiver to load, as that may fail."""
        packed = pickle.dumps(header)
        with self._sending:
            if descriptor is not None and self._courier:
                socket.send_fds(self._courier, [b"."], [descriptor])
            self._outgoing.write(_SIZES.pack(len(packed), len(body)) + packed)
            self._outgoing.write(body)
            self._outgoing.flush()

    def receive(self) -> tuple[tuple[Any, ...], bytes]:
        header_size, body_size = _SIZES.unpack(self._read(_SIZES.size))
        return pickle.loads(self._read(header_size)), self._read(body_size)

    def receive_memory(self, size: int, copy_on_write: bool = False) -> Segment:
        """Maps the memory that came with the last message, and keeps no descriptor."""
        assert self._courier
        _, descriptors, _, _ = socket.recv_fds(self._courier, 1, 1)
        if not descriptors:
            raise OSError("Too many open files to receive shared memory. Close some, or raise `ulimit -n`.")
        try:
            return map_memory(descriptors[0], size, copy_on_write)
        finally:
            os.close(descriptors[0])

    def abandon(self) -> None:
        with suppress(OSError):  # a message to a dead process may be half written
            self._outgoing.close()

    def close(self) -> None:
        self.abandon()
        self._incoming.close()
        if self._courier:
            self._courier.close()

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data

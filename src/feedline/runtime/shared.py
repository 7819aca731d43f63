"""Unnamed shared memory on Linux. The kernel frees it with its last user, however that one ends."""

import ctypes
import mmap
import os
from functools import cache
from typing import Any, ClassVar

from feedline.runtime.arena import Segment


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class Mapping:
    """Through libc, because `mmap.mmap` keeps a descriptor open and users may keep thousands of batches."""

    live: ClassVar[set[int]] = set()

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size, self._unmap = address, size, _libc().munmap
        self.live.add(address)

    def __del__(self) -> None:
        self.live.discard(self._address)
        self._unmap(self._address, self._size)


def new_memory(size: int) -> int:
    """A descriptor for `size` bytes that do not count against /dev/shm."""
    close_on_exec = 1
    # Through libc, because conda's Python is built without os.memfd_create.
    descriptor: int = _libc().memfd_create(b"feedline", close_on_exec)
    if descriptor < 0:
        raise _failure("make", size)
    os.ftruncate(descriptor, size)
    return descriptor


def map_memory(descriptor: int, size: int, copy_on_write: bool = False) -> Segment:
    sharing = mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise _failure("map", size)
    return Segment(address, size, Mapping(address, size))


def _failure(verb: str, size: int) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"Cannot {verb} {size} bytes of shared memory: {os.strerror(code)}")


def die_with_parent() -> None:
    """Has the kernel kill this process when the thread that started it ends, even in the middle of C code."""
    set_parent_death_signal, sigkill = 1, 9
    _libc().prctl(set_parent_death_signal, ctypes.c_ulong(sigkill))


def keep_freed_memory() -> None:
    """By default glibc hands freed memory back at once, and each large sample then faults in fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(_libc(), "mallopt", None):  # musl has none
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)

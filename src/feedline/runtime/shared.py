"""Unnamed shared memory on Linux. The kernel frees it with its last user, however that one ends."""

import ctypes
import mmap
import os
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np

from feedline.runtime.arena import Segment


@cache
def _libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


live_mappings: WeakSet[mmap.mmap] = WeakSet()


def new_memory(size: int) -> int:
    """A descriptor for `size` bytes that do not count against /dev/shm."""
    close_on_exec = 1
    # Through libc, because conda's Python is built without os.memfd_create.
    descriptor: int = _libc().memfd_create(b"feedline", close_on_exec)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot make {size} bytes of shared memory: {os.strerror(code)}")
    os.ftruncate(descriptor, size)
    return descriptor


def map_memory(descriptor: int, size: int, copy_on_write: bool = False) -> Segment:
    """The mapping keeps no descriptor, because users may keep thousands of batches."""
    mapping = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED, trackfd=False)
    live_mappings.add(mapping)
    return Segment(np.frombuffer(mapping, np.uint8).ctypes.data, size, mapping)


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

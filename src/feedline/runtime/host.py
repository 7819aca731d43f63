"""What this machine offers. All that differs between platforms is decided here."""

import os
import sys

_MOST_WORKERS = 32


def is_tuned() -> bool:
    """Linux has unnamed shared memory. FEEDLINE_PORTABLE=1 forces the path that macOS and Windows take."""
    return sys.platform == "linux" and os.environ.get("FEEDLINE_PORTABLE") != "1"


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def default_workers() -> int:
    """This rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if is_tuned() else os.cpu_count() or 1
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS))

"""What this machine offers. All that differs between platforms is decided here."""

import multiprocessing
import os
import sys

_MOST_WORKERS = 32


def is_tuned() -> bool:
    """Linux has unnamed shared memory. FEEDLINE_PORTABLE=1 forces the path that macOS and Windows take."""
    return sys.platform == "linux" and os.environ.get("FEEDLINE_PORTABLE") != "1"


def has_gil() -> bool:
    return sys._is_gil_enabled()


def start_method() -> str:
    """For torch's and torchdata's interfaces, whose users' datasets often work only under a fork.

    Python's default, forkserver, cannot be told from a choice of it: making any lock fixes the default in place.
    """
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "fork" if method == "forkserver" and sys.platform == "linux" else method


def default_workers() -> int:
    """This rank's share of the cores that the process may use."""
    cores = os.process_cpu_count() or 1
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS))

"""Each run is forked from a process that has done only its imports.

So every run pays for what a loader does on first use, and none for importing torch.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
import torchvision  # noqa: F401  (or the workers of one case would spend their time importing it)

import feedline.torch
from benchmarks.contest import require
from benchmarks.parity.cases import TIMED, WEIGHED, Case

LOADERS = (feedline.torch.DataLoader, torch.utils.data.DataLoader)
READINGS = 10
PAUSE_SECONDS = 0.05  # before each reading: a slow consumer, with full queues, is the worst case


def forked(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def plain(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {name: plain(member) for name, member in value.items()}
    return (type(value), *map(plain, value)) if isinstance(value, list | tuple) else value


def two_epochs(loader_class: type, case: Case) -> tuple[float, object]:
    """The seconds taken, and enough of the result to tell whether both loaders did the same."""
    torch.manual_seed(0)
    dataset, count, last = case.dataset(), 0, None
    start = time.perf_counter()
    loader = loader_class(dataset, **case.options)
    for _ in range(2):
        for batch in loader:
            count, last = count + 1, batch
    seconds = time.perf_counter() - start
    return seconds, (count, plain(last) if case.options.get("in_order", True) else None)


def times(runs: int) -> list[tuple[str, float, float]]:
    results = []
    for case in TIMED:
        seconds, outcomes = zip(*(forked(two_epochs, kind, case) for kind in LOADERS * runs), strict=True)
        require(all(outcome == outcomes[0] for outcome in outcomes), f"{case.title}: not torch's batches")
        results.append((case.title, statistics.median(seconds[::2]), statistics.median(seconds[1::2])))
    return results


def own_memory(process) -> int:
    """Without batches in shared memory. Those are counted for the whole machine, as torch's workers unmap theirs."""
    maps = [part for part in process.memory_maps() if not part.path.startswith(("/memfd:", "/dev/shm/"))]
    return sum(part.private_clean + part.private_dirty for part in maps)


def workers_peak(loader_class: type, case: Case) -> int:
    # Persistent, so that the workers are still there for the last reading.
    loader = loader_class(case.dataset(), num_workers=2, persistent_workers=True, **case.options)
    readings, shared_before = [], psutil.virtual_memory().shared
    for seen, _ in enumerate(loader, start=1):
        if seen * READINGS >= (len(readings) + 1) * len(loader):
            time.sleep(PAUSE_SECONDS)
            own = sum(map(own_memory, psutil.Process().children(recursive=True)))
            readings.append(own + psutil.virtual_memory().shared - shared_before)
    return max(readings)


def memories() -> list[tuple[str, float, float]]:
    return [(case.title, *(forked(workers_peak, kind, case) for kind in LOADERS)) for case in WEIGHED]

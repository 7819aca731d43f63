"""Is memory flat over an epoch, and the same at ten times the data? Linux only."""

import contextlib
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.contest import Build, in_loader, require
from benchmarks.corpus import PHOTO_SHARDS, TEXT_SHARDS, shards
from benchmarks.isolation import isolated
from benchmarks.report import table
from benchmarks.rows import archives, photos

READINGS = 40
PAUSE_SECONDS = 0.05  # before each reading: a slow consumer, with full queues, is the worst case
ALLOWED_GROWTH = 0.25  # of the peak at 1x; a batch of photos more or less in flight is already an eighth


@dataclass(frozen=True)
class Job:
    title: str
    folder: str
    dataset: Build


@dataclass(frozen=True)
class Usage:
    """Bytes in use at evenly spaced points of one epoch."""

    readings: list[int]

    @property
    def peak(self) -> int:
        return max(self.readings)

    @property
    def trend(self) -> float:
        """From the second quarter, when buffers have filled, to the last."""
        quarter = len(self.readings) // 4
        early, late = self.readings[quarter : 2 * quarter], self.readings[-quarter:]
        return statistics.median(late) - statistics.median(early)


JOBS = (
    Job("Photos, as in row 1", PHOTO_SHARDS, photos.training),
    Job("Tar, indexed and shuffled", TEXT_SHARDS, archives.shuffled),
    Job("Tar, streamed", TEXT_SHARDS, partial(archives.streamed, suffix=".tar")),
)


def tree_bytes() -> int:
    """Anonymous and shared memory of this process and its descendants, each page counted once.

    Mapped files are left out: they are page cache, which the kernel takes back when it needs to.
    """
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                    total += int(line.split()[1]) * 1024
    return total


def multiply(corpus: Path, folder: str, times: int, into: Path) -> None:
    (into / folder).mkdir()
    for copy in range(times):
        for shard in shards(corpus, folder):
            link = into / folder / f"{copy}-{shard.name}"
            try:
                link.hardlink_to(shard)  # unlike a symbolic link, it is sure to get an index of its own
            except OSError:
                link.symlink_to(shard)


def watch_epoch(job: Job, corpus: Path, items: int) -> Usage:
    os.environ["XDG_CACHE_HOME"] = str(corpus / "cache")  # these indexes are of no use afterwards
    readings: list[int] = []
    seen = 0
    for seen, _ in enumerate(in_loader(job.dataset, corpus), start=1):
        if seen * READINGS > len(readings) * items:
            time.sleep(PAUSE_SECONDS)
            readings.append(tree_bytes())
    require(abs(seen - items) <= 10, f"an epoch had {seen} items, not about {items}")
    return Usage(readings)


def count_items(job: Job, corpus: Path) -> int:
    return sum(1 for _ in in_loader(job.dataset, corpus))


def usage(job: Job, corpus: Path, items: int, times: int) -> Usage:
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
        multiply(corpus, job.folder, times, Path(folder))
        return isolated(watch_epoch, job, Path(folder), items * times)


def is_flat(small: Usage, large: Usage) -> bool:
    return max(large.peak - small.peak, large.trend) <= ALLOWED_GROWTH * small.peak


def report(corpus: Path) -> str:
    lines = []
    for job in JOBS:
        items = isolated(count_items, job, corpus)
        small, large = usage(job, corpus, items, times=1), usage(job, corpus, items, times=10)
        peaks = [f"{used.peak / 1e6:.0f} MB" for used in (small, large)]
        trends = [f"{round(used.trend / 1e6):+} MB" for used in (small, large)]
        lines.append([job.title, *peaks, *trends, "flat" if is_flat(small, large) else "grows"])
    return table(["Job", "Peak at 1x", "Peak at 10x", "Trend at 1x", "Trend at 10x", "Result"], lines)

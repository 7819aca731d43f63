"""Samples a second in the steady state. Every run is checked, then warmed up, then timed."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.contest import Contender, Effort, require
from benchmarks.isolation import isolated

PARTIAL_CHECK_SECONDS = 0.3
WARM_UP_SHARE = 0.3  # of the timed part


@dataclass(frozen=True)
class Truth:
    """What an epoch holds, found without any contender.

    `check` gets the items of an epoch, or the first of them, and raises `WrongResult` on a bad one.
    It need not look for missing samples: the count of each finished epoch is compared with `samples`.
    """

    samples: int
    check: Callable[[Iterator[Any]], None]


@dataclass(frozen=True)
class Throughput:
    truth: Callable[[Path], Truth]
    size: Callable[[Any], int] | None = None  # samples in an item; None when items are single samples
    stride: int = 1  # items between looks at the clock, so that looking costs nothing

    def measure(self, contender: Contender, corpus: Path, effort: Effort) -> float:
        return isolated(self.run, contender, corpus, effort, find_truth(self.truth, corpus))

    def show(self, score: float) -> str:
        score = float(f"{score:.3g}")
        if score >= 1e6:
            return f"{score / 1e6:g}M/s"
        return f"{score / 1e3:g}k/s" if score >= 1e4 else f"{score:,g}/s"

    def run(self, contender: Contender, corpus: Path, effort: Effort, truth: Truth) -> float:
        pipeline = contender.build(corpus)
        first_epoch = one_pass(pipeline)
        seconds = math.inf if effort.check_whole_epoch else PARTIAL_CHECK_SECONDS
        checked = self.check(first_epoch, truth, seconds)
        steps = self.steps(pipeline, first_epoch, checked, truth.samples)
        # Warming up also drains what was prefetched while the check held things up.
        short_epochs = warm_up(steps, effort.seconds * WARM_UP_SHARE)
        return rate(steps, effort.seconds, whole_epochs=short_epochs)

    def count(self, items: Iterable[Any]) -> int:
        return sum(map(self.size, items)) if self.size else sum(1 for _ in items)

    def check(self, epoch: Iterator[Any], truth: Truth, seconds: float) -> int:
        """Checks what comes within `seconds` of the first item, and returns the number of samples."""
        samples = 0

        def items() -> Iterator[Any]:
            nonlocal samples
            deadline = None
            for item in epoch:
                samples += self.count([item])
                deadline = deadline or perf_counter() + seconds
                yield item
                if perf_counter() > deadline:
                    return

        truth.check(items())
        return samples

    def steps(self, pipeline: Iterable[Any], epoch: Iterator[Any], done: int, expected: int) -> Iterator[int]:
        """Consumes epochs for ever. Yields the samples in each stride, and 0 at the end of each epoch."""
        while True:
            while samples := self.count(islice(epoch, self.stride)):
                done += samples
                yield samples
            require(done == expected, f"an epoch had {done} samples, not {expected}")
            yield 0
            epoch, done = one_pass(pipeline), 0


def one_pass(pipeline: Iterable[Any]) -> Iterator[Any]:
    """Some loaders' iterators start over when `iter` is called on them; behind a chain none can."""
    return chain(pipeline)


@cache
def find_truth(truth: Callable[[Path], Truth], corpus: Path) -> Truth:
    return truth(corpus)


def warm_up(steps: Iterator[int], seconds: float) -> bool:
    """Returns whether epochs are short. If they are, it stops at the end of one."""
    deadline = perf_counter() + seconds
    ends = 0
    while True:
        at_end = next(steps) == 0
        ends += at_end
        short_epochs = ends >= 2  # the first may have been nearly over
        if perf_counter() > deadline and (at_end or not short_epochs):
            return short_epochs


def rate(steps: Iterator[int], seconds: float, whole_epochs: bool) -> float:
    start = perf_counter()
    total = 0
    while True:
        total += (samples := next(steps))
        elapsed = perf_counter() - start
        if total and elapsed > seconds and (samples == 0 or not whole_epochs):
            return total / elapsed

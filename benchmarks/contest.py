"""What a row of the table is made of."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Protocol

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Takes the corpus folder. Each pass over what it returns is one epoch.
Build = Callable[[Path], Iterable[Any]]


class WrongResult(Exception):
    """A contender did not deliver what the workload asks for, so its time does not count."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise WrongResult(complaint)


@dataclass(frozen=True)
class Contender:
    """One library at one choice of settings. `build` is pickled, so it cannot be a lambda."""

    name: str
    build: Build
    settings: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.settings})" if self.settings else self.name


@dataclass(frozen=True)
class Effort:
    """How long a run is timed, and whether its check covers a whole epoch or only the start of one."""

    seconds: float
    check_whole_epoch: bool = False


class Workload(Protocol):
    def measure(self, contender: Contender, corpus: Path, effort: Effort) -> float:
        """Scores one checked run in a fresh process. Higher is better."""

    def show(self, score: float) -> str: ...


@dataclass(frozen=True)
class Line:
    """One way to run feedline, and the ratio to the fastest peer that it should reach."""

    contender: Contender
    target: float | None = None


@dataclass(frozen=True)
class Row:
    number: int | str  # or a name
    title: str
    workload: Workload
    lines: tuple[Line, ...]
    peers: tuple[Contender, ...]
    appendix: Callable[[Path], str] | None = None  # Markdown on what the row measures besides speed


@dataclass(frozen=True)
class Epochs:
    """Makes a generator function iterable any number of times."""

    one_epoch: Callable[[], Iterable[Any]]

    def __iter__(self):
        return iter(self.one_epoch())


def grid(name: str, build: Callable[..., Iterable[Any]], **choices: Iterable[Any]) -> tuple[Contender, ...]:
    """A contender for each combination of `choices`, which reach `build` as keyword arguments."""
    combinations = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return tuple(
        Contender(name, partial(build, **settings), ", ".join(f"{k}={v}" for k, v in settings.items()))
        for settings in combinations
    )


def in_loader(dataset: Build, corpus: Path, **options: Any) -> Iterable[Any]:
    import feedline as fl

    return fl.Loader(dataset(corpus), **options)


def loader_line(dataset: Build, target: float | None = None, label: str = "") -> Line:
    """`dataset` through `fl.Loader` with default settings."""
    return Line(Contender("`fl.Loader`", partial(in_loader, dataset), label), target)


def inline_line(dataset: Build, label: str = "") -> Line:
    """`dataset` in the calling thread. It is there for comparison and has no target."""
    return Line(Contender("`iter`", dataset, label))

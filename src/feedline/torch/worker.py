"""What a worker does: it is set up as torch's are, and reports its state with each batch."""

import copy
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings
from torch.utils.data._utils import worker as stock

from feedline.runtime.pinned import Raised
from feedline.stages.chunks import Allocate
from feedline.stages.generators import GlobalGenerators, Watch
from feedline.stages.iterate import is_stateful
from feedline.torch import collate
from feedline.torch.fetching import Fetcher, Job, Mark, describe, in_place_of_stop, seed_pipes
from feedline.torch.reader import END

_local = threading.local()


@dataclass(frozen=True)
class Setup:
    job: Job
    workers: int
    base_seed: int
    worker_init_fn: Callable[[int], object] | None
    snapshot_every: int | None
    in_threads: bool
    world_size: int
    rank: int


@dataclass(frozen=True)
class Begin:
    """Starts an epoch. A new worker goes on from `mark`."""

    pipe_seed: int | None
    mark: Mark | None = None


@dataclass(frozen=True)
class Retry:
    """Batches on which a worker died. Each index is announced, so that a second death can be named."""

    batches: list[Any]


@dataclass(frozen=True)
class At:
    index: Any


@dataclass(frozen=True)
class Unsaved:
    """In place of a dataset's state. It is an error only if the loader's state is asked for."""

    reason: str


class Reply(NamedTuple):
    batches: list[Any]  # one, or none after an error or at the end of an iterable dataset
    failure: Raised | None
    ended: bool
    moved: GlobalGenerators | None
    own: bytes | Unsaved | None


class Worker:
    """Answers a list of batches of indices, or of as many Nones for an iterable dataset."""

    _fetcher: Fetcher

    def __init__(self, setup: Setup, number: int, allocate: Allocate, tell: Callable[[Any], None]) -> None:
        self._setup, self._number, self._allocate, self._tell = setup, number, allocate, tell
        self._count, self._is_over = 0, False

    def __call__(self, request: Any) -> Iterator[Any]:
        if type(request) is Begin:
            self._begin(request.pipe_seed, request.mark)
            return
        careful = type(request) is Retry
        for indices in request.batches if careful else request:
            if not self._is_over:
                # As a plain tuple, since pickle imports a class's module for each message.
                yield (*self._reply(indices, (lambda index: self._tell(At(index))) if careful else None),)

    def _begin(self, pipe_seed: int | None, mark: Mark | None) -> None:
        self._count, self._is_over = mark.count if mark else 0, False
        if mark is None:
            seed_pipes(self._fetcher.job.dataset, pipe_seed)
            return self._fetcher.begin()
        self._fetcher = Fetcher(self._set_up(pipe_seed), self._allocate)
        self._watch = None if self._setup.in_threads else Watch()
        snapshot, restores = mark.snapshot, not self._setup.in_threads
        own = snapshot.own and pickle.loads(snapshot.own)
        if restores:
            snapshot.generators.restore()
            if self._setup.worker_init_fn and self._fetcher.job.is_iterable and not mark.count:
                self._tell(GlobalGenerators.save())  # it may have seeded them from the clock, and a replay starts here
        self._fetcher.restore(snapshot.count, own)
        if snapshot.count and restores:
            snapshot.generators.restore()
        if self._fetcher.job.is_iterable:
            self._fetcher.replay(mark)
        if mark.count and restores:
            mark.generators.restore()

    def _set_up(self, pipe_seed: int | None) -> Job:
        setup, number, job = self._setup, self._number, self._setup.job
        seed = setup.base_seed + number
        if setup.in_threads:
            job = replace(job, dataset=_own_copy(job))
            _local.info = stock.WorkerInfo(id=number, num_workers=setup.workers, seed=seed, dataset=job.dataset)
        else:
            torch.set_num_threads(1)
            random.seed(seed)
            torch.manual_seed(seed)
            words = [number, setup.base_seed & 0xFFFFFFFF, setup.base_seed >> 32, 0]
            np.random.seed(np.random.SeedSequence(words).generate_state(4))
            vars(_local).clear()
            stock._worker_info = stock.WorkerInfo(id=number, num_workers=setup.workers, seed=seed, dataset=job.dataset)
            if job.collate_fn is not default_collate:
                collate.adopt(self._allocate)
        seed_pipes(job.dataset, pipe_seed)
        if isinstance(job.dataset, (IterDataPipe, MapDataPipe)):
            shard = number * setup.world_size + setup.rank
            graph_settings.apply_sharding(job.dataset, setup.workers * setup.world_size, shard)
        if setup.worker_init_fn:
            setup.worker_init_fn(number)
        return job

    def _reply(self, indices: Any, announce: Any) -> Reply:
        fetcher, at = self._fetcher, list[Any]()
        is_iterable, every = fetcher.job.is_iterable, self._setup.snapshot_every
        batch, failure = END, None
        try:
            batch = fetcher.read() if is_iterable else fetcher.fetch(indices, at, announce)
        except Exception as error:
            failure = Raised(in_place_of_stop(error))
            failure.error.add_note(f"In DataLoader worker {self._number}, at {describe(indices, at)}.")
        self._count += 1
        self._is_over = fetcher.reader.ended
        due = self._is_over or not is_iterable or (every and self._count % every == 0)
        own = self._own_state() if due and fetcher.reader.keeps_state else None
        return Reply(
            [] if batch is END else [batch], failure, self._is_over, self._watch.moved() if self._watch else None, own
        )

    def _own_state(self) -> bytes | Unsaved:
        try:
            return pickle.dumps(self._fetcher.reader.own_state())
        except Exception as error:
            return Unsaved(f"{type(error).__name__}: {error}")


def _own_copy(job: Job) -> Any:
    """A thread's copy of the dataset, which it may shard or advance as a process would its own."""
    dataset = job.dataset
    if isinstance(dataset, (IterDataPipe, MapDataPipe)):  # the wrapper around it would use pickle
        return type(dataset)(copy.deepcopy(dataset._datapipe))  # type: ignore[call-arg]
    if job.is_iterable or is_stateful(dataset):
        try:
            return copy.deepcopy(dataset)
        except TypeError:  # it holds a lock or an open file, which forked workers would share too
            pass
    return copy.copy(dataset)


def answer_worker_info_in_threads() -> None:
    """torch keeps one global for `get_worker_info`. Users have imported the function, so its code is swapped."""

    def get_worker_info() -> Any:
        return getattr(_local, "info", _worker_info)  # type: ignore[name-defined]  # noqa: F821

    vars(stock)["_local"] = _local
    stock.get_worker_info.__code__ = get_worker_info.__code__

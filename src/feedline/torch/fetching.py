"""Makes batches from a dataset, in the caller's thread or in a worker."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, default_collate, graph_settings

from feedline.errors import StateError, without_our_frames
from feedline.formats.hugging_face import as_iterable
from feedline.stages.chunks import Allocate
from feedline.stages.generators import GlobalGenerators
from feedline.torch.collate import quicker
from feedline.torch.fast import shortcut
from feedline.torch.reader import END, Moment, Reader


@dataclass(frozen=True)
class Job:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None  # for an iterable dataset
    drop_last: bool
    is_planned: bool  # indices come as arrays, and the dataset must see Python's integers

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


@dataclass(frozen=True)
class Snapshot:
    """A copy of a dataset after `count` batches of an epoch. At 0, it is before `iter(dataset)`."""

    count: int = 0
    generators: GlobalGenerators = field(default_factory=GlobalGenerators)
    own: Any = None


@dataclass(frozen=True)
class Mark:
    """Where one copy of a dataset stands. What lies between the snapshot and `count` is replayed."""

    count: int = 0
    ended: bool = False
    generators: GlobalGenerators = field(default_factory=GlobalGenerators)
    snapshot: Snapshot = field(default_factory=Snapshot)
    failed: tuple[int, ...] = ()  # batches since the snapshot that the caller went on without

    def renewed(self) -> Mark:
        """For the next epoch of the same copy."""
        return Mark(0, False, self.generators, replace(self.snapshot, count=0, generators=self.generators))


@dataclass(frozen=True)
class Copies:
    """Where each copy of the dataset stands. Their own states are values here, not pickles."""

    marks: list[Mark] = field(default_factory=list)
    turn: int = 0
    opening: Moment | None = None  # with no workers, before iter(dataset)
    first: Moment | None = None  # and before its first batch


def with_own(mark: Mark, convert: Any) -> Mark:
    own = mark.snapshot.own
    return replace(mark, snapshot=replace(mark.snapshot, own=convert(own))) if own else mark


def seed_pipes(dataset: Any, seed: int | None) -> None:
    if isinstance(dataset, IterDataPipe) and seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def in_place_of_stop(error: BaseException) -> BaseException:
    """A StopIteration from the user's code would end the caller's loop as if the epoch were over."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError("A dataset or a collate_fn raised StopIteration.")
    replacement.__cause__ = without_our_frames(error)
    return replacement


class Fetcher:
    def __init__(self, job: Job, allocate: Allocate) -> None:
        self.job, self._allocate = job, allocate
        self._collate = quicker(job.collate_fn, allocate)
        self.reader = Reader(as_iterable(job.dataset), job.batch_size, job.drop_last)
        self._whole_batch: Any = None

    def begin(self, carried: list[Any] | None = None) -> None:
        job = self.job
        if carried:
            self.reader.carry_over(carried)
        if job.is_iterable:
            self.reader.open()
        elif job.is_batched and job.collate_fn is default_collate:
            self._whole_batch = shortcut(job.dataset, self._allocate)

    def restore(self, count: int, own: list[Any] | None) -> None:
        if own and count and self.job.is_iterable:
            self.reader.reopen(own)
        else:
            self.begin(own)

    def replay(self, mark: Mark) -> None:
        """Collates too, since that may draw from the generators on which the dataset's order depends."""
        for number in range(mark.snapshot.count, mark.count):
            with suppress(Exception) if number in mark.failed else nullcontext():
                if self.read() is END:
                    raise StateError(f"The state is {mark.count} batches into a dataset that now has {number}.")

    def read(self) -> Any:
        samples = self.reader.read()
        return END if samples is END else self._collate(samples)

    def fetch(self, indices: Any, at: list[Any], one_by_one: Callable[[Any], None] | None = None) -> Any:
        """`at` is left holding the index that failed, if one did."""
        job, dataset = self.job, self.job.dataset
        if not job.is_batched:
            return self._collate(dataset[indices])
        if self._whole_batch and not one_by_one:
            array = indices if job.is_planned else _as_integers(indices)
            if array is not None:
                return self._whole_batch(array)
        if job.is_planned:
            indices = indices.tolist()
        if getitems := getattr(dataset, "__getitems__", None):
            return self._collate(getitems(indices))
        samples = []
        try:
            for index in indices:
                if one_by_one:
                    one_by_one(index)
                samples.append(dataset[index])
        except Exception:
            at.append(index)
            raise
        return self._collate(samples)


def _as_integers(indices: Any) -> Any:
    return np.array(indices, np.int64) if type(indices) is list and set(map(type, indices)) == {int} else None


def describe(indices: Any, at: list[Any]) -> str:
    if at:
        return f"index {at[0]!r}"
    if indices is None:
        return "the next batch of the dataset"
    text = repr(indices.tolist() if isinstance(indices, np.ndarray) else indices)
    return f"the batch of {text if len(text) < 200 else text[:200] + '...'}"

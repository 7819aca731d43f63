"""An epoch's batches of indices. Samplers are asked at the very moments at which torch would ask them."""

import copy
import logging
import zlib
from array import array
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data as stock

from feedline.errors import StateError
from feedline.stages.generators import GlobalGenerators, torch_state
from feedline.torch import sampler as ours
from feedline.torch.reader import END, Moment, Reader, parts_of, revisiting

_log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Bookmark:
    """How far a sampler was read, and which of those batches the caller has not had."""

    drawn: int = 0
    owed: dict[int, Any] = field(default_factory=dict)
    ended: bool = False
    opening: Moment | None = None  # before iter(sampler)
    first: Moment | None = None  # before its first batch
    digest: int | None = 0
    own: list[Any] | None = None


@dataclass(frozen=True)
class History:
    passes: int = 0  # before this one
    longest: int = 0


class Order:
    """Follows any sampler. A resume loads its state, or else replays its indices."""

    is_planned = False

    def __init__(self, index_sampler: Any) -> None:
        self._parts = parts_of(index_sampler)
        self._is_lazy = type(index_sampler) in (stock.BatchSampler, ours.BatchSampler)
        self.reader = Reader(index_sampler, None, False)
        if self._is_lazy:  # batched here, which gives access to the state of the iterator inside
            self.reader = Reader(index_sampler.sampler, index_sampler.batch_size, index_sampler.drop_last)
        self.drawn = 0
        self.owed: dict[int, Any] = {}
        self._again: deque[int] = deque()
        self._opening: Moment | None = None
        self._first: Moment | None = None
        self._digest = 0

    def open(self) -> None:
        if not self._is_lazy:
            self._opening = Moment.of(self._parts)
            self.reader.open()

    def draw(self) -> int | None:
        """The number of the next batch, which stays in `owed` until the caller removes it."""
        if self._again:
            return self._again.popleft()
        if (indices := self._read()) is END:
            return None
        self.owed[self.drawn] = indices
        self.drawn += 1
        return self.drawn - 1

    @property
    def under_way(self) -> int:
        return len(self.owed) - len(self._again)

    def keep_up(self, draws: int) -> None:
        """torch would by now have asked for this many batches."""

    def is_spent(self) -> bool:
        if self.owed or self.reader.ended:
            return not self.owed
        try:
            return 0 < len(self._parts[0]) == self.drawn
        except TypeError, NotImplementedError:
            return False

    def bookmark(self) -> Bookmark:
        own = copy.deepcopy(self.reader.own_state()) if self._first else None
        return Bookmark(self.drawn, dict(self.owed), self.reader.ended, self._opening, self._first, self._digest, own)

    def resume(self, mark: Bookmark, history: History) -> None:
        self._opening, self._first = mark.opening, mark.first
        with revisiting(self._parts) as go_to:
            if mark.own and mark.ended:
                self.reader.carry_over(copy.deepcopy(mark.own))
            elif mark.own:
                go_to(mark.opening or mark.first or Moment())
                self.reader.reopen(copy.deepcopy(mark.own))
            elif mark.first:
                self._find_pass(mark, history, go_to)
            elif mark.opening:
                go_to(mark.opening)
                self.reader.open()
        self.drawn, self.owed, self._again = mark.drawn, dict(mark.owed), deque(mark.owed)
        self.reader.ended = mark.ended

    def _read(self) -> Any:
        self._first = self._first or Moment.of(self._parts)
        indices = self.reader.read()
        if type(indices) is list:  # a batch sampler may fill the same list again
            indices = indices.copy()
        with suppress(TypeError, ValueError, OverflowError):  # keys that are not integers go unchecked
            self._digest = zlib.crc32(array("q", indices if hasattr(indices, "__len__") else [indices]), self._digest)
        return indices

    def _find_pass(self, mark: Bookmark, history: History, go_to: Any) -> None:
        """A sampler that counts its own passes comes to the saved one only after the earlier ones."""
        for _ in range(2 * history.passes + 2):  # with workers, torch calls iter() twice for each
            draws_as_it_goes = self._replay(mark, go_to)
            if mark.digest in (None, self._digest):
                return
            if draws_as_it_goes:
                _log.warning(
                    "The sampler draws from a global generator as it goes, so its earlier indices cannot be found "
                    "again. Unless its draws are independent, give it state_dict() and load_state_dict()."
                )
                return
            for _ in range(history.longest - mark.drawn + 1):
                self.reader.read()
        if mark.owed or not mark.ended:
            raise StateError(
                f"The {type(self.reader.source).__name__} does not repeat the indices that it gave before the state "
                "was saved. Seed it as it was then, or give it state_dict() and load_state_dict()."
            )

    def _replay(self, mark: Bookmark, go_to: Any) -> bool:
        """Whether the sampler drew from the global generators after its first batch."""
        self._digest, self.reader.iterator, self.reader.ended = 0, None, False
        if mark.opening:
            go_to(mark.opening)
            self.reader.open()
        go_to(mark.first)
        self._read()
        after_first = GlobalGenerators.save()
        for _ in range(mark.drawn + mark.ended - 1):
            self._read()
        return after_first.have_moved()


class PlannedOrder(Order):
    """For samplers of known types, which decide a whole epoch at once. Its batches are slices of one array."""

    is_planned = True

    def __init__(self, index_sampler: Any) -> None:
        super().__init__(index_sampler)
        self._sampler, self._size = index_sampler.sampler, index_sampler.batch_size
        self._count, self._whole = len(index_sampler), len(self._sampler) // self._size
        self._indices: Any = None
        self._is_settled = False

    def keep_up(self, draws: int) -> None:
        if draws > self._whole and not self._is_settled:
            sampler, self._is_settled = self._sampler, True
            if type(sampler) is stock.RandomSampler and sampler.generator is not None:
                _permutation(len(sampler), sampler.generator)  # torch's makes one more as it ends, and drops it

    def is_spent(self) -> bool:
        return not self.owed and self.drawn == self._count and self._first is not None

    def bookmark(self) -> Bookmark:
        drawn = self.drawn
        while drawn - 1 in self.owed:
            drawn -= 1
        owed = dict.fromkeys(number for number in self.owed if number < drawn)
        return Bookmark(drawn, owed, self._is_settled, None, self._first)

    def resume(self, mark: Bookmark, history: History) -> None:
        self.drawn, self._is_settled, self._first = mark.drawn, mark.ended, mark.first
        if mark.first and (mark.owed or mark.drawn < self._count):
            with revisiting(self._parts) as go_to:
                go_to(mark.first)
                self._indices = _PLANS[type(self._sampler)](self._sampler)
        self.owed, self._again = {number: self._batch(number) for number in mark.owed}, deque(mark.owed)

    def _read(self) -> Any:
        if self._first is None:
            draws_globally = getattr(self._sampler, "generator", False) in (None, torch.default_generator)
            shared = GlobalGenerators(torch=torch_state(torch.default_generator) if draws_globally else None)
            self._first = Moment.of(self._parts, shared)
            self._indices = _PLANS[type(self._sampler)](self._sampler)
        return self._batch(self.drawn) if self.drawn < self._count else END

    def _batch(self, number: int) -> Any:
        indices = self._indices[number * self._size : (number + 1) * self._size]
        return np.arange(indices.start, indices.stop) if type(indices) is range else indices.astype(np.int64)


def _permutation(count: int, generator: torch.Generator) -> Any:
    # The same order in half the memory, and in NumPy's, which has huge pages.
    order = np.empty(count, np.int32 if count < 2**31 else np.int64)
    torch.randperm(count, generator=generator, out=torch.from_numpy(order))
    return order


def _shuffled(sampler: Any) -> Any:
    return _permutation(len(sampler), sampler.generator or torch.Generator().manual_seed(ours.draw_seed(None)))


def _listed(sampler: Any) -> Any:
    return np.fromiter(sampler, np.int64)


_PLANS: dict[type, Any] = {
    stock.SequentialSampler: lambda sampler: range(len(sampler)),
    stock.RandomSampler: _shuffled,
    ours.RandomSampler: _shuffled,
    stock.DistributedSampler: _listed,
    stock.WeightedRandomSampler: _listed,
}


def order_for(index_sampler: Any) -> Order:
    sampler: Any = getattr(index_sampler, "sampler", None)
    known = type(index_sampler) in (stock.BatchSampler, ours.BatchSampler) and type(sampler) in _PLANS
    if known and _PLANS[type(sampler)] is _shuffled:
        known = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return (PlannedOrder if known else Order)(index_sampler)


def for_another_rank(mark: Bookmark) -> Bookmark:
    """The same count of batches into a sampler that gives other indices."""
    if mark.own is not None or not any(indices is not None for indices in mark.owed.values()):
        return replace(mark, digest=None)
    return replace(mark, drawn=min(mark.owed), owed={}, ended=False, digest=None)

"""Nodes over iterables, samplers and datasets."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from feedline.dataset import Dataset
from feedline.errors import StateError
from feedline.loader import Loader
from feedline.nodes.base import BaseNode, State, T
from feedline.nodes.transforms import Mapper
from feedline.stages.iterate import is_stateful
from feedline.stages.values import detached


class _Epochs:
    """A feedline dataset as an iterable whose state, like a node's, can stand at the very end of an epoch."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self._loader = Loader(dataset, workers=0)
        self._epoch = 0
        self._restored = self._begun = False

    def __iter__(self) -> Iterator[Any]:
        restored, self._restored = self._restored, False
        if restored and self._loader.epoch > self._epoch:
            return iter(())
        if not restored and self._begun and self._loader.next_index:
            self._loader.set_epoch(self._loader.epoch + 1)
        self._epoch, self._begun = self._loader.epoch, True
        return iter(self._loader)

    def state_dict(self) -> State:
        return {"epoch": self._epoch, "loader": self._loader.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._loader.load_state_dict(state["loader"])
        self._epoch, self._restored, self._begun = state["epoch"], True, True


class IterableWrapper(BaseNode[T]):
    """Resumes through the iterable's `state_dict` and `load_state_dict`, or else by replaying it."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self.iterable = iterable
        self._source: Any = _Epochs(iterable) if isinstance(iterable, Dataset) else iterable
        self._keeps_state = is_stateful(self._source)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        try:
            self._length: int | None = len(self._source)
        except (TypeError, NotImplementedError):
            self._length = None
        if initial_state and initial_state["length"] != self._length:
            raise StateError(f"The state is of {initial_state['length']} elements, and there are now {self._length}.")
        self._count = initial_state["count"] if initial_state else 0
        if initial_state and self._keeps_state:
            self._source.load_state_dict(detached(initial_state["own"]))
        self._iterator: Iterator[T] = iter(self._source)
        # Once it has run out, a source's own state may already be that of its next epoch.
        self._ended = bool(initial_state and initial_state["ended"])
        if not self._keeps_state and sum(1 for _ in islice(self._iterator, self._count)) < self._count:
            raise StateError(f"The state is {self._count} elements into an iterable that now has fewer.")

    def next(self) -> T:
        if not self._ended:
            for element in self._iterator:
                self._count += 1
                return element
        self._ended = True
        raise StopIteration

    def get_state(self) -> State:
        own = detached(self._source.state_dict()) if self._keeps_state else None
        return {"count": self._count, "length": self._length, "ended": self._ended, "own": own}


class SamplerWrapper(IterableWrapper[T]):
    """Also calls the sampler's `set_epoch`, if it has one, before each pass."""

    def __init__(
        self, sampler: Iterable[T], initial_epoch: int = 0, epoch_updater: Callable[[int], int] | None = None
    ) -> None:
        super().__init__(sampler)
        self.sampler, self.epoch, self.epoch_updater = sampler, initial_epoch, epoch_updater
        self._count, self._ended = 0, False

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state:
            self.epoch = initial_state["epoch"]
        elif self._count or self._ended:
            self.epoch = self.epoch_updater(self.epoch) if self.epoch_updater else self.epoch + 1
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        super().reset(initial_state)

    def get_state(self) -> State:
        return {**super().get_state(), "epoch": self.epoch}


def MapStyleWrapper(map_dataset: Any, sampler: Iterable[Any]) -> BaseNode[Any]:
    """`map_dataset[key]` for each key that `sampler` gives."""
    return Mapper(SamplerWrapper(sampler), map_dataset.__getitem__)

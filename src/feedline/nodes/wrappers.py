"""Nodes over iterables, samplers and datasets."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from feedline.dataset import Dataset
from feedline.errors import StateError
from feedline.loader import Loader
from feedline.nodes.base import BaseNode, State
from feedline.nodes.transforms import Mapper
from feedline.stages.iterate import is_stateful
from feedline.stages.values import detached

_LONG = 100


class _Epochs:
    """A feedline dataset or loader as an iterable whose state, like a node's, can stand at the very end of an epoch."""

    def __init__(self, source: Dataset[Any] | Loader[Any]) -> None:
        self._loader = source if isinstance(source, Loader) else Loader(source, workers=0)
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


class IterableWrapper[T](BaseNode[T]):
    """Resumes through the iterable's `state_dict` and `load_state_dict`, or else by replaying it."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self.iterable = iterable
        self._source: Any = _Epochs(iterable) if isinstance(iterable, (Dataset, Loader)) else iterable
        self._keeps_state = is_stateful(self._source)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        try:
            self._length: int | None = len(self._source)
        except TypeError, NotImplementedError:
            self._length = None
        if initial_state and initial_state["length"] != self._length:
            raise StateError(f"The state is of {initial_state['length']} elements, and there are now {self._length}.")
        state = initial_state or {"count": 0, "ended": False}
        self._count, self._ended = state["count"], state["ended"]
        # A generator that has not begun still shows the end of the last epoch as its source's state.
        self._may_be_stale = bool(initial_state and self._keeps_state and not self._count)
        self._generator: Any = None if self._keeps_state else _generator_of(self._source)
        self._drawn_from: Any = None
        self._iterator: Iterator[T] = iter(())
        if initial_state and self._keeps_state:
            self._load(initial_state["own"])
        elif self._generator is None:
            self._replay(iter(self._source))
        elif initial_state:
            self._draw_again(initial_state["generator"])

    def _load(self, own: Any) -> None:
        self._source.load_state_dict(detached(own))
        self._iterator = iter(self._source)
        # It must run, or a state that it applies lazily would empty its next epoch. If it gives an element,
        # its state was already that of the next epoch.
        if self._ended and list(islice(self._iterator, 1)):
            self._iterator = iter(())
            self._source.load_state_dict(detached(own))

    def _replay(self, iterator: Iterator[T]) -> None:
        self._iterator = iterator
        if sum(1 for _ in islice(iterator, self._count + self._ended)) < self._count:
            raise StateError(f"The state is {self._count} elements into an iterable that now has fewer.")

    def _draw(self) -> Iterator[T]:
        """Starts a random sampler, which draws as its first element is asked for."""
        self._drawn_from = self._generator.get_state()
        iterator = iter(self._source)
        return chain(list(islice(iterator, 1)), iterator)

    def _draw_again(self, drawn_from: Any) -> None:
        callers = self._generator.get_state()
        self._generator.set_state(drawn_from)
        try:
            self._replay(self._draw())
        finally:
            if self._generator is sys.modules["torch"].default_generator:
                self._generator.set_state(callers)

    def next(self) -> T:
        if not self._ended:
            for element in self._iterator:
                self._count += 1
                return element
            if self._generator is not None and self._drawn_from is None:
                self._iterator = self._draw()
                return IterableWrapper.next(self)
            if self._may_be_stale and not self._count:
                self._iterator, self._may_be_stale = iter(self._source), False
                return IterableWrapper.next(self)
        self._ended = True
        raise StopIteration

    def get_state(self) -> State:
        own = _snapshot(self._source.state_dict()) if self._keeps_state else None
        state = {"count": self._count, "length": self._length, "ended": self._ended, "own": own}
        if self._generator is not None:
            if self._drawn_from is None:
                self._iterator = self._draw()
            state["generator"] = self._drawn_from
        return state


def _snapshot(state: Any) -> Any:
    """As `detached`, but quick on long runs of numbers: it may be taken after every element."""
    kind = type(state)
    if kind is dict:
        return {key: _snapshot(value) for key, value in state.items()}
    if kind in (list, tuple):
        flat = len(state) > _LONG and type(state[0]) is type(state[-1]) in (int, float, str)
        return state[:] if flat else kind(map(_snapshot, state))
    return detached(state)


def _generator_of(sampler: Any) -> Any:
    """What one of torch's random samplers draws from. Without its state, a replay would shuffle anew."""
    data = sys.modules.get("torch.utils.data")
    if not data or not isinstance(sampler, data.Sampler):
        return None
    if isinstance(sampler, data.BatchSampler):
        return _generator_of(sampler.sampler)
    torch, generator = sys.modules["torch"], getattr(sampler, "generator", False)
    return (
        generator if isinstance(generator, torch.Generator) else torch.default_generator if generator is None else None
    )


class SamplerWrapper[T](IterableWrapper[T]):
    """Also calls the sampler's `set_epoch`, if it has one, before each pass."""

    def __init__(
        self, sampler: Iterable[T], initial_epoch: int = 0, epoch_updater: Callable[[int], int] | None = None
    ) -> None:
        super().__init__(sampler)
        self.sampler, self.epoch = sampler, initial_epoch
        self.epoch_updater = epoch_updater or _following
        self._count, self._ended = 0, False

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state:
            self.epoch = initial_state["epoch"]
        elif self._count or self._ended:
            self.epoch = self.epoch_updater(self.epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        super().reset(initial_state)

    def get_state(self) -> State:
        return {**super().get_state(), "epoch": self.epoch}


def _following(epoch: int) -> int:
    return epoch + 1


def MapStyleWrapper(map_dataset: Any, sampler: Iterable[Any]) -> BaseNode[Any]:
    """`map_dataset[key]` for each key that `sampler` gives."""
    return Mapper(SamplerWrapper(sampler), map_dataset.__getitem__)

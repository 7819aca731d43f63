"""One pass over a user's sampler or iterable dataset, and what it takes to open that pass again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from feedline.errors import StateError
from feedline.stages.generators import GlobalGenerators, set_torch_state, torch_state
from feedline.stages.iterate import is_stateful

END: Any = object()


@dataclass
class Reader:
    """Gives lists of `size` elements, or the elements themselves if that is None."""

    source: Any
    size: int | None
    drop_last: bool
    iterator: Iterator[Any] | None = None
    ended: bool = False
    may_be_spent: bool = False  # the source was given its state from the end of the last epoch

    def open(self) -> None:
        self.iterator, self.ended = iter(self.source), False

    def read(self) -> Any:
        if self.ended:
            return END
        if self.iterator is None:
            self.open()
        assert self.iterator is not None
        if self.size is None:
            batch = next(self.iterator, END)
            empty = self.ended = batch is END
        else:
            batch = [*islice(self.iterator, self.size)]
            empty, self.ended = not batch, len(batch) < self.size
        if self.may_be_spent:
            self.may_be_spent = False
            if empty:
                self.open()
                return self.read()
        return END if empty or (self.ended and self.drop_last) else batch

    @property
    def keeps_state(self) -> bool:
        return is_stateful(self.source) or is_stateful(self.iterator)

    def own_state(self) -> list[Any] | None:
        """That of the source and that of its iterator, each in a list that is empty if it has none."""
        keepers: tuple[Any, Any] = self.source, None if self.iterator is self.source else self.iterator
        return (
            [[keeper.state_dict()] if is_stateful(keeper) else [] for keeper in keepers] if self.keeps_state else None
        )

    def reopen(self, own: list[Any]) -> None:
        self.carry_over(own)
        self.open()
        self.may_be_spent = False
        _load(self.iterator, own[1])

    def carry_over(self, own: list[Any]) -> None:
        """Gives the source what it was left with, such as a count of epochs, before a new pass."""
        _load(self.source, own[0])
        self.may_be_spent = bool(own[0])


def _load(keeper: Any, states: list[Any]) -> None:
    for state in states:
        if not is_stateful(keeper):
            raise StateError(f"The state holds a state_dict() that this {type(keeper).__name__} has no way to load.")
        keeper.load_state_dict(state)


def parts_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps."""
    parts: list[Any] = []
    while sampler is not None and not any(sampler is part for part in parts):
        parts.append(sampler)
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return parts


def generators_of(parts: list[Any]) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in parts)
    return [each for each in found if isinstance(each, torch.Generator) and each is not torch.default_generator]


@dataclass(frozen=True)
class Moment:
    """What a sampler or dataset may draw its order from: the global generators, its own, and its epoch."""

    shared: GlobalGenerators = field(default_factory=GlobalGenerators)
    generators: list[bytes] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, parts: list[Any], shared: GlobalGenerators | None = None) -> Moment:
        generators = [torch_state(generator) for generator in generators_of(parts)]
        return cls(shared or GlobalGenerators.save(), generators, [part.epoch for part in _with_epochs(parts)])

    def enter(self, parts: list[Any]) -> None:
        self.shared.restore()
        for generator, state in zip(generators_of(parts), self.generators, strict=False):
            set_torch_state(generator, state)
        for part, epoch in zip(_with_epochs(parts), self.epochs, strict=False):
            if part.epoch != epoch:
                part.set_epoch(epoch)


def _with_epochs(parts: list[Any]) -> list[Any]:
    return [part for part in parts if hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int]


@contextmanager
def revisiting(parts: list[Any]) -> Iterator[Callable[[Moment], None]]:
    """Gives a function that goes back to a moment. Afterwards the caller finds everything as it left it."""
    now = visited = Moment.of(parts)

    def go_to(moment: Moment) -> None:
        nonlocal visited
        (visited := moment).enter(parts)

    try:
        yield go_to
    finally:
        reached = [part.epoch for part in _with_epochs(parts)]
        counts_by_itself = reached != visited.epochs
        Moment(now.shared, now.generators, reached if counts_by_itself else now.epochs).enter(parts)

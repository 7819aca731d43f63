"""torch's DataLoader, with a state."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data as stock

from feedline.arguments import one_of, whole_number
from feedline.errors import without_our_frames
from feedline.stages.generators import set_torch_state, torch_state
from feedline.torch import epochs, state
from feedline.torch.epochs import Epoch
from feedline.torch.reader import END, generators_of, parts_of

T = TypeVar("T", covariant=True)


class DataLoader(stock.DataLoader[T]):
    """Gives torch's batches, bit for bit, and resumes after any of them.

    >>> loader = DataLoader(range(6), batch_size=2)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> resumed = DataLoader(range(6), batch_size=2, num_workers=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [tensor([2, 3]), tensor([4, 5])]

    Besides torch's arguments:
        snapshot_every_n_steps: How often each worker takes an iterable dataset's `state_dict()`. A resume
            replays the batches since. None takes it only at the end of an epoch.
        parallelism_mode: Whether workers are processes ("mp") or threads.
        batch_outside_worker: Workers give samples, and this process batches them.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
        parallelism_mode: Literal["mp", "thread"] = "mp",
        batch_outside_worker: bool = False,
    ) -> None:
        one_of("parallelism_mode", parallelism_mode, ("mp", "thread"))
        whole_number("snapshot_every_n_steps", snapshot_every_n_steps or 0, 0)
        if prefetch_factor is not None:
            whole_number("prefetch_factor", prefetch_factor, 1)
        sampling: Any = dataset, batch_size, shuffle, sampler, batch_sampler
        working: Any = num_workers, collate_fn, pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context
        super().__init__(
            *sampling,
            *working,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order, self.snapshot_every_n_steps = in_order, snapshot_every_n_steps
        self.parallelism_mode, self.batch_outside_worker = parallelism_mode, batch_outside_worker
        self._default_prefetch = self.prefetch_factor if prefetch_factor is None else None
        self._epoch: Epoch | None = None
        self._loaded: state.Saved | None = None  # until a pass goes on from it
        self._known_facts: dict[str, Any] | None = None

    def __iter__(self) -> Any:
        if self.timeout and not self.num_workers:
            raise ValueError("timeout needs num_workers above 0.")
        kept: Any = self._iterator
        iterator = kept or _Iterator(self._index_sampler)
        if self._loaded:  # trainers call sampler.set_epoch only after iter(), and may drop this iterator unused
            iterator.start_later(self._start)
        else:
            iterator.attach(self._begin(iterator.persistent_crew()))
        self._iterator = iterator if self.persistent_workers else None  # type: ignore[assignment]
        return iterator

    @property
    def epoch(self) -> int:
        """How many passes come before the position."""
        if self._loaded:
            return self._loaded.epoch
        return self._epoch.number + self._epoch.is_over if self._epoch else 0

    @property
    def reads_ahead_freely(self) -> bool:
        return self.prefetch_factor == self._default_prefetch

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch of the latest pass. It starts nothing and draws no random number."""
        if self._loaded:
            return state.dump(self._loaded)
        self._known_facts = self._known_facts or self._facts()
        generators = [torch_state(generator) for generator in self._generators()]
        position = self._epoch.position() if self._epoch else None
        return state.dump(state.Saved(self.epoch, epochs.rank_and_world()[0], self._known_facts, generators, position))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next pass goes on from the state, or is the next epoch if nothing is left there."""
        saved = state.load(state_dict, self._facts())
        for generator, bits in zip(self._generators(), saved.generators, strict=True):
            set_torch_state(generator, bits)
        self._loaded, self._epoch, self._iterator = saved if saved.position else None, None, None

    def abandon_epoch(self) -> None:
        """Moves the position to the start of the next epoch."""
        if epoch := self._epoch:
            if self.persistent_workers and epoch.crew and not epoch.crew.is_closed:
                epoch.crew.drain()
            epoch.is_abandoned = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epoch": None, "_iterator": None}

    def _generators(self) -> list[torch.Generator]:
        return list(dict.fromkeys(generators_of([*parts_of(self._index_sampler), *parts_of(self.dataset), self])))

    def _facts(self) -> dict[str, Any]:
        is_iterable = isinstance(self.dataset, stock.IterableDataset)
        try:
            length = len(self.dataset)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            length = None
        return {
            "the dataset's length": length,
            "the sampler": "none"
            if is_iterable
            else " of ".join(type(x).__name__ for x in parts_of(self._index_sampler)),
            "batch_size": getattr(self.batch_sampler, "batch_size", None) if not is_iterable else self.batch_size,
            "drop_last": self.drop_last,
            "num_replicas": getattr(parts_of(self._index_sampler)[-1], "num_replicas", None),
            "the number of generators": len(self._generators()),
            "num_workers (fixed for an iterable dataset)": self.num_workers if is_iterable else None,
            "batch_outside_worker": self.batch_outside_worker and is_iterable,
        }

    def _begin(self, crew: Any) -> Epoch:
        self._epoch, self._known_facts = epochs.begin(self, self._epoch, crew), None
        return self._epoch

    def _start(self, iterator: "_Iterator") -> Any:
        """The first batch of a pass that was asked for after `load_state_dict`."""
        if saved := self._loaded:
            epoch = self._epoch = epochs.resume(self, saved)
            self._loaded, is_begun = None, epoch.batches.delivered or epoch.is_over
            iterator.attach(epoch)
            if not epoch.is_abandoned and ((batch := epoch.batches.next()) is not END or not is_begun):
                return batch
        iterator.attach(epoch := self._begin(iterator.persistent_crew() if self.persistent_workers else None))
        return epoch.batches.next()


class _Iterator(Iterator[Any]):
    """Owns the workers: they end with its last batch, or when it is dropped."""

    epoch: int

    def __init__(self, index_sampler: Any) -> None:
        self._index_sampler = index_sampler
        self._current: Epoch | None = None
        self._close: Callable[[], object] = lambda: None

    def start_later(self, start: Callable[["_Iterator"], Any]) -> None:
        self._next: Callable[[], Any] | None = None
        self._start: Any = start

    def attach(self, epoch: Epoch) -> None:
        if epoch.crew is not self.persistent_crew():
            self._close()
            self._close = weakref.finalize(self, epoch.crew.close) if epoch.crew else lambda: None
        self._current, self._next, self._start, self.epoch = epoch, epoch.batches.next, None, epoch.number

    def persistent_crew(self) -> Any:
        crew = self._current and self._current.crew
        return crew if crew and not crew.is_closed else None

    def __next__(self) -> Any:
        try:
            batch = self._next() if self._next else self._start(self)
        except BaseException as error:
            without_our_frames(error)
            raise
        if batch is END:
            if (crew := self.persistent_crew()) and not crew.is_persistent:
                self._close()
            raise StopIteration
        return batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __bool__(self) -> bool:
        return True

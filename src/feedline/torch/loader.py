"""torch's DataLoader, with a state."""

import copy
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.utils import data as stock

from feedline.arguments import one_of, whole_number
from feedline.errors import without_our_frames
from feedline.formats.hugging_face import as_iterable
from feedline.integrations.distributed import data_parallel
from feedline.stages.generators import set_torch_state, torch_state
from feedline.stages.iterate import is_stateful
from feedline.torch import epochs, state
from feedline.torch.crew import Crew
from feedline.torch.epochs import Epoch
from feedline.torch.fabric import restore_count_of_passes
from feedline.torch.inline import InlinePass
from feedline.torch.reader import END, generators_of, parts_of

_log = logging.getLogger("feedline")


class _Computed:
    """Unlike a property, it gives way to a subclass's attribute of the same name."""

    def __init__(self, compute: Callable[[Any], int]) -> None:
        self._compute = compute

    def __get__(self, loader: Any, kind: type) -> Any:
        return self if loader is None else self._compute(loader)


class DataLoader[T](stock.DataLoader[T]):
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
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order, self.snapshot_every_n_steps = in_order, snapshot_every_n_steps
        self.parallelism_mode, self.batch_outside_worker = parallelism_mode, batch_outside_worker
        self._default_prefetch = self.prefetch_factor if prefetch_factor is None else None
        self.__last: Epoch | None = None
        self.__loaded: state.Saved | None = None  # until a pass goes on from it
        self.__facts: dict[str, Any] | None = None
        self.__live: Callable[[], _Iterator | None] = _none

    def __iter__(self) -> Any:
        if self.timeout and not self.num_workers:
            raise ValueError("timeout needs num_workers above 0.")
        kept: Any = self._iterator
        iterator = kept or _Iterator(self._index_sampler)
        if self.__loaded:  # trainers call sampler.set_epoch only after iter(), and may drop this iterator unused
            restore_count_of_passes(self, self.__loaded.epoch)
            iterator.start_later(self.__start)
        else:
            iterator.attach(self.__begin(iterator.running_crew()))
        self._iterator = iterator if self.persistent_workers else None  # type: ignore[assignment]
        self.__live = weakref.ref(iterator)
        return iterator

    def __epoch(self) -> int:
        if self.__loaded:
            return self.__loaded.epoch
        return self.__last.number + self.__last.is_over if self.__last else 0

    epoch = _Computed(__epoch)
    """How many passes come before the position."""

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch of the latest pass. It starts nothing and draws no random number."""
        if self.__loaded:
            return state.dump(self.__loaded)
        self.__facts = self.__facts or _facts(self)
        generators = [torch_state(generator) for generator in _generators(self)]
        position = self.__last.position() if self.__last else None
        initial = [] if position else [_initial_state(keeper) for keeper in _keepers(self)]
        rank, size = data_parallel()
        return state.dump(state.Saved(self.__epoch(), rank, self.__facts, generators, position, initial, size))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next pass goes on from the state, or is the next epoch if nothing is left there."""
        saved = state.load(state_dict, _facts(self), data_parallel()[0])
        epochs.check_rank(self, saved)
        for generator, bits in zip(_generators(self), saved.generators, strict=True):
            set_torch_state(generator, bits)
        for keeper, initial in zip(_keepers(self), saved.initial, strict=False):
            for own in initial if saved.rank == data_parallel()[0] else ():
                keeper.load_state_dict(copy.deepcopy(own))
        # Some subclasses make one iterator, in their constructor, and keep it for ever.
        if type(self).__iter__ is not DataLoader.__iter__ and (live := self.__live()):
            live.start_later(self.__start)
        self.__loaded, self.__last, self._iterator = saved if saved.position else None, None, None

    @property
    def _is_accelerate_prepared(self) -> bool:
        """accelerate asks this just before it builds a stock loader in the place of this one."""
        warnings.warn(
            "accelerator.prepare replaces feedline's DataLoader with torch's, which cannot resume. "
            "Call feedline.integrations.accelerate.prepare(accelerator, ...) instead.",
            stacklevel=2,
        )
        return False

    def abandon_epoch(self) -> None:
        """Moves the position to the start of the next epoch."""
        if (saved := self.__loaded) and (position := saved.position):
            self.__loaded = replace(saved, epoch=position.epoch + 1, position=replace(position, is_abandoned=True))
        elif epoch := self.__last:
            if self.persistent_workers and epoch.crew and not epoch.crew.is_closed:
                epoch.crew.drain()
            epoch.is_abandoned = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_DataLoader__last": None, "_DataLoader__live": _none, "_iterator": None}

    def __begin(self, crew: Crew | None) -> Epoch:
        self.__last, self.__facts = epochs.begin(self, self.__last, crew), None
        return self.__last

    def __start(self, iterator: _Iterator) -> Any:
        """The first batch of a pass that was asked for after `load_state_dict`."""
        if saved := self.__loaded:
            epoch = self.__last = epochs.resume(self, saved)
            self.__loaded, is_begun = None, epoch.batches.delivered or epoch.is_over
            iterator.attach(epoch)
            if not epoch.is_abandoned and ((batch := epoch.batches.next()) is not END or not is_begun):
                return batch
            if saved.epoch == epoch.number:
                _log.warning(
                    "The state was saved on the last batch of epoch %d, before its end was seen, so this pass is the "
                    "next epoch. A loop that counts from loader.epoch is now one behind. To avoid that, save after "
                    "the loop.",
                    saved.epoch,
                )
        iterator.attach(epoch := self.__begin(iterator.running_crew() if self.persistent_workers else None))
        return epoch.batches.next()


def _none() -> None:
    return None


def _generators(loader: DataLoader[Any]) -> list[torch.Generator]:
    return list(dict.fromkeys(generators_of([*parts_of(loader._index_sampler), *parts_of(loader.dataset), loader])))


def _keepers(loader: DataLoader[Any]) -> list[Any]:
    return [part for part in (*parts_of(loader._index_sampler), as_iterable(loader.dataset)) if is_stateful(part)]


def _initial_state(keeper: Any) -> list[Any]:
    with suppress(Exception):  # some have none until they are iterated
        return [copy.deepcopy(keeper.state_dict())]
    return []


def _facts(loader: DataLoader[Any]) -> dict[str, Any]:
    dataset: Any = loader.dataset
    is_iterable, samplers, length = isinstance(dataset, stock.IterableDataset), parts_of(loader._index_sampler), None
    with suppress(Exception):
        length = None if isinstance(dataset, stock.IterDataPipe) else len(dataset)  # sharding changes a pipe's
    return {
        "the dataset's length": length,
        "the sampler": "none" if is_iterable else " of ".join(type(part).__name__ for part in samplers),
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "drop_last": loader.drop_last,
        "num_replicas": getattr(samplers[-1], "num_replicas", None),
        "the number of generators": len(_generators(loader)),
        "num_workers (fixed for an iterable dataset)": loader.num_workers if is_iterable else None,
        "batch_outside_worker": loader.batch_outside_worker and is_iterable,
    }


class _Iterator(Iterator[Any]):
    """Owns the workers: they end with its last batch, or when it is dropped."""

    epoch: int

    def __init__(self, index_sampler: Any) -> None:
        self._index_sampler = index_sampler
        self._current: Epoch | None = None
        self._close: Callable[[], object] = lambda: None

    def start_later(self, start: Callable[[_Iterator], Any]) -> None:
        self._next: Callable[[], Any] | None = None
        self._start: Any = start

    def attach(self, epoch: Epoch) -> None:
        batches = epoch.batches
        if isinstance(batches, InlinePass) or batches.crew is not self.running_crew():
            self._close()
            self._close = weakref.finalize(
                self, batches.release if isinstance(batches, InlinePass) else batches.crew.close
            )
        self._current, self._next, self._start, self.epoch = epoch, epoch.batches.next, None, epoch.number

    def running_crew(self) -> Crew | None:
        crew = self._current.crew if self._current else None
        return crew if crew and not crew.is_closed else None

    def __next__(self) -> Any:
        try:
            batch = self._next() if self._next else self._start(self)
        except BaseException as error:
            without_our_frames(error)
            raise
        if batch is END:
            if (crew := self.running_crew()) and not crew.is_persistent:
                self._close()
            raise StopIteration
        return batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __bool__(self) -> bool:
        return True

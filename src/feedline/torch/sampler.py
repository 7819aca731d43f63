"""torchdata's samplers, whose place in an epoch can be saved. `DataLoader` resumes torch's own just as well."""

from collections.abc import Iterator, Sized
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils import data as stock

from feedline.torch.reader import END, Reader

_DRAWS_AT_ONCE = 32  # with replacement, as in torch


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


class RandomSampler(stock.RandomSampler):
    """Always has a generator of its own. Its iterators have `state_dict` and `load_state_dict`."""

    def __init__(
        self, data_source: Sized, replacement: bool = False, num_samples: int | None = None, generator: Any = None
    ) -> None:
        super().__init__(
            data_source, replacement, num_samples, generator or torch.Generator().manual_seed(draw_seed(None))
        )

    def __iter__(self) -> Iterator[int]:
        return _RandomPass(self)


class _RandomPass(Iterator[int]):
    def __init__(self, sampler: RandomSampler) -> None:
        self._sampler = sampler
        self.load_state_dict({"yielded": 0, "generator": None})

    def __next__(self) -> int:
        index = next(self._indices)
        self._yielded += 1
        return index

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self._yielded, "generator": self._start}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._yielded, self._start = state_dict["yielded"], state_dict["generator"]
        sampler, size = self._sampler, len(self._sampler.data_source)

        def draws() -> Iterator[list[int]]:
            if self._start is None:
                self._start = sampler.generator.get_state()
            generator = sampler.generator.set_state(self._start)
            for _ in count():
                if sampler.replacement:
                    yield torch.randint(size, (_DRAWS_AT_ONCE,), generator=generator).tolist()
                else:
                    yield torch.randperm(size, generator=generator).tolist()

        self._indices: Iterator[int] = islice(chain.from_iterable(draws()), sampler.num_samples)
        next(islice(self._indices, self._yielded, self._yielded), None)


class BatchSampler(stock.BatchSampler):
    """Its iterators have `state_dict` and `load_state_dict`. A sampler without those is replayed."""

    def __iter__(self) -> Iterator[list[int]]:
        return _BatchPass(Reader(self.sampler, self.batch_size, self.drop_last))


class _BatchPass(Iterator[list[int]]):
    def __init__(self, reader: Reader) -> None:
        self._reader, self._yielded = reader, 0

    def __next__(self) -> list[int]:
        batch: list[int] = self._reader.read()
        if batch is END:
            raise StopIteration
        self._yielded += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self._yielded, "sampler": self._reader.own_state() if self._yielded else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._yielded = state_dict["yielded"]
        if state_dict["sampler"]:
            return self._reader.reopen(state_dict["sampler"])
        self._reader.open()
        for _ in range(self._yielded):
            self._reader.read()


class StatefulDistributedSampler(stock.DistributedSampler[int]):
    """After `load_state_dict`, its next pass leaves out what had been yielded."""

    yielded = 0
    next_yielded: int | None = None

    def __iter__(self) -> Iterator[int]:
        self.yielded, self.next_yielded = self.next_yielded or 0, None
        return self._counted(islice(super().__iter__(), self.yielded, None))

    def state_dict(self) -> dict[str, Any]:
        return {"yielded": self.yielded if self.next_yielded is None else self.next_yielded}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("yielded", -1) < 0:
            raise ValueError(f"{state_dict!r} is not a state of StatefulDistributedSampler.")
        self.next_yielded = state_dict["yielded"]

    def _counted(self, indices: Iterator[int]) -> Iterator[int]:
        for index in indices:
            self.yielded += 1
            yield index

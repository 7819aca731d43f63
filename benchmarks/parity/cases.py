"""The configurations. Each takes torch a few tenths of a second, or little more than its start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, Sampler, default_collate, get_worker_info


@dataclass(frozen=True)
class Case:
    title: str
    dataset: Callable[[], Any]
    options: dict[str, Any]


@dataclass
class Computed:
    count: int
    sample: Callable[[int], Any]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample(index)


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return map(small, range(worker.id, self.count, worker.num_workers) if worker else range(self.count))


class EvensFirst(Sampler):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        yield from range(0, self.count, 2)
        yield from range(1, self.count, 2)


def cheap(index):
    return index, index / 2


def small(index):
    return torch.full((16,), float(index)), index % 10


def large(index):
    return torch.full((3, 224, 224), float(index)), index % 10


def tokens(index):
    return torch.arange(10 + index * 37 % 200), torch.tensor(index)


def text(index):
    return {"id": f"doc-{index}", "text": f"word{index} " * 40}


def image_and_mask(index):
    from torchvision import tv_tensors

    pixels = torch.full((3, 64, 64), index % 256, dtype=torch.uint8)
    return tv_tensors.Image(pixels), tv_tensors.Mask(pixels[0].clone())


def named(samples):
    images, labels = default_collate(samples)
    return {"images": images, "labels": labels}


def padded(samples):
    sequences, labels = zip(*samples, strict=True)
    return pad_sequence(sequences, batch_first=True), torch.stack(labels)


def paths():
    return [f"/data/train/class{index % 1000:04}/{index:09}.jpg" for index in range(2_000_000)]


def case(title, count, sample, num_workers=2, batch_size=32, **options):
    dataset = partial(Computed, count, sample) if sample else partial(Stream, count)
    title = f"{title}, {num_workers or 'no'} workers"
    return Case(title, dataset, {"num_workers": num_workers, "batch_size": batch_size, **options})


TIMED = (
    case("64 samples", 64, small),
    case("Cheap samples, shuffled", 100_000, cheap, num_workers=0, shuffle=True),
    case("`batch_size=None`", 20_000, cheap, num_workers=0, batch_size=None),
    case("`batch_size=None`", 500, small, batch_size=None),
    case("Iterable dataset", 30_000, None, num_workers=0),
    case("Iterable dataset", 6_000, None),
    case("`collate_fn` with `default_collate`, 600 kB samples", 512, large, collate_fn=named),
    case("`collate_fn` with `pad_sequence` and `stack`", 5_000, tokens, collate_fn=padded),
    case("Strings", 30_000, text),
    case("Custom sampler", 6_000, small, sampler=EvensFirst(6_000)),
    case("`persistent_workers`", 6_000, small, shuffle=True, persistent_workers=True),
    case("`in_order=False`", 6_000, small, in_order=False),
    case("`tv_tensors`", 2_000, image_and_mask),
    # Persistent, because each start takes seconds.
    case("`spawn`, persistent", 2_000, small, multiprocessing_context="spawn", persistent_workers=True),
)
WEIGHED = (
    Case("600 kB samples, batch 64", partial(Computed, 2_560, large), {"batch_size": 64}),
    Case("A list of 2 million paths", paths, {"batch_size": 1_024, "shuffle": True}),
)

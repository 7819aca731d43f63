"""Datasets and samplers as users of torch write them, and ways to compare what loaders make of them."""

import json
import random
from collections import namedtuple

import numpy as np
import torch
from torch.utils import data

Pair = namedtuple("Pair", "index draw")


def draws():
    return {"torch": torch.rand(2), "python": random.random(), "numpy": np.random.randn()}


def whereabouts():
    info = data.get_worker_info()
    return (info.id, info.num_workers, info.seed) if info else (-1, 0, 0)


SAMPLES = {
    "plain": lambda i: i,
    "random": lambda i: {"index": i, **draws(), "worker": whereabouts()},
    "sometimes": lambda i: Pair(i, np.random.randn() if i % 5 == 0 else 0.0),
    "nested": lambda i: ([np.full((2, 3), i, np.uint8), f"s{i}"], {"f": np.float32(i), "b": i % 2 == 0, "x": i / 3}),
    "large": lambda i: (torch.full((3, 80, 80), i / 2), np.full(20_000, i), torch.full((40_000,), i).bfloat16()),
}


class Items(data.Dataset):
    def __init__(self, count, kind="plain"):
        self.count, self.kind = count, kind

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return SAMPLES[self.kind](index)


class BatchedItems(Items):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class CountingItems(Items):
    """Each copy counts its calls, and says so in its state."""

    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index), self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Stream(data.IterableDataset):
    """Uneven shares, shuffled with a global generator."""

    def __init__(self, count, kind="plain"):
        self.count, self.kind = count, kind

    def share(self):
        info = data.get_worker_info()
        return [i for i in range(self.count) if not info or i * i % 7 % info.num_workers == info.id]

    def __iter__(self):
        share = self.share()
        random.shuffle(share)
        yield from map(SAMPLES[self.kind], share)


class StatefulStream(Stream):
    """Another order in each epoch. Its state goes back to 0 as it ends."""

    at = epoch = 0

    def __iter__(self):
        share = self.share()
        random.Random(self.epoch).shuffle(share)
        while self.at < len(share):
            self.at += 1
            yield SAMPLES[self.kind](share[self.at - 1])
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.at, self.epoch = state["at"], state["epoch"]


class FlaggedStream(Stream):
    """Its state stays at the end, and applies to the next pass only."""

    at = start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for index in self.share()[self.at :]:
            self.at += 1
            yield SAMPLES[self.kind](index)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Cursor:
    def __init__(self, share, kind):
        self.share, self.kind, self.at = share, kind, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.share):
            raise StopIteration
        self.at += 1
        return SAMPLES[self.kind](self.share[self.at - 1])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class CursorStream(Stream):
    def __iter__(self):
        return Cursor(self.share(), self.kind)


class OwnGenerator(data.Sampler):
    """Has no state_dict, and its generator moves on with each epoch."""

    def __init__(self, count):
        self.count, self.rng = count, random.Random(5)

    def __iter__(self):
        return iter(self.rng.sample(range(self.count), self.count))


class Buckets(data.Sampler):
    """A batch sampler that shuffles as soon as iter() is called."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter([part.tolist() for part in np.array_split(np.random.permutation(self.count), self.count // 3 + 1)])


def exactly(value):
    """Types and bits, in a form that compares with ==."""
    if isinstance(value, torch.Tensor):
        bits = value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, tuple(value.shape), value.tolist() if value.numel() < 50 else hash(bits)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hash(value.tobytes())
    if isinstance(value, dict):
        return type(value), {key: exactly(member) for key, member in value.items()}
    return (type(value), [exactly(member) for member in value] if isinstance(value, (list, tuple)) else value)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]

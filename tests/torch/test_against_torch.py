"""Datasets and arguments drawn at random: the batches are torch's, and a resume continues them."""

import os
import random
from itertools import count, islice

import pytest
import torch
import torch_data as ours
from torch.utils import data
from torch_data import draws, exactly, seed_all, seeded, through_json

import feedline.torch as ft
from feedline.stages.generators import GlobalGenerators

SEEDS = range(int(os.environ.get("DIFFERENTIAL_RUNS", 40)))
EPOCHS = 3


def listed(samples):
    return samples, torch.rand(1)


def reseed(worker):
    random.seed(data.get_worker_info().seed + 7)


def piped(size, kind):
    return data.datapipes.iter.IterableWrapper(range(size)).shuffle().sharding_filter().map(ours.SAMPLES[kind])


MAPS = [ours.Items, ours.Items, ours.BatchedItems, ours.CountingItems]
STREAMS = [ours.Stream, ours.StatefulStream, ours.FlaggedStream, ours.CursorStream, piped]
SAMPLERS = [
    lambda ds, g: {},
    lambda ds, g: {"shuffle": True},
    lambda ds, g: {"shuffle": True},
    lambda ds, g: {"sampler": data.RandomSampler(ds, True, 70, g)},
    lambda ds, g: {"sampler": data.RandomSampler(ds, False, 2 * len(ds) + 1, seeded(3))},
    lambda ds, g: {"sampler": data.WeightedRandomSampler([1 + i % 3 for i in range(len(ds))], 20, generator=g)},
    lambda ds, g: {"sampler": data.SubsetRandomSampler(range(0, len(ds), 2), g)},
    lambda ds, g: {"sampler": data.DistributedSampler(ds, 3, 1)},
    lambda ds, g: {"sampler": ft.StatefulDistributedSampler(ds, 2, 1)},
    lambda ds, g: {"sampler": ft.RandomSampler(ds, generator=seeded(4))},
    lambda ds, g: {"sampler": ft.RandomSampler(ds, True, 40, seeded(4))},
    lambda ds, g: {"sampler": ours.OwnGenerator(len(ds))},
    lambda ds, g: {"sampler": list(range(len(ds)))[::-1]},
    lambda ds, g: {"batch_sampler": ours.Buckets(len(ds))},
    lambda ds, g: {"batch_sampler": ft.BatchSampler(data.RandomSampler(ds, generator=g), 4, True)},
]


def build(library, seed, **ours_only):
    rng = random.Random(seed)
    make, size = rng.choice(rng.choice([MAPS, MAPS, STREAMS])), rng.choice([1, 8, 12, 23, 23, 150])
    dataset = make(size, rng.choice(list(ours.SAMPLES)))
    options = {"generator": rng.choice([None, seeded(seed)]), "num_workers": rng.choice([0, 0, 1, 2, 3])}
    if make in MAPS:
        options |= rng.choice(SAMPLERS)(dataset, options["generator"])
    if "batch_sampler" not in options:
        options["batch_size"] = rng.choice([None, 1, 4, 4, 5])
        options["drop_last"] = bool(options["batch_size"] and size > 12) and rng.random() < 0.3
    if options["num_workers"]:
        options["persistent_workers"] = rng.random() < 0.4
        options["prefetch_factor"] = rng.choice([None, None, 1, 5])
        options["worker_init_fn"] = rng.choice([None, reseed])
    return library.DataLoader(dataset, collate_fn=rng.choice([None, None, listed]), **options, **ours_only)


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize("seed", SEEDS)
def test_bit_for_bit(seed):
    def run(library):
        seed_all(seed)
        loader, seen = build(library, seed), []
        # Where torch's workers stand in a stream after a break depends on timing.
        may_break = not (loader.persistent_workers and isinstance(loader.dataset, data.IterableDataset))
        for epoch, most in enumerate([None, seed % 5 if may_break else None, None]):
            set_epoch(loader, epoch)
            seen += [exactly((batch, draws())) for batch in islice(loader, most)]
            seen.append(exactly((draws(), loader.generator and loader.generator.get_state())))
        return seen

    assert run(ft) == run(data)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_gives_the_rest_and_the_epochs_after_it(seed):
    rng = random.Random(seed)
    options = {"snapshot_every_n_steps": rng.choice([1, 1, 3, None]), "batch_outside_worker": rng.random() < 0.2}

    def run(loader):
        """Each batch, and the checkpoints that stand before and after it."""
        for epoch in count(loader.epoch):
            set_epoch(loader, epoch)
            for batch in loader:
                yield exactly(batch), (through_json(loader), GlobalGenerators.save())
            yield None, (through_json(loader), GlobalGenerators.save())

    seed_all(seed)
    reference, steps = [], run(build(ft, -seed, **options))
    while sum(batch is None for batch, _ in reference) < EPOCHS:
        reference.append(next(steps))
    ends = [at for at, (batch, _) in enumerate(reference) if batch is None]
    for at in {max(ends[1] - 1, 0), ends[0], rng.randrange(ends[1]), rng.randrange(ends[1])}:
        state, generators = reference[at][1]
        seed_all(99)
        loader = build(ft, -seed, **options)
        loader.load_state_dict(state)
        generators.restore()
        assert through_json(loader) == state
        expected = [batch for batch, _ in reference[at + 1 :] if batch]
        assert list(islice((batch for batch, _ in run(loader) if batch), len(expected))) == expected

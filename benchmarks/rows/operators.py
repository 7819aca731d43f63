"""What the operators themselves cost, with functions that do next to nothing."""

from functools import partial

import numpy as np

from benchmarks.contest import CORES, Row, grid, inline_line, loader_line, require
from benchmarks.throughput import Throughput, Truth

COUNT = 1_000_000
BATCH = 64


def add_one(x):
    return x + 1


def double(x):
    return x * 2


def jitter(x, rng):
    return x + rng.random()


# Grain's operators have the same names as ours, so one recipe serves both.
def mapped(numbers):
    return numbers.map(add_one).map(double).batch(BATCH)


def shuffled(numbers):
    return mapped(numbers.shuffle(seed=0))


def jittered(numbers):
    return numbers.random_map(jitter, seed=0).batch(BATCH)


def ours(recipe, corpus):
    import feedline as fl

    return recipe(fl.range(COUNT))


def with_grain(recipe, corpus, threads):
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=64 if threads else 0)
    return recipe(grain.MapDataset.range(COUNT)).to_iter_dataset(options)


def with_nodes(corpus, prefetch):
    from torchdata import nodes

    node = nodes.Mapper(nodes.Mapper(nodes.IterableWrapper(range(COUNT)), add_one), double)
    node = nodes.Mapper(nodes.Batcher(node, BATCH, drop_last=False), np.array)
    return nodes.Loader(nodes.Prefetcher(node, prefetch) if prefetch else node)


def joined(batches, dtype):
    copies = []
    for batch in batches:
        require(isinstance(batch, np.ndarray), "a batch is not an array")
        require(batch.shape == (BATCH,) and batch.dtype == dtype, f"a batch is {batch.dtype}{batch.shape}")
        copies.append(batch.copy())
    return np.concatenate(copies)


def check_mapped(batches):
    values = joined(batches, np.int64)
    require(np.array_equal(values, double(add_one(np.arange(len(values))))), "wrong values")


def check_shuffled(batches):
    values = joined(batches, np.int64)
    require(np.isin(values, double(add_one(np.arange(COUNT)))).all(), "wrong values")
    require(len(np.unique(values)) == len(values), "a sample came twice")
    require(np.abs(np.diff(values)).mean() > COUNT / 10, "not shuffled")


def check_jittered(batches):
    values = joined(batches, np.float64)
    draws = values - np.arange(len(values))
    require(draws.min() >= 0 and draws.max() <= 1, "wrong values")
    require(abs(draws.mean() - 0.5) < 0.1, "the draws are not uniform")
    require(len(np.unique(draws.round(9))) > 0.99 * len(draws), "the draws repeat")


def truth(check, corpus):
    return Truth(COUNT, check)


def row(number, title, recipe, check, target, other_peers=()):
    dataset = partial(ours, recipe)
    return Row(
        number,
        title,
        Throughput(partial(truth, check), size=len, stride=64),
        lines=(loader_line(dataset, target), inline_line(dataset)),
        peers=grid("Grain", partial(with_grain, recipe), threads=(0, CORES)) + other_peers,
    )


NODES = grid("torchdata nodes", with_nodes, prefetch=(0, 64))
ROWS = (
    row(5, "`range.map.map.batch(64)`", mapped, check_mapped, target=3, other_peers=NODES),
    row(6, "The same, shuffled with no stored permutation", shuffled, check_shuffled, target=15),
    row(7, "`range.random_map.batch(64)`", jittered, check_jittered, target=3),
)

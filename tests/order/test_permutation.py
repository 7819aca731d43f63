import itertools
import tracemalloc

import numpy as np
import pytest

import feedline as fl
from feedline.order.permutation import permute
from feedline.order.seeds import combine

NEAR_POWERS = sorted({2**bits + offset for bits in range(1, 18) for offset in (-1, 0, 1)})


def keys(count):
    return combine(12345, np.arange(count, dtype=np.uint64))


def assert_even(counts):
    """Chi-squared within five standard deviations of its mean."""
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), counts.size - 1
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5 + 5


def test_case_11_a_shuffle_is_a_permutation_at_every_length():
    for length in [*range(1, 600), *NEAR_POWERS]:
        places = permute(np.arange(length), length, length)
        assert np.array_equal(np.sort(places), np.arange(length)), length


@pytest.mark.parametrize("length", [2, 3, 5, 17, 256, 257, 300])
def test_case_11_each_item_is_equally_likely_at_each_place(length):
    seeds = 12 * length + 1000
    indices = np.tile(np.arange(length), seeds)
    places = permute(indices, length, np.repeat(keys(seeds), length))
    assert_even(np.bincount(indices * length + places, minlength=length**2))


def test_case_11_every_order_of_four_is_equally_likely_over_seeds():
    orders = dict.fromkeys(itertools.permutations(range(4)), 0)
    for seed in range(1500):
        orders[tuple(fl.range(4).shuffle(seed))] += 1
    assert_even(np.array(list(orders.values())))


@pytest.mark.parametrize("length", [257, 1000])
@pytest.mark.parametrize("distance", [1, 16, 32])
def test_neighbours_land_independently(length, distance):
    first, second = (permute(np.full(200_000, index), length, keys(200_000)) for index in (3, 3 + distance))
    assert_even(np.bincount((first - second) % length)[1:])


@pytest.mark.parametrize("length", [7, 1000, 10**12, 2**62])
def test_one_index_goes_where_it_does_among_many(length):
    indices, key = np.arange(7) * (length // 7), int(keys(1)[0])
    together = permute(indices, length, key).tolist()
    assert together == [permute(indices[at : at + 1], length, key)[0] for at in range(7)]
    assert together == permute(indices, length, np.repeat(keys(1), 7)).tolist()


def test_shuffling_a_trillion_takes_no_more_memory_than_a_thousand():
    def peak(length):
        tracemalloc.start()
        list(fl.range(length).shuffle(0).take(1000))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10**12) < 1.5 * peak(10**3)

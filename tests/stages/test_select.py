import pytest
from helpers import epochs

import feedline as fl


@pytest.mark.parametrize("shuffle_first", [False, True])
def test_case_15_a_split_has_the_same_members_in_every_epoch(shuffle_first):
    if shuffle_first:
        part, rest = fl.range(10).shuffle(1).split([4, 6], seed=0)
    else:
        part, rest = (ds.shuffle(1) for ds in fl.range(10).split([4, 6], seed=0))
    seen = epochs(part, 5)
    assert len({x for epoch in seen for x in epoch}) == 4
    assert len(set(map(tuple, seen))) > 1
    assert sorted(seen[4] + epochs(rest, 3)[2]) == list(range(10))


def test_a_split_leaves_draws_new_in_each_epoch():
    part, _ = fl.range(10).random_map(lambda x, rng: rng.random(), 0).split([0.4, 0.6], seed=0)
    assert len({x for epoch in epochs(part, 3) for x in epoch}) == 12


@pytest.mark.parametrize("length", [0, 1, 10, 1001])
def test_fractions_cover_everything_once(length):
    parts = fl.range(length).split([1 / 3, 1 / 3, 1 / 3], seed=0)
    assert sorted(x for part in parts for x in part) == list(range(length))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_skipping_in_a_stream_computes_nothing_that_is_skipped():
    assert list(fl.iterate([0, 0, 1]).map(lambda x: 1 // x).skip(2)) == [1]

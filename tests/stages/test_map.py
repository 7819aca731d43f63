import random
import threading

import numpy as np
import pytest
from helpers import PROCESSES, epochs, restored, run_script, state_after

import feedline as fl


def draw(x, rng):
    return rng.random()


def global_draws(x):
    import torch

    return [random.random(), np.random.rand(), torch.rand(1).item()]


def test_case_12_seed_1_in_epoch_0_is_not_seed_0_in_epoch_1():
    for build in (fl.range(50).shuffle, lambda seed: fl.range(50).random_map(draw, seed)):
        assert epochs(build(1), 1)[0] != epochs(build(0), 2)[1]


def test_case_13_draws_differ_by_epoch_and_not_by_workers_ranks_or_resume(settings):
    dataset = fl.range(8).random_map(draw, 0)
    reference = epochs(dataset, 3)
    assert len({x for epoch in reference for x in epoch}) == 24
    assert epochs(dataset, 3, **settings) == reference
    for rank in range(2):
        sharded = fl.range(8).shard(rank, 2, "drop").random_map(draw, 0)
        assert epochs(sharded, 3) == [epoch[rank::2] for epoch in reference]
    with restored(dataset, state_after(dataset, 3), **settings) as loader:
        assert [list(loader), list(loader)] == [reference[0][3:], reference[1]]


def test_two_stages_with_one_seed_never_share_draws():
    pairs = fl.range(20).random_map(draw, 0).random_map(lambda x, rng: (x, rng.random()), 0)
    assert len({x for pair in pairs for x in pair}) == 40


def test_ranks_never_share_draws_on_whole_batches():
    ranks = [fl.range(16).shard(rank, 2, "drop").batch(2).random_map(draw, 0) for rank in range(2)]
    assert len({x for dataset in ranks for x in dataset}) == 8


def test_an_element_draws_the_same_whatever_the_last_one_drew():
    def greedy(x, rng):
        return rng.integers(2**32, size=x + 1, dtype=np.uint32)[0]

    assert list(fl.range(30).random_map(greedy, 0)) == list(fl.source([0] * 30).random_map(greedy, 0))


def test_a_filter_moves_no_draws_and_indices_count_what_is_left():
    kept = fl.range(20).filter(lambda x: x % 2 == 0)
    assert list(kept.random_map(draw, 0)) == list(fl.range(20).random_map(draw, 0))[::2]
    assert list(kept.map_with_index(lambda i, x: i)) == list(range(10))


def test_a_random_map_does_not_change_the_shuffle_after_it():
    assert list(fl.range(30).random_map(lambda x, rng: x, 0).shuffle(0)) == list(fl.range(30).shuffle(0))


def test_case_14_a_validation_loader_disturbs_nothing(settings):
    torch = pytest.importorskip("torch")

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    train, validation = fl.range(12).shuffle(0).random_map(draw, 0), fl.range(6).map(global_draws, seed=0)
    reference, before, seen = list(validation), generators(), []
    with fl.Loader(train, **settings) as loader, fl.Loader(validation, **settings) as checker:
        for x in loader:
            seen.append(x)
            if len(seen) == 5:
                assert list(checker) == reference
    assert seen == list(train)
    assert generators() == before
    assert len({x for draws in reference for x in draws}) == 18


def test_a_seeded_map_never_runs_on_a_background_thread(settings):
    names = fl.range(40).map(lambda x: threading.current_thread().name, seed=0)
    assert set(epochs(names, 1, **settings)[0]) == {"MainThread"}


def test_workers_never_repeat_each_others_draws(tmp_path):
    (tmp_path / "seeding.py").write_text("import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\n")
    program = f"""
        from random import random
        from numpy.random import rand
        import feedline as fl, seeding
        draws = fl.range(400).map(lambda x: (random(), rand(), seeding.random.random()))
        print(len({{x for three in fl.Loader(draws, **{PROCESSES}) for x in three}}))
        seeded = fl.range(9).map(lambda x: (random(), rand()), seed=1)
        print(list(fl.Loader(seeded, **{PROCESSES})) == list(seeded))
    """
    assert run_script(tmp_path, program).split() == ["1200", "True"]

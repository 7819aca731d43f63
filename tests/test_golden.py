"""Users' checkpoints depend on these values. They change only with a new state version and a migration."""

import random

import numpy as np
import pytest
from helpers import epochs, numbered_tar, plain, restored, state_after, take

import feedline as fl

FILES = "4 files from 0.tar to 3.tar, 40960 bytes, listing 5d9ca8c3584d4d82, Tar(fields=None)"


@pytest.fixture
def shards(tmp_path):
    for at in range(4):
        numbered_tar(tmp_path / f"{at}.tar", range(10 * at, 11 * at + 3))
    return tmp_path


def label(sample):
    return int(sample["cls"])


def test_shuffles():
    assert epochs(fl.range(10).shuffle(0), 2) == [
        [8, 1, 2, 0, 3, 4, 7, 9, 6, 5],
        [4, 9, 5, 2, 3, 6, 7, 8, 1, 0],
    ]
    assert epochs(fl.range(1000).shuffle(0).take(4), 2) == [[133, 51, 837, 403], [742, 719, 809, 984]]
    assert list(fl.range(10**12).shuffle(7).take(3)) == [289399549629, 141250961151, 364577703746]


def test_repeats_and_splits():
    assert list(fl.range(4).shuffle(0).repeat().take(12)) == [1, 2, 0, 3, 2, 3, 1, 0, 3, 1, 2, 0]
    assert epochs(fl.range(4).shuffle(0).repeat(2), 2)[1] == [3, 1, 2, 0, 0, 3, 2, 1]
    assert [list(part) for part in fl.range(10).split([3, 7], 0)] == [[2, 3, 0], [4, 6, 1, 7, 9, 5, 8]]


def test_draws():
    raw = fl.range(3).random_map(lambda x, rng: rng.bit_generator.random_raw() % 1000, 0)
    assert epochs(raw, 2) == [[68, 736, 31], [807, 719, 981]]
    seeded = fl.range(3).map(lambda x: (random.getrandbits(10), np.random.randint(1000)), seed=0)
    assert list(seeded) == [(736, 805), (220, 513), (192, 48)]


def test_a_saved_state_of_indexed_files(shards):
    state = {
        "version": 1,
        "epoch": 0,
        "position": "8",
        "pipeline": f'["read({FILES}, 18 samples)","shuffle(seed=3)"]',
    }
    dataset = fl.read(shards).shuffle(3).map(label)
    assert state_after(dataset.shard(1, 2, "drop").batch(2), 2) == state
    assert list(restored(dataset, state)) == [22, 30, 35, 23, 20, 1, 31, 11, 13, 24]


def test_a_saved_state_of_a_stream(shards):
    state = {
        "version": 1,
        "epoch": 0,
        "position": "[4,[6,2,[[0,3072],[1,3072]]],0]",
        "pipeline": f'["stream({FILES}, seed=0, parallel=2)","filter"]',
    }
    dataset = fl.stream(shards, seed=0, parallel=2).map(label).filter(lambda n: n % 3).batch(2)
    assert state_after(dataset, 2) == state
    loader = restored(dataset, state)
    assert plain(list(loader)) == [[20, 34], [22, 35], [23, 10], [11, 13]]
    assert plain(list(loader)) == [[20, 1], [22, 2], [23, 10], [11, 31], [13, 32], [34, 35]]


def test_mixes_windows_and_buckets():
    inputs = [fl.range(100), fl.range(100, 200)]
    assert list(fl.mix(inputs, [2, 1], seed=0).take(12)) == [0, 100, 101, 102, 1, 103, 2, 104, 3, 4, 5, 6]
    by_size = fl.mix(inputs, [2, 1], seed=0, by=lambda n: n % 5)
    assert list(by_size.take(12)) == [0, 100, 1, 2, 101, 3, 102, 4, 5, 103, 6, 7]
    assert list(fl.range(12).shuffle(0, 4)) == [7, 10, 1, 0, 3, 5, 11, 8, 9, 2, 4, 6]
    assert list(fl.iterate(range(12)).shuffle(0, 4)) == [0, 2, 1, 3, 4, 5, 7, 6, 9, 8, 11, 10]
    assert list(fl.range(9).bucket(lambda n: n % 4, size=2, collate=list)) == [[1, 5], [8], [2, 6], [0, 4], [3, 7]]


def test_a_saved_state_of_lanes_that_mix_and_pack():
    def lane(part):
        inputs = {"a": part(fl.range(100)).shuffle(0).repeat(), "b": part(fl.range(100, 200)).repeat()}
        documents = fl.mix(inputs, {"a": 1, "b": 1}, seed=0).map(lambda n: {"x": [n] * (n % 3 + 1)})
        return documents.pack({"x": 4}, window=6).map(lambda row: row["x"])

    weights, repeat = '[6,[[0,[["a",1],["b",1]]]]]', '"repeat(None, reseed_each_epoch=True)"'
    state = {
        "version": 1,
        "epoch": 0,
        "position": f'[0,2,[[0,2,[2,0,null,2,[6,447638898],{{"mix:/0":{weights}}}]],'
        f'[1,1,[1,0,null,1,[6,2223896865],{{"mix:/1":{weights}}}]]]]',
        "pipeline": """[["lanes(2)",{"lane":[["mix(seed=0, stop='first', by sample)","""
        f'{{"a":["range(0, 100)","[0::2]","shuffle(seed=0)",{repeat}],"b":["range(100, 200)","[0::2]",{repeat}]}}],'
        """"pack({'x': 4}, best_fit, window=6, overflow='error', max_sequences_per_bin=None)"]}]]""",
    }
    assert state_after(fl.lanes(2, lane), 3) == state
    rows = [[57, 107, 107, 107], [102, 104, 104, 104], [103, 103, 105, 0], [108, 110, 110, 110], [81, 113, 113, 113]]
    assert take(restored(fl.lanes(2, lane), state), 5) == rows

import json

import numpy as np
import pytest
from helpers import epochs, numbered_tar, restored, saved, state_after, take

import feedline as fl


@pytest.mark.parametrize("make", [fl.source, fl.iterate])
def test_case_5_a_window_shuffle_restores_at_every_step(make, settings):
    dataset = make(list(range(50))).shuffle(0, window=8)
    reference = list(dataset)
    assert sorted(reference) == list(range(50)) != reference
    with fl.Loader(dataset, **settings) as loader:
        states = [saved(loader)] + [saved(loader) for _ in loader]
        for step, state in enumerate(states[:-1]):
            loader.load_state_dict(state)
            assert list(loader) == list(restored(dataset, state)) == reference[step:]


def test_case_10_the_state_of_a_large_window_is_small():
    payload = bytes(100_000)
    dataset = fl.range(10**6).map(lambda n: (n, payload)).filter(bool).shuffle(0, window=10_000)
    assert len(json.dumps(state_after(dataset, 12_345))) < 2000


def test_a_resume_reads_one_window_again_and_computes_only_what_is_left():
    read, computed = [], []
    source = fl.range(10**10).filter(lambda n: read.append(n) or True)
    dataset = source.map(lambda n: computed.append(n) or n).shuffle(0, window=100)
    state = state_after(dataset, 250)
    expected, delivered = take(dataset, 260)[250:], take(dataset, 250)
    read.clear(), computed.clear()
    assert take(restored(dataset, state), 10) == expected
    assert min(read) == 200
    assert not set(computed) & set(delivered)


@pytest.mark.parametrize("length", [0, 1, 7, 64, 1000, 1003])
@pytest.mark.parametrize("window", [1, 5, 64, 300, 5000])
def test_an_indexed_window_shuffle_is_a_permutation(length, window):
    seen = epochs(fl.range(length).shuffle(3, window).repeat(2), 1)[0]
    assert sorted(seen[:length]) == sorted(seen[length:]) == list(range(length))
    assert length < 64 or seen[:length] != seen[length:]


def test_an_indexed_window_touches_few_files_at_a_time(tmp_path):
    for at in range(10):
        numbered_tar(tmp_path / f"{at}.tar", range(100 * at, 100 * at + 25 + at))
    dataset = fl.read(tmp_path).map(lambda sample: int(sample["cls"])).shuffle(0, window=40)
    first, second = (np.array(epoch) for epoch in epochs(dataset, 2))
    assert sorted(first) == sorted(second) and len(set(first)) == len(dataset)
    assert all(2 <= len(set(first[at : at + 40] // 100)) <= 3 for at in range(0, 280, 40))
    assert set(first[:40] // 100) != set(second[:40] // 100)

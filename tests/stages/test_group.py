import math

import numpy as np
import pytest
from helpers import epochs, restored, state_after

import feedline as fl


def test_a_key_that_spans_windows_gives_a_group_in_each(settings):
    groups = fl.range(8).group(lambda x: x % 2, window=5)
    assert epochs(groups, 1, **settings) == [[[0, 2, 4], [1, 3], [5, 7], [6]]]


def test_keys_are_compared_by_value():
    torch = pytest.importorskip("torch")
    for key in (torch.tensor, np.int64, lambda n: np.array([n, 1]), lambda n: (torch.tensor(n), "a"), lambda n: [n]):
        assert list(fl.source([0, 1, 0]).group(key, window=3)) == [[0, 0], [1]]
    assert list(fl.range(2).group(lambda x: math.nan, window=2)) == [[0], [1]]


def test_a_resume_under_another_key_is_refused():
    state = state_after(fl.range(6).group(lambda x: x % 2, window=6), 1)
    with pytest.raises(fl.StateError, match="keys"):
        list(restored(fl.range(6).group(lambda x: x % 3, window=6), state))

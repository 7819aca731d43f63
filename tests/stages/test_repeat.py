import pytest
from helpers import take

import feedline as fl


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize(("reseed", "orders"), [(True, 50), (False, 1)])
def test_each_pass_is_a_new_permutation_unless_told_not_to(as_stream, reseed, orders):
    dataset = fl.range(12).shuffle(0)
    dataset = dataset.filter(lambda x: True) if as_stream else dataset
    passes = take(dataset.repeat(reseed_each_epoch=reseed).batch(12), 50)
    assert all(sorted(one) == list(range(12)) for one in passes)
    assert len(set(map(tuple, passes))) == orders


def test_case_20_endless_repeat_of_nothing_raises(settings):
    with fl.Loader(fl.range(5).filter(lambda x: False).repeat(), **settings) as loader:
        with pytest.raises(ValueError, match="empty"):
            take(loader, 1)


def test_an_endless_stream_that_yields_nothing_times_out():
    with fl.Loader(fl.range(5).repeat().filter(lambda x: False), timeout=0.2) as loader:
        with pytest.raises(TimeoutError, match="filter"):
            take(loader, 1)

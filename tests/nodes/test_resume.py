"""Resumes that a plain replay gets wrong."""

import pickle
import random
import time
from itertools import islice

import pytest

import feedline as fl
from feedline import nodes

torch = pytest.importorskip("torch")
data = torch.utils.data


def numbers(count):
    return nodes.IterableWrapper(range(count))


def resumed(node, state):
    loader = nodes.Loader(node)
    loader.load_state_dict(pickle.loads(pickle.dumps(state)))
    return loader


def assert_resumes_everywhere(build):
    """At each step of two epochs, and after each has been seen to end."""
    loader, seen, states = nodes.Loader(build()), [], []
    for _ in range(4):
        for element in loader:
            seen.append(element)
            states.append((len(seen), loader.state_dict()))
        states.append((len(seen), loader.state_dict()))
    size = len(seen) // 4
    for step, state in states[: 2 * size + 2]:
        again = resumed(build(), state)
        assert list(again) + list(again) == seen[step : (step // size + 2) * size], step


class Lazy:
    """Applies a loaded state only when its generator runs, and still shows the last position until then."""

    def __init__(self):
        self.at, self.start = 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 6:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": [self.at]}

    def load_state_dict(self, state):
        self.at = self.start = state["at"][0]


class Rewinding(Lazy):
    def __iter__(self):
        yield from super().__iter__()
        self.at = 0


def seeded_sampler():
    return data.RandomSampler(range(6), generator=torch.Generator().manual_seed(0))


def bump(sample):
    sample["n"][0] += 100
    return sample


SOURCES = {
    "lazy": lambda: nodes.IterableWrapper(Lazy()),
    "rewinding": lambda: nodes.IterableWrapper(Rewinding()),
    "random sampler": lambda: nodes.SamplerWrapper(seeded_sampler()),
    "batch sampler": lambda: nodes.SamplerWrapper(data.BatchSampler(seeded_sampler(), 2, False)),
    "native loader": lambda: nodes.IterableWrapper(fl.Loader(fl.range(6).shuffle(0), workers=0)),
    "changed in place": lambda: nodes.Mapper(
        nodes.Shuffler(nodes.Mapper(numbers(6), lambda n: {"n": [n]}), 4, 0), bump
    ),
}
READERS = {
    "plain": lambda node: node,
    "short last batch": lambda node: nodes.Batcher(node, 4, drop_last=False),
    "unbatched": lambda node: nodes.Unbatcher(nodes.Batcher(node, 4, drop_last=False)),
    "rare snapshots": lambda node: nodes.Prefetcher(node, 2, snapshot_frequency=4),
    "prebatched": lambda node: nodes.ParallelMapper(node, str, 2, prebatch=4),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("source", SOURCES)
def test_cases_1_to_3_on_sources_with_a_life_of_their_own(source, reader):
    assert_resumes_everywhere(lambda: READERS[reader](SOURCES[source]()))


@pytest.mark.parametrize("reader", ["plain", "rare snapshots"])
def test_a_sampler_on_the_global_generator_keeps_its_order_and_a_resume_leaves_that_generator(reader):
    def build():
        return READERS[reader](nodes.SamplerWrapper(data.RandomSampler(range(30))))

    torch.manual_seed(0)
    expected = list(data.RandomSampler(range(30)))
    torch.manual_seed(0)
    loader = nodes.Loader(build())
    seen, before = list(islice(loader, 3)), torch.get_rng_state()
    assert seen + list(resumed(build(), loader.state_dict())) == expected
    assert torch.get_rng_state().equal(before)


def unordered(node, seed):
    delays = random.Random(seed)
    return nodes.ParallelMapper(node, lambda x: time.sleep(delays.random() / 500) or x, 4, False, max_concurrent=4)


@pytest.mark.parametrize(
    "build",
    [
        lambda seed: nodes.Unbatcher(unordered(nodes.Batcher(numbers(24), 3), seed)),
        lambda seed: nodes.Prefetcher(nodes.Mapper(unordered(numbers(24), seed), abs), 2, snapshot_frequency=9),
        lambda seed: unordered(unordered(numbers(24), seed), seed + 1),
    ],
)
def test_nothing_is_lost_or_doubled_after_an_unordered_node(build):
    for step in (1, 2, 7, 8, 16):
        loader = nodes.Loader(build(step))
        seen = list(islice(loader, step))
        assert sorted(seen + list(resumed(build(-step - 50), loader.state_dict()))) == list(range(24))


def test_the_iterator_has_the_state_too():
    elements = iter(nodes.Loader(numbers(3)))
    assert (next(elements), elements.has_next()) == (0, True)
    assert list(resumed(numbers(3), elements.state_dict())) == list(elements) == [1, 2]


def test_a_state_of_other_sources_is_an_error():
    state = nodes.Loader(nodes.MultiNodeRoundRobinSampler({"a": numbers(2), "b": numbers(2)})).state_dict()
    with pytest.raises(fl.StateError, match="'b'"):
        iter(resumed(nodes.MultiNodeRoundRobinSampler({"a": numbers(2)}), state))


@pytest.mark.parametrize("reader", [nodes.Unbatcher, lambda node: nodes.Prefetcher(node, 1, snapshot_frequency=0)])
def test_a_source_that_ends_before_the_state_is_an_error(reader):
    loader = nodes.Loader(reader(nodes.IterableWrapper(iter(["ab", "cd"]))))
    next(iter(loader))
    with pytest.raises(fl.StateError):
        list(resumed(reader(nodes.IterableWrapper(iter([]))), loader.state_dict()))

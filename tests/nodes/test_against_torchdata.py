"""Random graphs, built once from torchdata's nodes and once from ours."""

from itertools import islice

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import nodes

theirs = pytest.importorskip("torchdata.nodes")
EPOCHS = 3


class Rotating:
    """A sampler whose order depends on the epoch."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(n + self.epoch) % self.count for n in range(self.count)])


def triple(x):
    return 3 * x


counts, small = st.integers(1, 25), st.integers(1, 4)
sources = st.one_of(
    counts.map(lambda n: lambda lib: lib.IterableWrapper(range(n))),
    st.tuples(counts, small).map(lambda a: lambda lib: lib.SamplerWrapper(Rotating(a[0]), initial_epoch=a[1])),
    counts.map(lambda n: lambda lib: lib.MapStyleWrapper(range(100, 200), Rotating(n))),
)


@st.composite
def mixtures(draw):
    parts = draw(st.lists(sources, min_size=1, max_size=3))
    weights = {f"s{at}": draw(st.floats(0.1, 3)) for at in range(len(parts))}
    stop = draw(st.sampled_from([name for name in vars(nodes.StopCriteria) if name.isupper()]))
    rank, mix_seed = draw(st.integers(0, 2)), draw(small)
    return lambda lib: lib.MultiNodeWeightedSampler(
        {name: part(lib) for name, part in zip(weights, parts, strict=True)}, weights, stop, rank, 3, mix_seed
    )


@st.composite
def steps(draw):
    n, flag, every = draw(small), draw(st.booleans()), draw(small)
    bounds = {"max_concurrent": draw(st.sampled_from([None, n])), "prebatch": draw(st.sampled_from([None, 3]))}
    # torchdata's side does the same work inline, as its threads take long to start and to end.
    return draw(
        st.sampled_from(
            [
                lambda lib, node: lib.Mapper(node, triple),
                lambda lib, node: lib.Mapper(lib.Batcher(node, n, flag), sum),
                lambda lib, node: lib.Unbatcher(lib.Batcher(node, n, flag)),
                lambda lib, node: lib.Prefetcher(node, n, every) if lib is nodes else node,
                lambda lib, node: lib.ParallelMapper(
                    node, triple, n * (lib is nodes), snapshot_frequency=every, **bounds
                ),
                lambda lib, node: lib.ParallelMapper(node, triple, 0),
            ]
        )
    )


@seed(0)
@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(sources | mixtures(), st.lists(steps(), max_size=3), st.data())
def test_the_same_elements_and_an_exact_resume(source, chain, data):
    def loader(lib):
        node = source(lib)
        for step in chain:
            node = step(lib, node)
        return lib.Loader(node)

    most = 60 if chain else 1100  # past the thousand choices that the weighted sampler draws at once
    ours, seen, states = loader(nodes), [], []
    first = list(islice(loader(nodes), most))
    count = EPOCHS if len(first) < most else 1  # how far an abandoned epoch was read ahead is a matter of timing
    for _ in range(count):
        seen.append([])
        states.append([])
        for element in islice(ours, most):
            seen[-1].append(element)
            states[-1].append(ours.state_dict())
    reference = loader(theirs)
    assert seen == [list(islice(reference, most)) for _ in range(count)]
    if not first:
        return
    epoch = data.draw(st.integers(0, max(count - 2, 0)))
    if not seen[epoch]:
        return
    step = data.draw(st.integers(1, len(seen[epoch])))
    resumed = loader(nodes)
    resumed.load_state_dict(states[epoch][step - 1])
    expected = [rest for rest in [seen[epoch][step:]] if rest] + seen[epoch + 1 :]
    assert [list(islice(resumed, most if count > 1 else len(rest))) for rest in expected] == expected


def test_a_state_from_torchdata_is_refused():
    state = theirs.Loader(theirs.IterableWrapper(range(3))).state_dict()
    with pytest.raises(fl.StateError, match="torchdata"):
        nodes.Loader(nodes.IterableWrapper(range(3))).load_state_dict(state)


@pytest.mark.parametrize("lib", [nodes, theirs])
def test_iterate_takes_any_node(lib, caplog):
    fl.testing.assert_resumable(fl.iterate(lib.Batcher(lib.SamplerWrapper(Rotating(9)), 2, False)).map(sum), ways=[])
    assert not caplog.records

"""Random pipelines against lists. Every operator has an entry in `extend`."""

from dataclasses import dataclass, replace
from itertools import groupby, zip_longest

import numpy as np
import pytest
from helpers import INLINE, PROCESSES, THREADS, epochs, numbered_tar, plain, restored, saved
from hypothesis import HealthCheck, given, seed
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import feedline as fl
from feedline.stages.iterate import Iterate

EPOCHS = 2
small = st.integers(1, 7)


@dataclass(frozen=True)
class Pipeline:
    dataset: fl.Dataset
    model: list  # the elements of each epoch
    ordered: bool = True  # if not, the model is right only up to order, and draws are unknown to it
    reshuffled: bool = False

    def then(self, dataset, change, **facts):
        return replace(self, dataset=dataset, model=[change(epoch) for epoch in self.model], **facts)

    def pinned(self):
        """Checks the members against the model, then takes the order from an inline run."""
        if self.ordered:
            return self
        actual = epochs(self.dataset, EPOCHS)
        assert [sorted(epoch) for epoch in actual] == [sorted(epoch) for epoch in self.model]
        return replace(self, model=actual, ordered=True)


class Counter:
    def __init__(self, stop):
        self.stop, self.at = stop, 0

    def __iter__(self):
        while self.at < self.stop:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("shards"), [range(9), range(0), range(9, 12), range(12, 30)]
    return [numbered_tar(folder / f"{at}.tar", part) for at, part in enumerate(parts)], parts


def label(sample):
    return int(sample["cls"])


def start(draw, shards):
    numbers = list(range(draw(st.integers(0, 40) | st.integers(250, 330))))
    paths, parts = shards
    choices = {
        "range": lambda: (fl.range(len(numbers)), numbers),
        "list": lambda: (fl.source(numbers), numbers),
        "array": lambda: (fl.source(np.array(numbers, np.int64)), numbers),
        "object": lambda: (fl.source(dict(enumerate(numbers))), numbers),
        "generator": lambda: (fl.iterate(lambda: iter(numbers)), numbers),
        "stateful": lambda: (fl.iterate(Counter(len(numbers))), numbers),
        "read": lambda: (fl.read(paths).map(label), list(range(30))),
        "stream in order": lambda: (fl.stream(paths, parallel=1).map(label), list(range(30))),
        "stream": lambda: (fl.stream(paths).map(label), in_turn(parts)),
    }
    dataset, model = choices[draw(st.sampled_from(list(choices)))]()
    return Pipeline(dataset, [model] * EPOCHS)


def runs(items, size, drop=False):
    return [items[at : at + size] for at in range(0, len(items) - (size - 1) * drop, size)]


def extend(draw, p, shards):
    ds, n = p.dataset, draw(small)
    indexed = isinstance(ds, fl.MapDataset)
    steps = {
        "map": lambda: p.then(ds.map(lambda x: x * 3 + n), lambda xs: [x * 3 + n for x in xs]),
        "index": lambda: p.then(ds.map_with_index(lambda i, x: x + i), lambda xs: [x + i for i, x in enumerate(xs)]),
        "random_map": lambda: drawn(p, ds.random_map(lambda x, rng: x * 10 + int(rng.integers(10)), n)),
        "seeded map": lambda: drawn(p, ds.map(lambda x: x * 10 + np.random.randint(10), seed=n)),
        "filter": lambda: p.then(ds.filter(lambda x: x % n), lambda xs: [x for x in xs if x % n]),
        "take": lambda: p.then(ds.take(n * n), lambda xs: xs[: n * n]),
        "batch": lambda: p.then(
            ds.batch(n, n % 2).map(total),
            lambda xs: [sum(run) for run in runs(xs, n, n % 2)],
        ),
        "repeat": lambda: repeated(p, n % 3),
        "window shuffle": lambda: p.then(ds.shuffle(n, n * n), list, ordered=False, reshuffled=True),
        "flat_map": lambda: p.then(
            ds.flat_map(lambda x: [x] * (x % 3)), lambda xs: [x for x in xs for _ in range(x % 3)]
        ),
        "unbatch": lambda: p.then(ds.batch(n, collate=list).unbatch(), list),
        "rebatch": lambda: p.then(ds.batch(n).rebatch(3).map(total), lambda xs: [sum(run) for run in runs(xs, 3)]),
        "group": lambda: p.then(
            ds.group(lambda x: x // n).map(sum), lambda xs: [sum(run) for _, run in groupby(xs, lambda x: x // n)]
        ),
        "window group": lambda: p.then(
            ds.group(lambda x: x % 3, weighted, window=n * 2),
            lambda xs: [
                weighted([x for x in run if x % 3 == key])
                for run in runs(xs, n * 2)
                for key in dict.fromkeys(x % 3 for x in run)
            ],
        ),
        "bucket": lambda: p.then(
            ds.bucket(lambda x: x % 5, 12, window=n * 3, collate=list).unbatch(), list, ordered=False, reshuffled=True
        ),
        "pack": lambda: packed(p, draw(st.sampled_from(["best_fit", "first_fit", "concat"])), n),
        "async": lambda: p.then(ds.map(plus_one, concurrency=n), lambda xs: [x + 1 for x in xs]),
        "apply": lambda: p.then(ds.apply([abs, Odd()]), lambda xs: [x for x in xs if x % 2]),
        "skip_errors": lambda: p.then(ds.map(unless_by_7).skip_errors(10**6), lambda xs: [x for x in xs if x % 7]),
        "join": lambda: p.then(fl.join(ds, fl.range(5), lambda x: x % 5).map(sum), lambda xs: [x + x % 5 for x in xs]),
    }
    for name in ("combine", "combine again", "and again"):
        steps[name] = lambda: combined(draw, p, start(draw, shards))
    if not p.reshuffled:
        steps["skip"] = lambda: p.then(ds.skip(n), lambda xs: xs[n:])
    if not p.reshuffled and not any(getattr(stage, "seed", None) for stage in ds.stage.walk()):
        steps["cache"] = lambda: p.then(ds.cache(), list)
    if indexed and all(any(x % 7 for x in epoch) for epoch in p.model):
        steps["replace_errors"] = lambda: p.then(
            ds.map(unless_by_7).replace_errors(10**6),
            lambda xs: [next(x for x in xs[at:] + xs if x % 7) for at in range(len(xs))],
        )
    if indexed:
        steps["shuffle"] = lambda: p.then(ds.shuffle(n), list, ordered=False, reshuffled=True)
    if indexed and not p.reshuffled:
        which = draw(st.slices(len(ds)))
        chosen = draw(st.lists(st.integers(-len(ds), len(ds) - 1), max_size=20)) if len(ds) else []
        steps["slice"] = lambda: p.then(ds[which], lambda xs: xs[which])
        steps["choose"] = lambda: p.then(ds[chosen], lambda xs: [xs[at] for at in chosen])
    return steps[draw(st.sampled_from(list(steps)))]().pinned()


def total(batch):
    return int(batch.sum())


def weighted(members):
    """A sum that also depends on the order."""
    return sum(int(x) * place for place, x in enumerate(members, 1))


async def plus_one(x):
    return x + 1


def unless_by_7(x):
    return int(x) // bool(x % 7)


class Odd:
    def filter(self, x):
        return x % 2


def packed(p, method, n):
    """Each element becomes a few tokens, and the rows' real tokens come out again."""
    rows = p.dataset.map(lambda x: {"x": [x] * (x % 4)}).pack({"x": n + 2}, method, window=n * 2)
    tokens = rows.flat_map(lambda row: row["x"][row["x_segment_ids"] > 0].tolist())
    return p.then(tokens, lambda xs: [x for x in xs for _ in range(x % 4)], ordered=method == "concat")


def combined(draw, p, other):
    """Inputs of a combination get draws of their own, so the model starts again from `p`'s first epoch."""
    indexed = isinstance(p.dataset, fl.MapDataset)
    first = p.model[0]
    if any(getattr(stage, "seed", None) or stage.reshuffles for stage in p.dataset.stage.walk()):
        p = Pipeline((fl.source if indexed else fl.iterate)(first), [first] * EPOCHS)
    one, two, second = p.dataset, other.dataset, other.model[0]
    weights, by = [draw(small), draw(small) / 3], draw(st.sampled_from([None, lambda x: x % 4]))
    both = min(len(first), len(second))
    choices = {
        "concatenate": lambda: p.then(fl.concatenate(one, two), lambda xs: xs + second),
        "zip": lambda: p.then(
            fl.zip(one.take(both), two.take(both)).map(sum),
            lambda xs: [a + b for a, b in zip(xs, second, strict=False)],
        ),
        "zip to the first end": lambda: p.then(
            fl.zip(one, two, stop="first").map(weighted), lambda xs: list(map(weighted, zip(xs, second, strict=False)))
        ),
        "zip to the last end": lambda: p.then(
            fl.zip(one, two, stop="all", fill=5).map(weighted),
            lambda xs: list(map(weighted, zip_longest(xs, second, fillvalue=5))),
        ),
        "interleave": lambda: p.then(fl.interleave([one, two]), lambda xs: in_turn([xs, second])),
        "mix": lambda: p.then(
            fl.mix([one, two], weights, stop="all", by=by), lambda xs: xs + second, ordered=False, reshuffled=True
        ),
    }
    if isinstance(p.dataset, fl.MapDataset):
        choices["lanes"] = lambda: p.then(
            fl.lanes(3, lambda part: part(one).filter(lambda x: x % 5)).filter(lambda x: True),
            lambda xs: in_turn([[x for x in xs[lane::3] if x % 5] for lane in range(3)]),
        )
    return choices[draw(st.sampled_from(list(choices)))]()


def in_turn(parts):
    return [x for turn in zip_longest(*parts) for x in turn if x is not None]


def drawn(p, dataset):
    """Each element gains a random last digit."""
    actual = epochs(dataset, EPOCHS)
    assert [[x // 10 for x in epoch] for epoch in actual] == p.model
    return replace(p, dataset=dataset, model=actual)


def repeated(p, times):
    """The passes of a repeat are the epochs of its input."""
    passes = epochs(p.dataset, times * EPOCHS)
    assert passes[:EPOCHS] == p.model[: len(passes)]
    model = [[x for one in passes[e * times : (e + 1) * times] for x in one] for e in range(EPOCHS)]
    return replace(p, dataset=p.dataset.repeat(times), model=model)


def dealt(items, rank, world, remainder, size):
    if remainder == "drop":
        items = items[: len(items) - len(items) % world]
    samples = [(x, True) for x in items]
    if remainder == "pad":
        samples += [(x, False) for x in items[-1:]] * (-len(items) % world)
    batches = [{"x": [x for x, _ in run], "valid": [v for _, v in run]} for run in runs(samples[rank::world], size)]
    return batches if remainder == "pad" else [{"x": batch["x"]} for batch in batches]


def check(data, shards, ways):
    p = start(data.draw, shards)
    for _ in range(data.draw(st.integers(0, 4))):
        p = extend(data.draw, p, shards)
    remainder = data.draw(st.sampled_from(["drop", "pad", "uneven"]))
    if remainder == "pad":
        p = p.then(p.dataset.take(10**6), list)  # padding straight after a batch is refused

    def layout():
        world = data.draw(st.integers(1, 4))
        return data.draw(st.integers(0, world - 1)), world, remainder, data.draw(small)

    def build(rank, world, remainder, size):
        return p.dataset.shard(rank, world, remainder).map(lambda x: {"x": x}).batch(size)

    before = layout()
    after = before if remainder == "uneven" else layout()
    dataset, expected = build(*before), [dealt(epoch, *before) for epoch in p.model]
    assert plain(list(dataset)) == expected[0]
    if isinstance(dataset, fl.MapDataset):
        assert [plain(dataset[at]) for at in range(len(dataset))] == expected[0]

    with fl.Loader(dataset, **data.draw(ways)) as loader:
        seen, states = [], []
        for _ in range(EPOCHS):
            seen.append([])
            for batch in loader:
                seen[-1].append(plain(batch))
                states.append(saved(loader))
    assert seen == expected
    if len(expected[0]) < 2:
        return
    # A restore at a random step, on another number of ranks and with another batch size.
    step = data.draw(st.integers(1, len(expected[0]) - 1))
    with restored(build(*after), states[step - 1], **data.draw(ways)) as loader:
        rest = dealt(p.model[0][step * before[1] * before[3] :], *after)
        if rest or not any(isinstance(stage, Iterate) for stage in dataset.stage.walk()):
            assert plain(list(loader)) == rest
        assert plain(list(loader)) == dealt(p.model[1], *after)


def examples(count):
    return hypothesis_settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


@seed(1)
@examples(900)
@given(st.data())
def test_pipelines_equal_the_model_inline_and_on_threads(shards, data):
    tight = {"workers": 2, "method": "thread", "memory_limit": 2000}
    check(data, shards, st.sampled_from([INLINE, THREADS, tight]))


@seed(2)
@examples(50)
@given(st.data())
def test_pipelines_equal_the_model_in_processes_and_under_auto(shards, data):
    check(data, shards, st.sampled_from([PROCESSES, {"workers": 1, "method": "process"}, {"workers": 2}]))

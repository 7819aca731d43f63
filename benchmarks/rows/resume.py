"""How long the first batch takes after a restore, half-way through a large shuffled epoch."""

from dataclasses import dataclass
from functools import cache
from itertools import islice
from time import perf_counter

from benchmarks.contest import Contender, Line, Row, loader_line, require
from benchmarks.isolation import isolated

COUNT = 20_000_000
BATCH = 64


@dataclass(frozen=True)
class Resume:
    """Timed from building the loader to holding a batch, in a process that has done only its imports."""

    batches_before: int

    def measure(self, contender, corpus, effort):
        return 1 / isolated(seconds_to_resume, contender, corpus, *saved(contender, corpus, self.batches_before))

    def show(self, score):
        return f"{1 / score:.3g} s" if score <= 1 else f"{1000 / score:.3g} ms"


@cache
def saved(contender, corpus, batches):
    return isolated(state_and_next_batch, contender, corpus, batches)


def state_and_next_batch(contender, corpus, batches):
    loader = contender.build(corpus)
    epoch = iter(loader)
    next(islice(epoch, batches - 1, None))
    return loader.state_dict(), next(epoch).tolist()


def seconds_to_resume(contender, corpus, state, expected):
    contender.build(corpus)  # for its imports
    start = perf_counter()
    loader = contender.build(corpus)
    loader.load_state_dict(state)
    epoch = iter(loader)
    batch = next(epoch)
    seconds = perf_counter() - start
    require(batch.tolist() == expected, "not the batch that an uninterrupted run gave next")
    require(expected != sorted(expected), "not shuffled")
    return seconds


def ours(corpus):
    import feedline as fl

    return fl.source(range(COUNT)).shuffle(seed=0).batch(BATCH)


def drop_in(corpus):
    import torch

    from feedline.torch import DataLoader

    return DataLoader(range(COUNT), BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))


def with_stateful_loader(corpus):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(COUNT), BATCH, shuffle=True, generator=torch.Generator().manual_seed(0))


ROWS = (
    Row(
        17,
        "First batch after resuming half-way through 20M shuffled samples",
        Resume(batches_before=COUNT // BATCH // 2),
        lines=(loader_line(ours, 100), Line(Contender("`feedline.torch`", drop_in, "no workers"), 10)),
        peers=(Contender("StatefulDataLoader", with_stateful_loader, "no workers"),),
    ),
)

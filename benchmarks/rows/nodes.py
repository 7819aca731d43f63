"""What `ParallelMapper` itself costs, with a function that does next to nothing."""

import importlib
from functools import partial

from benchmarks.contest import CORES, Contender, Line, Row, grid, require
from benchmarks.throughput import Throughput, Truth

COUNT = 100_000


def add_one(x):
    return x + 1


def mapper(library, corpus, **options):
    nodes = importlib.import_module(f"{library}.nodes")
    return nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(range(COUNT)), add_one, CORES, **options))


def check(values):
    require(all(value == at + 1 for at, value in enumerate(values)), "wrong values")


def truth(corpus):
    return Truth(COUNT, check)


def row(title, target, **choices):
    ours = Line(Contender("`feedline.nodes`", partial(mapper, "feedline")), target)
    peers = grid("torchdata nodes", partial(mapper, "torchdata"), **choices)
    return Row(13, title, Throughput(truth, stride=256), lines=(ours,), peers=peers)


ROWS = (
    row("`ParallelMapper`, a cheap function, threads", 5, snapshot_frequency=(1, 1000)),
    row("The same, giving torchdata `prebatch`", None, prebatch=(64, 1024)),
)

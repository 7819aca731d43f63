"""The table of operators. A pipeline is a function of the list of elements."""

import asyncio
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import feedline as fl
from benchmarks.contest import Epochs
from benchmarks.operators import elements as el
from benchmarks.operators import peers
from benchmarks.operators.peers import BATCH, CONCURRENCY, WINDOW, extra, grain, indexed, read, stream
from benchmarks.rows.packing import documents_in

Pipeline = Callable[[list[Any]], Iterable[Any]]
PLAIN = "plain Python"
REBATCHED = 48
LANES = 16
NO_LIMIT = 10**9


@dataclass(frozen=True)
class Case:
    name: str  # on the command line; the variants of an operator share it
    variant: str
    ours: Pipeline
    peers: Mapping[str, Pipeline]
    check: Callable[[list[Any], Iterable[Any]], object] = el.in_order
    data: Callable[[bool], list[Any]] = el.values
    expected: Callable[[list[Any]], list[Any]] = list
    size: Callable[[Any], int] | None = None  # samples in an item
    fills_first: bool = False  # a whole epoch goes before the timing

    @property
    def target(self) -> float | None:
        return None if PLAIN in self.peers else 3


def plain(generator, **options):
    return {PLAIN: lambda data: Epochs(partial(generator, data, **options))}


def mix(make, data, **options):
    return fl.mix(list(map(make, el.three_to_one(data))), [3, 1], stop="all", **options)


def pack(method, data):
    return fl.source(data).pack({"ids": el.row_length(data)}, method)


def unchanged(element):
    return element


async def wait(element):
    await asyncio.sleep(peers.WAIT_SECONDS)
    return element


def rows_of(batches):
    return [row for batch in batches for row in batch]


def rows_in(batch):
    return len(batch["ids"])


def lanes(data):
    source = fl.source(data)
    return fl.lanes(LANES, lambda part: part(source))


def new_folder():
    return Path(tempfile.mkdtemp())


# fmt: off
CASES = (
    Case("mix", "indexed", partial(mix, fl.source), {"Grain": peers.grain_mix}, el.mixed),
    Case("mix", "streams", partial(mix, fl.iterate),
         {"Grain": peers.grain_stream_mix, "torchdata nodes": peers.nodes_mix}, el.mixed),
    Case("mix", "by tokens", partial(mix, fl.source, by=el.length),
         {"Grain, by samples (the nearest)": peers.grain_stream_mix}, el.mixed, el.documents),
    Case("concatenate", "", lambda data: fl.concatenate(map(fl.source, el.parts(data, 4))),
         {"Grain": lambda data: read(grain().MapDataset.concatenate(list(map(indexed, el.parts(data, 4)))))}),
    Case("zip", "", lambda data: fl.zip(fl.source(data), fl.source(data)),
         {"Grain": lambda data: read(extra().ZipMapDataset([indexed(data), indexed(data)]))}, el.paired),
    Case("interleave", "", lambda data: fl.interleave(map(fl.source, el.dealt(data, 4))),
         {f"Grain (buffer={size})": partial(peers.grain_interleave, buffer=size) for size in (64, 1024)}),
    Case("flat_map", "", lambda data: fl.source(data).flat_map(el.thrice),
         {"Grain": lambda data: extra().FlatMapIterDataset(stream(data), peers.grain_thrice())},
         expected=lambda data: rows_of(map(el.thrice, data))),
    Case("unbatch", "", lambda data: fl.source(data).unbatch(),
         {"Grain's flat map": peers.grain_unbatch, "torchdata nodes": peers.nodes_unbatch},
         data=el.batches, expected=rows_of),
    Case("rebatch", "", lambda data: fl.source(data).rebatch(REBATCHED),
         {"Grain": lambda data: extra().RebatchIterDataset(stream(data), REBATCHED),
          "torchdata nodes": partial(peers.nodes_unbatch, then_batch=REBATCHED)},
         partial(el.batched, REBATCHED), el.batches, rows_of, len),
    Case("shuffle", "window, indexed", lambda data: fl.source(data).shuffle(0, WINDOW),
         {"Grain": lambda data: read(extra().WindowShuffleMapDataset(indexed(data), window_size=WINDOW, seed=0))},
         el.shuffled),
    Case("shuffle", "window, stream", lambda data: fl.iterate(data).shuffle(0, WINDOW),
         {"Grain": lambda data: extra().WindowShuffleIterDataset(stream(data), window_size=WINDOW, seed=0)},
         el.shuffled),
    Case("cache", "in memory, filled", lambda data: fl.source(data).map(unchanged).cache(),
         {"Grain": lambda data: extra().CacheIterDataset(stream(data).map(unchanged))},
         data=el.few_values, fills_first=True),
    Case("skip_errors", "1% fail", lambda data: fl.source(data).map(el.fragile).skip_errors(NO_LIMIT),
         {"Grain, a map that catches (the nearest)": lambda data: read(indexed(data).map(peers.or_none))},
         expected=lambda data: [element for element in data if not el.fails(element)]),
    Case("pack", "first fit", partial(pack, "first_fit"),
         {f"Grain (bins={bins})": partial(peers.grain_first_fit, bins=bins) for bins in (32, 128)},
         el.packed, el.documents, size=documents_in),
    Case("pack", "concat, in rows", partial(pack, "concat"), {"Grain": peers.grain_concat},
         el.concatenated, el.documents, el.full_rows),
    Case("pad", "", lambda data: fl.source(data).batch(BATCH, collate=fl.pad()),
         {"Grain, a NumPy batch_fn (the nearest)": lambda data: read(indexed(data).batch(BATCH, batch_fn=peers.pad))},
         el.padded, el.documents, size=rows_in),
    Case("async", f"2 ms waits, {CONCURRENCY} at a time",
         lambda data: fl.source(data).map(wait, concurrency=CONCURRENCY),
         {"Grain's threads": lambda data: read(indexed(data).map(peers.wait), CONCURRENCY),
          "torchdata nodes' threads": peers.nodes_waiting}),
    Case("join", "", lambda data: fl.join(fl.source(data), fl.source(data[::-1]), el.number),
         plain(peers.plain_join), el.paired, partial(el.values, count=16_384)),
    Case("bucket", "", lambda data: fl.source(data).bucket(el.length, size=BATCH, window=WINDOW),
         plain(peers.plain_bucket), el.bucketed, el.documents, size=rows_in),
    Case("group", "runs of 8", lambda data: fl.source(data).group(el.run_number),
         plain(peers.plain_group), partial(el.batched, 8), size=len),
    Case("replace_errors", "1% fail", lambda data: fl.source(data).map(el.fragile).replace_errors(NO_LIMIT),
         plain(peers.plain_replace), expected=lambda data: [data[i + el.fails(x)] for i, x in enumerate(data)]),
    Case("cache", "on disk, filled", lambda data: fl.source(data).map(unchanged).cache(new_folder()),
         {PLAIN: lambda data: Epochs(partial(peers.plain_disk_cache, data, new_folder()))},
         data=el.few_values, fills_first=True),
    Case("lanes", f"{LANES}", lanes, plain(peers.plain_lanes, count=LANES)),
)
# fmt: on

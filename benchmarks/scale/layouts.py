"""What one rank reads and stores under each place for `shard`."""

import json
from time import process_time

import feedline as fl
from benchmarks.contest import require
from benchmarks.isolation import isolated
from benchmarks.report import table

WORLD_SIZES = (8, 512, 4096)
BATCH = 8
SECONDS = 3


class Counted:
    reads = 0

    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        self.reads += 1
        return index


def is_kept(number):
    return number % 11 != 0


def endless(source):
    return source.shuffle(seed=0).repeat()


LAYOUTS = {
    "Indexed, then `shard`": lambda source, *rank: endless(source).shard(*rank),
    "`filter`, then `shard`": lambda source, *rank: endless(source).filter(is_kept).shard(*rank),
    "4,096 `lanes` that filter": lambda source, *rank: fl.lanes(
        4096, lambda part: endless(part(source)).filter(is_kept)
    ).shard(*rank),
    "`shard`, then `filter`": lambda source, *rank: endless(source).shard(*rank).filter(is_kept),
}


def measure(layout, world_size):
    source, seen = Counted(), []
    loader = fl.Loader(LAYOUTS[layout](fl.source(source), world_size - 1, world_size).batch(BATCH), workers=0)
    start = process_time()
    for batch in loader:
        seen.append(batch)
        if (seconds := process_time() - start) > SECONDS:
            break
    count, state = BATCH * len(seen), loader.state_dict()
    require(len({number for batch in seen for number in batch.tolist()}) == count, "a sample came twice")
    size = len(json.dumps(state))
    whose = "its own" if "ranks" in state else "shared"
    return f"{source.reads / count:,.1f}", f"{seconds / count * 1e6:,.1f} µs", f"{size / 1e3:.1f} kB, {whose}"


def report():
    header = ["Layout", "Ranks", "Samples read for each one used", "CPU for each one used", "A rank's state"]
    return table(header, ([name, size, *isolated(measure, name, size)] for name in LAYOUTS for size in WORLD_SIZES))

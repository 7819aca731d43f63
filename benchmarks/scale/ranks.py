"""Many lanes, with one rank simulated at a time."""

import json
import re
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

import feedline as fl
from benchmarks.contest import require
from benchmarks.isolation import isolated
from benchmarks.memory import tree_bytes
from benchmarks.report import table
from benchmarks.rows.packing import ROW_LENGTH

LANES = 1024
WORLD_SIZES = (8, 64, 256)
OTHER_WORLD_SIZE = 128
BATCH = 4
SOURCE = fl.range(10**15)
WEIGHTS = {"a": 3, "b": 1}
MERGE_TARGET_SECONDS = 1
SMALL_WINDOW = 32  # for the states of all ranks, which have the same form with any window


def document(number):
    return {"ids": np.full(20 + number * 7919 % 601, number, np.int64)}


def count_tokens(sample):
    return len(sample["ids"])


def rank_dataset(rank, world_size, window=2048, shuffled=True):
    def lane(part):
        share = part(SOURCE).shuffle(seed=0).repeat() if shuffled else part(SOURCE)
        sources = dict.fromkeys(WEIGHTS, share.map(document))
        return fl.mix(sources, WEIGHTS, by=count_tokens).pack({"ids": ROW_LENGTH}, window=window)

    return fl.lanes(LANES, lane).shard(rank, world_size, remainder=None if shuffled else "uneven").batch(BATCH)


def batches_in_a_round(world_size):
    return LANES // world_size // BATCH


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_rank(world_size):
    """Seconds to the first batch and to a row from each lane, and bytes of memory and of state by then."""
    rank, times, batches = world_size - 1, [], []
    start = perf_counter()
    with fl.Loader(rank_dataset(rank, world_size)) as loader:
        for batch in islice(loader, batches_in_a_round(world_size)):
            times.append(perf_counter() - start)
            batches.append(batch["ids"].copy())
        figures = times[0], times[-1], peak_bytes(), tree_bytes(), len(json.dumps(loader.state_dict()))
    lanes = np.concatenate(batches)[:, 0] % LANES
    require(lanes.tolist() == list(range(rank, LANES, world_size)), "the rows are not from this rank's lanes")
    return figures


def after_a_round(rank, world_size):
    loader = fl.Loader(rank_dataset(rank, world_size, SMALL_WINDOW), workers=0)
    list(islice(loader, batches_in_a_round(world_size)))
    return loader


def merging(world_size):
    """Seconds to merge, and the merged state's bytes."""
    states = [after_a_round(rank, world_size).state_dict() for rank in range(world_size)]
    start = perf_counter()
    merged = fl.merge_states(states)
    seconds = perf_counter() - start
    resumed = fl.Loader(rank_dataset(1, OTHER_WORLD_SIZE, SMALL_WINDOW), workers=0)
    resumed.load_state_dict(merged)
    found, expected = (next(iter(loader))["ids"] for loader in (resumed, after_a_round(1, OTHER_WORLD_SIZE)))
    require(np.array_equal(found, expected), "not the batch that an uninterrupted run gave next")
    return seconds, len(json.dumps(merged))


def show_seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def line(world_size, runs):
    first, every_lane, peak, tree, state = np.median([isolated(one_rank, world_size) for _ in range(runs)], axis=0)
    merge, merged = isolated(merging, world_size)
    return [
        world_size,
        LANES // world_size,
        *map(show_seconds, (first, every_lane)),
        *(f"{size / 1e6:.0f} MB" for size in (peak, tree)),
        *(f"{size / 1e3:.1f} kB" for size in (state, merged)),
        show_seconds(merge),
        "met" if merge < MERGE_TARGET_SECONDS else "missed",
    ]


def report(runs):
    header = ["World size", "Lanes of a rank", "First batch", "A row from each lane", "Peak of the main process"]
    header += ["Then held, with workers", "A rank's state", "Merged state", "`merge_states`"]
    return table([*header, f"Under {MERGE_TARGET_SECONDS} s"], (line(size, runs) for size in WORLD_SIZES))

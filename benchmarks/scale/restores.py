"""The time from `load_state_dict` to a batch, early in a run and very late.

Nobody can read a billion rows for a benchmark. So a run is set down that far in, by `seek` or by writing
the counts into a state, and goes on for a thousand rows. The state that it then saves is the one timed.
"""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.contest import require
from benchmarks.isolation import isolated
from benchmarks.report import table
from benchmarks.rows.packing import ROW_LENGTH
from benchmarks.scale.ranks import BATCH, LANES, SOURCE, WEIGHTS, document, rank_dataset, show_seconds

NEAR, FAR = 10**3, 2**30
WINDOW = 2048
DOCUMENTS_IN_A_ROW = 8  # roughly


@dataclass(frozen=True)
class Job:
    title: str
    dataset: Callable[[], Any]
    position: Callable[[int], Any] | None = None  # after so many rows; None where `seek` gets there


def is_odd(number):
    return number % 2


def twice(number):
    return [2 * number, 2 * number + 1]


def window_start(rows, samples, parent):
    return [rows, samples // WINDOW, parent, 0, None, {}]


def filter_position(rows):
    return [rows, 2 * rows, 0]


def pack_position(rows):
    return window_start(rows, rows * DOCUMENTS_IN_A_ROW, rows * DOCUMENTS_IN_A_ROW)


def lanes_position(rows):
    turns = rows // LANES
    samples = turns * DOCUMENTS_IN_A_ROW
    inputs = [[name, weight, 0, samples * weight // sum(WEIGHTS.values())] for name, weight in WEIGHTS.items()]
    lane = window_start(turns, samples, [samples, None, [], 0, inputs, {}])
    return [0, LANES, [[number, turns, lane] for number in range(LANES)]]


JOBS = (
    Job("Indexed `shuffle`", lambda: SOURCE.shuffle(seed=0).batch(BATCH)),
    Job("`mix`", lambda: fl.mix([SOURCE.shuffle(seed=0), SOURCE.shuffle(seed=1)], [3, 1]).batch(BATCH)),
    Job("`filter`", lambda: SOURCE.filter(is_odd).batch(BATCH), filter_position),
    Job("`flat_map`", lambda: SOURCE.flat_map(twice).batch(BATCH), lambda rows: [rows, rows // 2, 0]),
    Job(
        "`filter`, window `shuffle`",
        lambda: SOURCE.filter(is_odd).shuffle(seed=0, window=WINDOW).batch(BATCH),
        lambda rows: window_start(rows, rows, filter_position(rows)),
    ),
    Job("`pack`", lambda: SOURCE.map(document).pack({"ids": ROW_LENGTH}).batch(BATCH), pack_position),
    Job("1,024 `lanes`, one rank of 256", lambda: rank_dataset(0, 256, shuffled=False), lanes_position),
)


def numbers_in(batch):
    return (batch["ids"][batch["ids_segment_ids"] > 0] if isinstance(batch, dict) else batch).tolist()


def state_and_next_batch(index, rows):
    job = JOBS[index]
    dataset = job.dataset()
    loader = fl.Loader(dataset, workers=0)
    if rows and job.position:
        state = {key: value for key, value in loader.state_dict().items() if key != "ranks"}
        loader.load_state_dict(state | {"epoch": 0, "position": json.dumps(job.position(rows))})
    elif rows:
        loader.seek(rows // BATCH)
    batches = iter(loader)
    list(islice(batches, NEAR // BATCH))
    state, following = loader.state_dict(), numbers_in(next(batches))
    if job.position:
        require(np.min(following) >= rows, "the run was not set down that far in")
    else:
        require(following == numbers_in(dataset[(rows + NEAR) // BATCH]), "seek went to another batch")
    return state, following


def seconds_to_resume(index, state, expected):
    with fl.Loader(JOBS[index].dataset()) as loader:
        start = perf_counter()
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = perf_counter() - start
        require(numbers_in(batch) == expected, "not the batch that an uninterrupted run gave next")
    return seconds


def line(index, runs):
    saved = [isolated(state_and_next_batch, index, rows) for rows in (0, FAR)]
    times = [[isolated(seconds_to_resume, index, *point) for point in saved] for _ in range(runs)]
    near, far = map(statistics.median, zip(*times, strict=True))
    return [JOBS[index].title, show_seconds(near), show_seconds(far), f"{far / near:.2f}x"]


def report(runs):
    header = ["First batch after `load_state_dict`", "After 10^3 rows", "After 10^9 rows", "Ratio"]
    return table(header, (line(index, runs) for index in range(len(JOBS))))

"""Row 1 on 2, 4, 8 and more cores, beside torchvision: python -m benchmarks.cores [CORPUS]. Linux only."""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.__main__ import own_corpus
from benchmarks.contest import Contender, Effort
from benchmarks.report import processor, table
from benchmarks.rows.photo_peers import with_torchvision
from benchmarks.rows.photos import ROWS

RUNS, EFFORT = 3, Effort(2)


def line(corpus, cores):
    os.sched_setaffinity(0, cores)  # each run is a child process, which inherits it
    row = ROWS[0]
    peer = Contender("torchvision", partial(with_torchvision, True, decoder="decode_image", workers=len(cores)))
    runs = [[row.workload.measure(one, corpus, EFFORT) for one in (row.lines[0].contender, peer)] for _ in range(RUNS)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(len(cores), runs, file=sys.stderr)
    return [len(cores), row.workload.show(ours), row.workload.show(theirs), f"{ours / theirs:.2f}x"]


if __name__ == "__main__":
    corpus, cores = Path(sys.argv[1]).resolve() if sys.argv[1:] else own_corpus(0), sorted(os.sched_getaffinity(0))
    lines = [line(corpus, cores[: 1 << power]) for power in range(1, len(cores).bit_length())]
    print(table(["Cores", "`fl.Loader`", "torchvision v2, a worker for each core", "Ratio"], lines))
    print(processor())

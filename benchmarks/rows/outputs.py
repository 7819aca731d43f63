"""What handing batches over as a framework's arrays costs, on the first row's work."""

from functools import partial

from benchmarks.contest import CORES, Contender, Line, Row, in_loader
from benchmarks.rows.photo_truth import training_truth
from benchmarks.rows.photos import batch_size, training
from benchmarks.throughput import Throughput


def contender(output):
    return Contender("`fl.Loader`", partial(in_loader, training, output=output), f'output="{output}"')


ROWS = (
    Row(
        "outputs",
        "Row 1 as torch tensors and JAX arrays",
        Throughput(training_truth, batch_size, stride=2 * CORES),
        lines=(Line(contender("torch"), 0.95), Line(contender("jax"), 0.95)),
        peers=(contender("numpy"),),
    ),
)

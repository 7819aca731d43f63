"""The training job of `photos.py` on a Ray cluster with this machine's cores, beside Ray Data."""

import os
import tempfile
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks.contest import CORES, Contender, Epochs, Line, Row, grid, in_loader
from benchmarks.isolation import isolated
from benchmarks.rows.photo_truth import BATCH, MEAN, STD, TRAINING_SIZE, labelled_files, training_truth
from benchmarks.rows.photos import batch_size, training
from benchmarks.throughput import Throughput, find_truth

# Ray probes outside addresses, so it gets a network that has only loopback.
LOOPBACK_ONLY = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
EPOCHS = 20  # in one pass of Ray Data, which then pays for its start only once


@dataclass(frozen=True)
class OnCluster(Throughput):
    def measure(self, contender, corpus, effort):
        truth = find_truth(self.truth, corpus)
        return isolated(self.run_on_cluster, contender, corpus, effort, truth, within=LOOPBACK_ONLY)

    def run_on_cluster(self, *arguments):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=os.urandom(32).hex(), RAY_TMPDIR=folder)
            import ray

            ray.init("local", num_cpus=CORES, include_dashboard=False)
            try:
                return self.run(*arguments)
            finally:
                ray.shutdown()


@cache
def torchvision_steps():
    import torch
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps = [v2.RandomResizedCrop(TRAINING_SIZE, antialias=True), v2.RandomHorizontalFlip()]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)])


def load_photos(batch):
    from torchvision.io import decode_image

    images = np.empty((len(batch["cls"]), 3, TRAINING_SIZE, TRAINING_SIZE), np.float32)
    for image, path in zip(images, batch["path"], strict=True):
        image[:] = torchvision_steps()(decode_image(path, mode="RGB")).numpy()
    return {"jpg": images, "cls": batch["cls"]}


class LoadPhotos:
    def __call__(self, batch):
        return load_photos(batch)


def with_ray_data(corpus, workers, batches_in_a_block):
    """At its fastest: paths are shuffled and not images, and each batch is made in one piece, and never cut."""
    import pyarrow as pa
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    files, size = labelled_files(corpus), BATCH * batches_in_a_block
    paths, labels = map(np.array, zip(*files, strict=True))
    compute = {"compute": ray.data.ActorPoolStrategy(size=CORES)} if workers == "actors" else {}
    function = LoadPhotos if compute else load_photos

    def endless():
        rng = np.random.default_rng(0)
        while True:
            orders = [rng.permutation(len(files)) for _ in range(EPOCHS)]
            blocks = [order[first : first + size] for order in orders for first in range(0, len(files), size)]
            dataset = ray.data.from_arrow([pa.table({"path": paths[block], "cls": labels[block]}) for block in blocks])
            dataset.context.execution_options.preserve_order = True
            yield from dataset.map_batches(function, batch_size=None, **compute).iter_batches(batch_size=None)

    blocks = endless()

    def epoch():
        wanted = len(files)
        while wanted > 0:
            block = next(blocks)
            wanted -= len(block["cls"])
            for first in range(0, len(block["cls"]), BATCH):
                yield {name: column[first : first + BATCH] for name, column in block.items()}

    return Epochs(epoch)


ROWS = (
    Row(
        "ray",
        "Row 1 on a Ray cluster",
        OnCluster(training_truth, batch_size, stride=2 * CORES),
        lines=(Line(Contender("`fl.Loader`", partial(in_loader, training, method="ray"), 'method="ray"'), 2),),
        peers=grid("Ray Data with torchvision", with_ray_data, workers=("tasks", "actors"), batches_in_a_block=(1, 2)),
    ),
)

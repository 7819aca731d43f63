"""Getting batches out of two worker processes. The samples are ready-made, so that transport is the cost."""

from functools import partial

import numpy as np

from benchmarks.contest import Contender, Epochs, Line, Row, grid, in_loader, require
from benchmarks.throughput import Throughput, Truth

WORKERS = 2


class Samples:
    """A user's dataset: dicts of an array, a label and an index."""

    def __init__(self, count, shape, distinct, batch):
        self.count, self.distinct, self.batch = count, distinct, batch
        self.arrays = list(np.random.default_rng(0).random((distinct, *shape), dtype=np.float32))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": self.arrays[index % self.distinct], "label": index % 10, "index": index}


LARGE = partial(Samples, count=12_800, shape=(3, 224, 224), distinct=3, batch=64)
SMALL = partial(Samples, count=256_000, shape=(16,), distinct=101, batch=32)


def batched(make_samples, corpus):
    import feedline as fl

    samples = make_samples()
    return fl.source(samples).batch(samples.batch)


def ours(make_samples, corpus):
    return in_loader(partial(batched, make_samples), corpus, workers=WORKERS, method="process")


def drop_in(make_samples, corpus, **options):
    from feedline.torch import DataLoader

    samples = make_samples()
    return DataLoader(samples, samples.batch, **options)


def checkpointing(corpus, take_state):
    loader = ours(SMALL, corpus)

    def epoch():
        for batch in loader:
            if take_state:
                loader.state_dict()
            yield batch

    return Epochs(epoch)


def numpy_collate(samples):
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def with_torch(make_samples, corpus, collate, prefetch_factor):
    from torch.utils.data import DataLoader

    samples = make_samples()
    return DataLoader(
        samples,
        samples.batch,
        num_workers=WORKERS,
        persistent_workers=True,
        prefetch_factor=prefetch_factor,
        # Arrays are pickled, whereas each tensor takes a new piece of shared memory.
        collate_fn={"default": None, "numpy": numpy_collate}[collate],
    )


def with_grain(make_samples, corpus, buffer):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read absl's flags
    samples = make_samples()
    batches = grain.MapDataset.source(samples).batch(samples.batch)
    # Grain starts new workers for each pass, so one endless pass is cut into epochs.
    endless = batches.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    running = iter(endless.mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=buffer)))
    return Epochs(lambda: (next(running) for _ in range(len(batches))))


def check(make_samples, batches):
    samples = make_samples()
    for number, batch in enumerate(batches):
        indices = np.arange(samples.batch) + number * samples.batch
        x = np.asarray(batch["x"])
        require(np.array_equal(np.asarray(batch["index"]), indices), f"wrong indices in batch {number}")
        require(np.array_equal(np.asarray(batch["label"]), indices % 10), f"wrong labels in batch {number}")
        require(x.dtype == np.float32 and len(x) == samples.batch, f"x is {x.dtype}{x.shape}")
        same = (np.array_equal(got, samples[index]["x"]) for got, index in zip(x, indices, strict=True))
        require(all(same), f"wrong arrays in batch {number}")


def truth(make_samples, corpus):
    return Truth(len(make_samples()), partial(check, make_samples))


def batch_size(batch):
    return len(batch["index"])


def drop_in_lines(make_samples, target):
    build = partial(drop_in, make_samples)
    (default,) = grid("`feedline.torch`", build, num_workers=[WORKERS])
    (persistent,) = grid("`feedline.torch`", build, num_workers=[WORKERS], persistent_workers=[True])
    return Line(default, target), Line(persistent, target)


def row(number, title, make_samples, stride, target, peers, with_drop_in=True):
    loader = Contender("`fl.Loader`", partial(ours, make_samples), f"workers={WORKERS}, method=process")
    workload = Throughput(partial(truth, make_samples), batch_size, stride)
    others = drop_in_lines(make_samples, target) if with_drop_in else ()
    return Row(number, title, workload, lines=(Line(loader, target), *others), peers=peers)


def torch_peers(make_samples, collate):
    return grid("torch", partial(with_torch, make_samples), collate=[collate], prefetch_factor=(2, 8))


def stock_peers(make_samples):
    grain = grid("Grain", partial(with_grain, make_samples), buffer=(1, 8))
    return torch_peers(make_samples, "default") + grain


SMALL_ROW = row(9, "Small dicts from 2 processes, batch 32", SMALL, 32, 10, stock_peers(SMALL))
ROWS = (
    row(8, "600 kB samples from 2 processes, batch 64", LARGE, WORKERS, 5, stock_peers(LARGE)),
    SMALL_ROW,
    # Writing one's own collation changes torch's rate so much that both comparisons are shown.
    row(
        9, "The same, giving torch a NumPy `collate_fn`", SMALL, 32, 10, torch_peers(SMALL, "numpy"), with_drop_in=False
    ),
    Row(
        18,
        "Row 9 with `state_dict()` after every batch",
        SMALL_ROW.workload,
        lines=(Line(Contender("`fl.Loader`", partial(checkpointing, take_state=True)), target=0.9),),
        peers=(Contender("The same, taking no state", partial(checkpointing, take_state=False)),),
    ),
)

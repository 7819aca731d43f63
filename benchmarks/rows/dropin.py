"""`feedline.torch.DataLoader` on stock datasets. Its batches must be torch's, bit for bit."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from benchmarks.contest import Contender, Line, Row, grid, require
from benchmarks.corpus import PHOTOS, fashion_mnist_root
from benchmarks.isolation import isolated
from benchmarks.rows.photo_truth import MEAN, STD
from benchmarks.throughput import Throughput, Truth

WORKERS = 2


@dataclass(frozen=True)
class Job:
    dataset: Callable[[Path], object]
    batch: int


def fashion_mnist(corpus):
    from torchvision import datasets, transforms

    steps = [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]
    return datasets.FashionMNIST(fashion_mnist_root(corpus), transform=transforms.Compose(steps))


def tensors(corpus):
    import torch

    return torch.utils.data.TensorDataset(torch.rand(200_000, 32), torch.randint(10, (200_000,)))


def image_folder(corpus):
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    return datasets.ImageFolder(corpus / PHOTOS, transforms.Compose(steps))


def seeded(loader_class, job, corpus, **options):
    import torch

    torch.manual_seed(0)
    return loader_class(job.dataset(corpus), job.batch, shuffle=True, **options)


def ours(job, corpus, num_workers):
    from feedline.torch import DataLoader

    return seeded(DataLoader, job, corpus, num_workers=num_workers)


def with_torch(job, corpus, num_workers, **options):
    from torch.utils.data import DataLoader

    return seeded(DataLoader, job, corpus, num_workers=num_workers, **options)


def fingerprint(batch):
    parts = [(type(x), x.dtype, x.shape, hashlib.sha256(x.contiguous().numpy()).hexdigest()) for x in batch]
    return repr((type(batch), parts))


def batch_size(batch):
    return len(batch[1])


def torch_epoch(job, corpus, num_workers):
    loader = with_torch(job, corpus, num_workers)
    return len(loader.dataset), [fingerprint(batch) for batch in loader]


def check(expected, batches):
    for number, batch in enumerate(batches):
        require(number < len(expected) and fingerprint(batch) == expected[number], f"batch {number} is not torch's")


@cache
def truth(job, num_workers, corpus):
    samples, expected = isolated(torch_epoch, job, corpus, num_workers)
    return Truth(samples, partial(check, expected))


@dataclass(frozen=True)
class SameAsTorch:
    """Throughput, checked against torch with as many workers, since random transforms depend on their number."""

    job: Job
    stride: int

    def throughput(self, num_workers):
        return Throughput(partial(truth, self.job, num_workers), batch_size, self.stride)

    def measure(self, contender, corpus, effort):
        return self.throughput(contender.build.keywords["num_workers"]).measure(contender, corpus, effort)

    def show(self, score):
        return self.throughput(0).show(score)


def row(number, title, job, stride, targets):
    """`targets` has an entry for each worker count of ours that is shown."""
    lines = tuple(
        Line(Contender("`feedline.torch`", partial(ours, job, num_workers=count), f"num_workers={count}"), target)
        for count, target in targets.items()
    )
    peer = partial(with_torch, job)
    inline = grid("torch", peer, num_workers=[0])
    pooled = grid("torch", peer, num_workers=[WORKERS], persistent_workers=[True], prefetch_factor=(2, 8))
    return Row(number, title, SameAsTorch(job, stride), lines, inline + pooled)


ROWS = (
    row(10, "Fashion-MNIST, `ToTensor`, `Normalize`, batch 64", Job(fashion_mnist, 64), 32, {0: 30, WORKERS: None}),
    row(11, "`TensorDataset`, batch 256", Job(tensors, 256), 32, {0: 20, WORKERS: None}),
    row(12, "`ImageFolder`, random crop to 224, flip, normalise", Job(image_folder, 64), WORKERS, {WORKERS: 1.5}),
)

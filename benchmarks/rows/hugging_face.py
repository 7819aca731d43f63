"""A memory-mapped Hugging Face Dataset of token rows, shuffled into batches of tensors."""

from functools import partial

import numpy as np

from benchmarks.contest import CORES, Epochs, Row, grid, inline_line, loader_line, require
from benchmarks.throughput import Throughput, Truth

SAMPLES, LENGTH, BATCH = 20_000, 256, 64


def opened(corpus):
    import datasets

    if not (folder := corpus / "token_rows").exists():
        numbers = np.arange(SAMPLES, dtype=np.int32)
        columns = {"number": numbers, "ids": numbers[:, None] + numbers[:LENGTH]}
        datasets.Dataset.from_dict(columns).save_to_disk(draft := corpus / "token_rows.partial")
        draft.replace(folder)
    return datasets.load_from_disk(folder).with_format("torch")


def with_feedline(corpus):
    import feedline as fl

    return fl.source(opened(corpus)).shuffle(seed=0).batch(BATCH)


def with_own_loop(corpus):
    return Epochs(partial(opened(corpus).shuffle(seed=0, keep_in_memory=True).iter, BATCH))


def with_torch(corpus, workers):
    from torch.utils.data import DataLoader

    return DataLoader(opened(corpus), BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def check(batches):
    seen = []
    for batch in batches:
        numbers = batch["number"].numpy()
        require(np.array_equal(batch["ids"].numpy(), numbers[:, None] + np.arange(LENGTH)), "a row is wrong")
        seen += numbers.tolist()
    require(len(set(seen)) == len(seen) and seen != sorted(seen), "rows are repeated, or not shuffled")


def truth(corpus):
    return Truth(SAMPLES, check)


def batch_size(batch):
    return len(batch["number"])


ROWS = (
    Row(
        "datasets",
        "Hugging Face Dataset, 256 tokens a row, shuffled, batch 64 of tensors",
        Throughput(truth, batch_size),
        lines=(loader_line(with_feedline), inline_line(with_feedline)),
        peers=grid("Dataset.iter", with_own_loop) + grid("torch DataLoader", with_torch, workers=(0, CORES)),
    ),
)

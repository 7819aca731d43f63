"""`device="cuda"` beside torch's `pin_memory=True` with `.to(non_blocking=True)`: python -m benchmarks.device

Samples cost next to nothing to make, so the way to the GPU is what is timed. Without a GPU it does nothing.
"""

import statistics
import sys
from functools import partial
from itertools import islice
from time import perf_counter

import numpy as np
import torch

import feedline as fl
from benchmarks.contest import CORES, require
from benchmarks.isolation import isolated

BATCH, SHAPE = 64, (3, 224, 224)
WARM_UP, SECONDS, RUNS = 50, 1.5, 3
PRODUCTS = (0, 40)  # of two 4096 x 4096 matrices in each step


class Images:
    def __len__(self):
        return 1 << 22

    def __getitem__(self, index):
        return np.full(SHAPE, index, np.float32)


def with_feedline():
    return iter(fl.Loader(fl.source(Images()).batch(BATCH), output="torch", device="cuda"))


def with_torch(workers):
    loader = torch.utils.data.DataLoader(Images(), BATCH, num_workers=workers, pin_memory=True)
    return (batch.to("cuda", non_blocking=True) for batch in loader)


def rates(build):
    """Batches a second, for each length of step. Every value of every batch is checked."""
    batches, ranges, results = build(), [], []
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def train(steps, products):
        for batch in islice(batches, steps):
            ranges.append(torch.stack(batch.flatten(1).aminmax(dim=1)))
            for _ in range(products):
                matrix @ matrix

    for products in PRODUCTS:
        train(WARM_UP, products)
        torch.cuda.synchronize()
        start, before = perf_counter(), len(ranges)
        while perf_counter() - start < SECONDS:
            train(10, products)
        torch.cuda.synchronize()
        results.append((len(ranges) - before) / (perf_counter() - start))
    seen = torch.cat(ranges, dim=1).cpu()
    require((seen == torch.arange(seen.shape[1])).all(), "wrong values")
    return results


def measure(name, build):
    results = isolated(rates, build)
    print(name, results, file=sys.stderr)
    return results


def main():
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    contenders = {'`fl.Loader`, `device="cuda"`': with_feedline}
    for workers in sorted({max(CORES // share, 1) for share in (4, 2, 1)}):
        contenders[f"torch, `num_workers={workers}`"] = partial(with_torch, workers)
    runs = [{name: measure(name, build) for name, build in contenders.items()} for _ in range(RUNS)]
    print(f"{torch.cuda.get_device_name()}, {CORES} cores, torch {torch.__version__}. Batches a second.\n")
    print("| |", " | ".join(f"{products} products a step" for products in PRODUCTS), "|")
    print("|---" * (len(PRODUCTS) + 1) + "|")
    for name in contenders:
        columns = zip(*(run[name] for run in runs), strict=True)
        cells = (f"{statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in columns)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    from benchmarks import device  # so that its functions are pickled under their module's name

    device.main()

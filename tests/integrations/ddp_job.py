"""A training job for torchrun. Its arguments: a name for its log, and the step at which the last rank is killed."""

import json
import os
import signal
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import feedline as fl

GLOBAL_BATCH, EPOCHS, SAVED_AT = 8, 2, 5


def example(number, rng):
    x = np.sin(number * np.arange(1, 5)) + rng.normal(0, 0.1, 4)
    return {"id": number, "x": x, "y": x[:1] - x[3:]}


def loaders(rank, world_size):
    """The same on every rank; a stream before `shard`; lanes."""
    numbers = fl.range(96)
    lanes = fl.lanes(4, lambda part: part(numbers).shuffle(seed=1).filter(lambda n: n % 5).repeat())
    shares = {
        "indexed": numbers.shuffle(seed=0).shard(rank, world_size, remainder="drop"),
        "filtered": fl.range(144).shuffle(seed=2).filter(lambda n: n % 3).shard(rank, world_size, remainder="drop"),
        "lanes": lanes.shard(rank, world_size),
    }
    return {
        name: fl.Loader(share.random_map(example, seed=0).batch(GLOBAL_BATCH // world_size), output="torch")
        for name, share in shares.items()
    }


def train(log, killed_at=None, resume=False):
    rank, world_size = fl.torch.data_parallel()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1, dtype=torch.float64)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    data = loaders(rank, world_size)
    checkpoint = {"model": model, "step": 0, **data, "lanes": fl.torch.Gathered(data["lanes"])}
    if resume:
        dcp.load(checkpoint, checkpoint_id="checkpoint")
    for _ in range(data["indexed"].epoch, EPOCHS):
        for batches in zip(*data.values(), strict=False):
            model.zero_grad()
            x, y = (torch.cat([batch[field] for batch in batches]) for field in "xy")
            (wrapped(x) - y).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
            checkpoint["step"] += 1
            log({"step": checkpoint["step"], "rank": rank, "ids": [batch["id"].tolist() for batch in batches]})
            if checkpoint["step"] == SAVED_AT and killed_at:
                dcp.save(checkpoint, checkpoint_id="checkpoint")
            if checkpoint["step"] == killed_at and rank == world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
    return torch.cat([weight.flatten() for weight in model.parameters()]).tolist()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    name, killed_at = sys.argv[1], int(sys.argv[2])
    with open(f"{name}-{dist.get_rank()}.jsonl", "w", buffering=1) as file:
        weights = train(lambda entry: print(json.dumps(entry), file=file), killed_at, resume=not killed_at)
    if dist.get_rank() == 0:
        print(json.dumps(weights))
    dist.destroy_process_group()

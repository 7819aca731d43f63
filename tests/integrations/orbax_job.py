"""One process of a JAX job. It saves or resumes each pipeline, and writes down the global batches that it saw."""

import json
import sys
import threading
import time
from itertools import chain, islice, repeat
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from feedline.integrations.orbax import Checkpointable

STOP, STEPS, GLOBAL_BATCH = 2, 12, 8  # an epoch of the finite data has 6 steps

action, folder, port = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
rank, size = int(sys.argv[4]), int(sys.argv[5])
if size > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
if rank:  # A slow disk: the first process must not close the checkpoint before this one has written.
    write_text = epath.Path.write_text
    epath.Path.write_text = lambda *arguments: time.sleep(0.3) or write_text(*arguments)
mesh = Mesh(np.array(jax.devices()), ("data",))
rows = NamedSharding(mesh, PartitionSpec("data"))
everywhere = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))

numbers = fl.range(50).shuffle(seed=0)
PIPELINES = {
    "indexed": numbers.shard(rank, size, remainder="drop"),
    "lanes": fl.lanes(4, lambda part: part(fl.range(50)).shuffle(seed=0).repeat().filter(bool)).shard(rank, size),
    "own": numbers.repeat().shard(rank, size).filter(lambda x: x % 3),
}


def loader_of(dataset):
    return fl.Loader(dataset.batch(GLOBAL_BATCH // size, drop_remainder=True), output="jax", device=rows)


def take(batches, count):
    return [everywhere(batch).tolist() for batch in islice(batches, count)]


def run(name, loader):
    path, batches = folder / name, chain.from_iterable(repeat(loader))
    if action == "save":
        seen = take(batches, STOP)
        saving = ocp.save_checkpointables_async(path, {"data": Checkpointable(loader)})
        seen += take(batches, STEPS - STOP)  # these must not reach the checkpoint
        saving.result()
        return seen
    try:
        ocp.load_checkpointables(path, {"data": Checkpointable(loader)})
    except fl.StateError as error:
        return str(error)
    assert any(thread.name == "feedline-sender" for thread in threading.enumerate())
    return take(batches, STEPS - STOP)


results = {}
for name, dataset in PIPELINES.items():
    with loader_of(dataset) as loader:
        results[name] = run(name, loader)
if size > 1:
    with pytest.raises(ValueError, match="uneven"):
        loader_of(numbers.shard(rank, size, remainder="uneven"))
    with pytest.raises(ValueError, match="drop_remainder"):
        list(fl.Loader(PIPELINES["indexed"].batch(4), output="jax", device=rows))
(folder / f"seen-{rank}.json").write_text(json.dumps(results))

"""Fits a line on all of JAX's devices, with Orbax checkpoints. Stop it and run it again: it goes on exactly.

JAX_NUM_CPU_DEVICES=4 python examples/jax_training.py checkpoints --steps 100
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from feedline.integrations.orbax import Checkpointable

GLOBAL_BATCH = 64
SAVE_EVERY = 10


def make_dataset():
    x = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    samples = fl.source({"x": x, "y": x @ np.float32([1, -2, 3])}).shuffle(seed=0).repeat()
    return samples.shard(jax.process_index(), jax.process_count()).batch(GLOBAL_BATCH // jax.process_count())


@jax.jit
def train_step(weights, batch):
    loss, gradient = jax.value_and_grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(weights)
    return weights - 0.05 * gradient, loss


def train(folder, steps):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    loader = fl.Loader(make_dataset(), output="jax", device=NamedSharding(mesh, PartitionSpec("data")))
    model = {"weights": jax.device_put(np.zeros(3, np.float32), NamedSharding(mesh, PartitionSpec()))}
    items = {"model": model, "data": Checkpointable(loader)}
    with loader, ocp.training.Checkpointer(folder) as checkpointer:
        done = checkpointer.latest.step if checkpointer.latest else 0
        if done:
            model.update(checkpointer.load_checkpointables(done, items)["model"])
        # The steps come first, so that no batch is taken after the last.
        for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
            model["weights"], loss = train_step(model["weights"], batch)
            if step % SAVE_EVERY == 0:
                checkpointer.save_checkpointables_async(step, items)
                print(f"step {step}: loss {loss:.6f}, weights {model['weights']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    train(arguments.folder.resolve(), arguments.steps)

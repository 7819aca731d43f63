"""Trains a small classifier twice: once in one go, and once killed half-way and resumed with other workers.

The two runs end with the same weights, bit for bit. Run it with `make demo`.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
from demo_data import Images, UnfitData, open_shards, write_digits
from tqdm import tqdm

import feedline as fl

SIZE = 16
PIXELS = {"size": SIZE, "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
EPOCHS = 5  # an odd number, so that half-way is in the middle of an epoch
LEARNING_RATE = 0.02
CHECKPOINT_EVERY = 5  # steps


def training_batches(images: Images):
    load = fl.vision.LoadImage(images.field, crop="random", scale=(0.8, 1.0), **PIXELS)
    return images.train.shuffle(seed=0).random_map(load, seed=0).map(fl.decode).batch(32)


def train(images: Images, workers: int, checkpoint: Path, after_step=None) -> np.ndarray:
    """Goes on from `checkpoint` if there is one."""
    weights, step = np.zeros((3 * SIZE * SIZE, len(images.classes)), np.float32), 0
    with fl.Loader(training_batches(images), workers=workers) as loader:
        if checkpoint.exists():
            weights, step, state = load_checkpoint(checkpoint)
            loader.load_state_dict(state)
        with tqdm(total=EPOCHS * len(loader), initial=step, unit="batch", ncols=80, mininterval=0.02) as bar:
            for _ in range(loader.epoch, EPOCHS):
                for batch in loader:
                    weights -= LEARNING_RATE * gradient(weights, *features_and_labels(images, batch))
                    step += 1
                    if step % CHECKPOINT_EVERY == 0:
                        save_checkpoint(checkpoint, weights, step, loader.state_dict())
                    bar.update()
                    if after_step:
                        after_step(step)
    return weights


def features_and_labels(images: Images, batch: dict) -> tuple[np.ndarray, np.ndarray]:
    pixels = batch[images.field]
    return pixels.reshape(len(pixels), -1), np.searchsorted(images.classes, batch["cls"])


def gradient(weights: np.ndarray, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of the cross-entropy of a softmax regression."""
    logits = features @ weights
    errors = np.exp(logits - logits.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(len(labels)), labels] -= 1
    return features.T @ errors / len(labels)


def accuracy(images: Images, weights: np.ndarray) -> float:
    load = fl.vision.LoadImage(images.field, crop="center", **PIXELS)
    right = 0
    for batch in images.test.map(load).map(fl.decode).batch(256):
        features, labels = features_and_labels(images, batch)
        right += np.sum((features @ weights).argmax(axis=1) == labels)
    return right / len(images.test)


def save_checkpoint(path: Path, weights: np.ndarray, step: int, state: dict) -> None:
    draft = path.with_suffix(".draft.npz")
    np.savez(draft, weights=weights, step=step, state=json.dumps(state))
    draft.replace(path)  # atomic: a kill leaves the old checkpoint or the new one


def load_checkpoint(path: Path) -> tuple[np.ndarray, int, dict]:
    with np.load(path, allow_pickle=False) as saved:
        return saved["weights"], int(saved["step"]), json.loads(str(saved["state"]))


def train_until_killed(images: Images, checkpoint: Path, last_step: int, parent) -> None:
    def wait_for_the_kill(step: int) -> None:
        if step == last_step:
            parent.send("half-way")
            parent.recv()

    tqdm.set_lock(threading.RLock())  # its own lock is a named semaphore, which a kill would leave behind
    train(images, workers=2, checkpoint=checkpoint, after_step=wait_for_the_kill)


def train_and_kill(images: Images, checkpoint: Path, last_step: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(
        target=train_until_killed, args=(images, checkpoint, last_step, theirs)
    )
    child.start()
    theirs.close()  # so that a crash of the child ends the wait below
    try:
        ours.recv()
    finally:
        child.kill()  # SIGKILL: no handler runs, and nothing is flushed or closed
        child.join()
    print(f"\n   Killed after step {last_step} (exit code {child.exitcode}).")


def compare_runs(images: Images, folder: Path) -> bool:
    steps = len(training_batches(images))
    saved_step = EPOCHS * steps // 2 // CHECKPOINT_EVERY * CHECKPOINT_EVERY
    checkpoint = folder / "killed.npz"

    print("\n1. Training in one go, with no workers.")
    expected = train(images, workers=0, checkpoint=folder / "whole.npz")

    print("\n2. Training again with 2 workers, in a process that gets killed.")
    train_and_kill(images, checkpoint, last_step=saved_step + 3)

    epoch, batch = divmod(saved_step, steps)
    print(f"\n3. Resuming with 3 workers from step {saved_step}: {batch} of {steps} batches into epoch {epoch}.")
    resumed = train(images, workers=3, checkpoint=checkpoint)

    print(f"\nAccuracy on {len(images.test)} held-out images: {accuracy(images, resumed):.1%}")
    return resumed.tobytes() == expected.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="your own tar shards of jpg or png, and cls: a folder, file or glob")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # keeps the lines in order with the progress bars

    with tempfile.TemporaryDirectory() as folder:
        try:
            images = open_shards(arguments.data or write_digits(Path(folder)))
        except UnfitData as error:
            parser.exit(2, f"{error}\n")
        origin = arguments.data or "scikit-learn's handwritten digits, in tar shards"
        print(f"{len(images.train)} training images of {len(images.classes)} classes, from {origin}.")
        identical = compare_runs(images, Path(folder))
    if not identical:
        sys.exit("The weights DIFFER from those of the uninterrupted run.")
    print("The weights equal those of the uninterrupted run, bit for bit.")


if __name__ == "__main__":
    main()

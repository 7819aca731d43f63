"""JPEG files to batches of labels and antialiased, normalised float32 CHW images."""

from functools import partial

from benchmarks.contest import CORES, Row, grid, inline_line, loader_line
from benchmarks.corpus import PHOTO_SHARDS, shards
from benchmarks.rows.photo_peers import with_dali, with_torchvision
from benchmarks.rows.photo_truth import (
    BATCH,
    MEAN,
    STD,
    THUMBNAIL_SIZE,
    TRAINING_SIZE,
    thumbnail_truth,
    training_truth,
)
from benchmarks.throughput import Throughput


def training(corpus):
    import feedline as fl

    load = fl.vision.LoadImage("jpg", size=TRAINING_SIZE, crop="random", flip=True, mean=MEAN, std=STD)
    samples = fl.read(shards(corpus, PHOTO_SHARDS), fl.Tar(fields=["jpg", "cls"]))
    return samples.shuffle(seed=0).random_map(load, seed=0).map(fl.decode).batch(BATCH)


def thumbnails(corpus):
    import feedline as fl

    load = fl.vision.LoadImage("jpg", size=THUMBNAIL_SIZE, crop="center", mean=MEAN, std=STD)
    samples = fl.read(shards(corpus, PHOTO_SHARDS), fl.Tar(fields=["jpg", "cls"]))
    return samples.map(load).map(fl.decode).batch(BATCH)


def batch_size(batch):
    return len(batch["cls"])


def row(number, title, dataset, truth, augment):
    dali, torchvision = partial(with_dali, augment), partial(with_torchvision, augment)
    return Row(
        number,
        title,
        Throughput(truth, batch_size, stride=2 * CORES),  # workers that start together deliver together
        lines=(loader_line(dataset, 2), inline_line(dataset)),
        peers=grid("DALI on CPU", dali, reader=("file", "webdataset"), threads=(CORES, 2 * CORES))
        + grid("torchvision v2", torchvision, decoder=("decode_image", "PIL"), workers=(CORES, 2 * CORES)),
    )


ROWS = (
    row(1, "JPEG, random crop to 224, flip, normalise, batch 64", training, training_truth, augment=True),
    row(2, "JPEG, resize and centre crop to 64, normalise", thumbnails, thumbnail_truth, augment=False),
)

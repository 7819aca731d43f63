"""The demo's input: tar shards in which each sample is an image and a class number."""

import io
import math
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import feedline as fl

IMAGE_FIELDS = ("jpg", "jpeg", "png")
FEWEST_SAMPLES = 100
MOST_SAMPLES = 2500  # of larger data an evenly spread part is used, to keep the demo short
SHARDS = 4


@dataclass(frozen=True)
class Images:
    train: fl.MapDataset
    test: fl.MapDataset
    field: str
    classes: list[int]


class UnfitData(Exception):
    def __init__(self, paths: str, reason: str) -> None:
        super().__init__(
            f"Cannot use {paths}: {reason}\n"
            f"The demo needs uncompressed tar shards of {FEWEST_SAMPLES} samples or more. Each sample is an "
            "image (KEY.jpg throughout, or KEY.png) and a class number as text (KEY.cls)."
        )


def write_digits(folder: Path) -> str:
    """Writes the 1,797 handwritten digits that come with scikit-learn, and returns the shards' pattern."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"digits-{shard}.tar", "w") as tar:
            for index in range(shard, len(digits.images), SHARDS):
                png = io.BytesIO()
                Image.fromarray((digits.images[index] * 255 / 16).astype(np.uint8)).save(png, "PNG")
                add_member(tar, f"{index:04}.png", png.getvalue())
                add_member(tar, f"{index:04}.cls", b"%d" % digits.target[index])
    return str(folder / "digits-*.tar")


def add_member(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))


def open_shards(paths: str) -> Images:
    try:
        samples = fl.read(paths, fl.Tar())
        samples = samples[:: max(1, math.ceil(len(samples) / MOST_SAMPLES))]
        field, classes = survey(samples)
    except Exception as error:
        notes = getattr(error, "__notes__", [])  # where feedline names the file and the key
        raise UnfitData(paths, "\n".join([str(error), *notes])) from error
    train, test = samples.map(Keep((field, "cls"))).split([0.8, 0.2], seed=0)
    return Images(train, test, field, classes)


@dataclass(frozen=True)
class Keep:
    """Leaves out the other fields, which may be of any kind."""

    fields: tuple[str, ...]

    def __call__(self, sample: dict) -> dict:
        return {name: sample[name] for name in ("__key__", *self.fields)}


def survey(samples: fl.MapDataset) -> tuple[str, list[int]]:
    """Returns the name of the image field and the classes, having seen that every sample can be used."""
    if len(samples) < FEWEST_SAMPLES:
        raise ValueError(f"it has only {len(samples)} samples.")
    field = next((name for name in IMAGE_FIELDS if name in samples[0]), IMAGE_FIELDS[0])
    classes = set()
    for sample in samples:
        key = sample["__key__"]
        for name in (field, "cls"):
            if name not in sample:
                raise ValueError(f"there is no {key}.{name}.")
        if not sample["cls"].strip().isdigit():
            raise ValueError(f"{key}.cls holds {sample['cls'][:20]!r}, which is not a class number.")
        classes.add(int(sample["cls"]))
    for _ in samples.map(fl.vision.LoadImage(field, size=8, crop="center")):
        pass  # a broken image is better reported now than in the middle of training
    return field, sorted(classes)

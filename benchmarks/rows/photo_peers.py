"""The photo jobs in other libraries. With `augment` it is the training job, else the thumbnails."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.contest import Epochs
from benchmarks.corpus import PHOTO_SHARDS, shards
from benchmarks.rows.photo_truth import BATCH, MEAN, STD, THUMBNAIL_SIZE, TRAINING_SIZE, labelled_files


def dali_pipeline(augment, corpus, files, reader, threads):
    from nvidia.dali import Pipeline, fn, math, types

    pipeline = Pipeline(BATCH, threads, device_id=None, seed=0)
    with pipeline:
        if reader == "file":
            paths, labels = map(list, zip(*files, strict=True))
            jpegs, labels = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=augment)
        else:
            paths = [str(path) for path in shards(corpus, PHOTO_SHARDS)]
            jpegs, labels = fn.readers.webdataset(paths=paths, ext=["jpg", "cls"], random_shuffle=augment)
        # Both decode only the region that is kept.
        if augment:
            images, size, mirror = fn.decoders.image_random_crop(jpegs), TRAINING_SIZE, fn.random.coin_flip()
        else:
            shape = fn.peek_image_shape(jpegs, dtype=types.FLOAT)
            side = math.min(shape[0], shape[1])
            images = fn.decoders.image_crop(jpegs, crop_h=side, crop_w=side, rounding="truncate")
            size, mirror = THUMBNAIL_SIZE, 0
        images = fn.resize(images, size=[size, size], antialias=True)
        mean, std = [255 * value for value in MEAN], [255 * value for value in STD]
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=mirror), labels)
    pipeline.build()
    return pipeline


def with_dali(augment, corpus, reader, threads):
    files = labelled_files(corpus)
    pipeline = dali_pipeline(augment, corpus, files, reader, threads)

    def endless():
        while True:
            images, labels = pipeline.run()
            if reader == "file":
                labels = labels.as_array()[:, 0]
            else:
                labels = np.array([int(labels.at(index).tobytes()) for index in range(BATCH)])
            yield np.asarray(images.as_tensor()), labels  # a view, valid until the next run

    batches = endless()
    images, labels = (), ()

    def epoch():
        # DALI's batches run on into the next epoch, so such a batch is handed over in two parts.
        nonlocal images, labels
        wanted = len(files)
        while wanted:
            if not len(labels):
                images, labels = next(batches)
            batch = {"jpg": images[:wanted], "cls": labels[:wanted]}
            images, labels = images[wanted:], labels[wanted:]
            wanted -= len(batch["cls"])
            yield batch

    return Epochs(epoch)


@dataclass(frozen=True)
class PhotoFiles:
    files: list[tuple[str, int]]
    decode: Any
    transform: Any

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        path, label = self.files[index]
        return {"jpg": self.transform(self.decode(path)), "cls": label}


def decode_with_pillow(path):
    from PIL import Image

    image = Image.open(path)
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_with_torchvision(path):
    from torchvision.io import decode_image

    return decode_image(path, mode="RGB")


def with_torchvision(augment, corpus, decoder, workers):
    import torch
    from torchvision.transforms import v2

    if augment:
        steps = [v2.RandomResizedCrop(TRAINING_SIZE, antialias=True), v2.RandomHorizontalFlip()]
    else:
        steps = [v2.Resize(THUMBNAIL_SIZE, antialias=True), v2.CenterCrop(THUMBNAIL_SIZE)]
    if decoder == "PIL":
        steps.append(v2.PILToTensor())
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    decode = decode_with_pillow if decoder == "PIL" else decode_with_torchvision
    photos = PhotoFiles(labelled_files(corpus), decode, v2.Compose(steps))
    return torch.utils.data.DataLoader(photos, BATCH, shuffle=augment, num_workers=workers, persistent_workers=True)

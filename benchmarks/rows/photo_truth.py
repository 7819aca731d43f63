"""What the photo jobs must deliver, worked out with `tarfile` and Pillow."""

import io
import tarfile
from collections import Counter, defaultdict
from functools import partial

import numpy as np

from benchmarks.contest import require
from benchmarks.corpus import PHOTO_SHARDS, PHOTOS, read_samples, shards
from benchmarks.throughput import Truth

BATCH = 64
TRAINING_SIZE = 224
THUMBNAIL_SIZE = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

PHOTOS_FOR_A_CLASS_COLOUR = 24
COLOUR_TOLERANCE = 25  # levels; wide, because a partial check may see a single batch of random crops
THUMBNAIL_STEP = 7  # every so many thumbnails are compared with Pillow's
THUMBNAIL_TOLERANCE = 1  # levels, on average; resizing without antialiasing is well beyond it


def labelled_files(corpus):
    """The loose copies of the photos with their labels, in the order of the shards."""
    paths = {path.name: path for path in (corpus / PHOTOS).glob("*/*.jpg")}
    files = []
    for shard in shards(corpus, PHOTO_SHARDS):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, _, extension = member.name.partition(".")
                if extension == "cls":
                    files.append((str(paths[f"{key}.jpg"]), int(tar.extractfile(member).read())))
    return files


def open_photo(jpeg):
    from PIL import Image

    return Image.open(io.BytesIO(jpeg)).convert("RGB")


def labelled_images(batches, size):
    """Checks the form of each batch, and yields each label with its image."""
    for batch in batches:
        images, labels = np.asarray(batch["jpg"]), np.asarray(batch["cls"])
        require(labels.ndim == 1 and labels.dtype.kind == "i", f"labels are {labels.dtype}{labels.shape}")
        fits = images.dtype == np.float32 and images.shape == (len(labels), 3, size, size)
        require(fits and len(labels) <= BATCH, f"images are {images.dtype}{images.shape}")
        yield from zip(labels.tolist(), images, strict=True)


def as_levels(image):
    """A normalised CHW image as HWC, from 0 to 255."""
    return (image.transpose(1, 2, 0) * STD + MEAN) * 255


def check_training(counts, class_colours, batches):
    """Crops are random, so images are judged by their range and by the mean colour of their class."""
    labels, colours = [], []
    for label, image in labelled_images(batches, TRAINING_SIZE):
        pixels = as_levels(image[:, ::8, ::8])
        require(pixels.min() > -1 and pixels.max() < 256, "pixels are out of range")
        labels.append(label)
        colours.append(pixels.mean(axis=(0, 1)))
    require(Counter(labels) <= counts, "wrong labels")
    colours, expected = np.array(colours), np.array([class_colours[label] for label in labels])
    require(np.abs((colours - expected).mean(axis=0)).max() < COLOUR_TOLERANCE, "wrong mean colour")
    error = np.abs(colours - expected).mean()
    require(error < np.abs(colours[:, ::-1] - expected).mean(), "red and blue are swapped")
    strangers = np.abs(colours[:, None] - np.array(list(class_colours.values()))).mean()
    require(error < 0.8 * strangers, "images do not go with their labels")


def training_truth(corpus):
    counts, colours = Counter(), defaultdict(list)
    for _, fields in read_samples(corpus, PHOTO_SHARDS):
        label = int(fields["cls"])
        counts[label] += 1
        if counts[label] <= PHOTOS_FOR_A_CLASS_COLOUR:
            colours[label].append(np.mean(open_photo(fields["jpg"]).reduce(8), axis=(0, 1)))
    class_colours = {label: np.mean(found, axis=0) for label, found in colours.items()}
    return Truth(counts.total(), partial(check_training, counts, class_colours))


def reference_thumbnails(jpeg):
    """Two right answers, a fraction of a pixel apart: DALI crops first, and torchvision resizes first."""
    from PIL import Image

    photo, size = open_photo(jpeg), THUMBNAIL_SIZE

    def centre_square(image, rounding):
        side = min(image.size)
        left, top = rounding((image.width - side) / 2), rounding((image.height - side) / 2)
        return image.crop((left, top, left + side, top + side))

    small = [length * size // min(photo.size) for length in photo.size]
    crop_first = centre_square(photo, int).resize((size, size), Image.BILINEAR)
    return np.array([crop_first, centre_square(photo.resize(small, Image.BILINEAR), round)])


def check_thumbnails(labels, references, batches):
    errors = []
    for index, (label, image) in enumerate(labelled_images(batches, THUMBNAIL_SIZE)):
        require(index < len(labels) and label == labels[index], f"wrong label for photo {index}")
        if index in references:
            errors.append(np.abs(as_levels(image) - references[index]).mean(axis=(1, 2, 3)).min())
    require(np.mean(errors) < THUMBNAIL_TOLERANCE, f"{np.mean(errors):.2f} levels from Pillow on average")


def thumbnail_truth(corpus):
    labels, references = [], {}
    for index, (_, fields) in enumerate(read_samples(corpus, PHOTO_SHARDS)):
        labels.append(int(fields["cls"]))
        if index % THUMBNAIL_STEP == 0:
            references[index] = reference_thumbnails(fields["jpg"])
    return Truth(len(labels), partial(check_thumbnails, labels, references))

"""The benchmark's input: where its parts lie, how to read it without any contender, and how to make one."""

import gzip
import io
import json
import random
import struct
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

PHOTOS = "photos"  # CLASS/KEY.jpg
PHOTO_SHARDS = "photo-shards"  # the same photos as KEY.jpg, KEY.cls and KEY.json
TEXT_SHARDS = "text-shards"  # three members of about 1 kB a sample, as *.tar and *.tar.gz
DOCUMENTS = "docs.jsonl"  # {"id", "text"}, with long-tailed lengths
FASHION_MNIST = "FashionMNIST"  # raw/*-ubyte, as torchvision keeps it; optional
STAND_IN = "photo-mnist"  # holds a FashionMNIST folder made from the photos, where the real one is missing

SHARD_COUNT = 8
PHOTO_COUNT = 4_000
TEXT_COUNT = 80_000
MNIST_COUNTS = {"train": 60_000, "t10k": 10_000}
# Colour photographs that are inside the wheels; each is one class.
ORIGINALS = {
    ("skimage", "data"): [
        "astronaut.png",
        "chelsea.png",
        "coffee.png",
        "hubble_deep_field.jpg",
        "ihc.png",
        "motorcycle_left.png",
        "retina.jpg",
        "rocket.jpg",
    ],
    ("sklearn", "datasets/images"): ["china.jpg", "flower.jpg"],
}
PHOTO_SIZES = [(500, 375)] * 4 + [(500, 333)] * 2 + [(375, 500), (333, 500)]  # the commonest in ImageNet

Sample = tuple[str, dict[str, bytes]]


def shards(corpus: Path, folder: str, suffix: str = ".tar") -> list[Path]:
    return sorted((corpus / folder).glob(f"*{suffix}"))


def read_samples(corpus: Path, folder: str) -> Iterator[Sample]:
    for path in shards(corpus, folder):
        with tarfile.open(path) as tar:
            for key, members in groupby(tar, lambda member: member.name.partition(".")[0]):
                yield key, {m.name.partition(".")[2]: tar.extractfile(m).read() for m in members}


def write_shards(folder: Path, samples: Sequence[Sample]) -> None:
    folder.mkdir()
    for number in range(SHARD_COUNT):
        with tarfile.open(folder / f"shard-{number:03}.tar", "w") as tar:
            for key, fields in samples[number::SHARD_COUNT]:
                for extension, content in fields.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def original_photos() -> list[Path]:
    return [
        Path(find_spec(package).origin).parent / folder / name
        for (package, folder), names in ORIGINALS.items()
        for name in names
    ]


def random_view(photo, rng: random.Random) -> bytes:
    """A JPEG of most of `photo`. Small crops would be blown up, and so be unrealistically easy to decode."""
    size = rng.choice(PHOTO_SIZES)
    scale = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.75, 0.99)
    width, height = size[0] * scale, size[1] * scale
    x, y = rng.random() * (photo.width - width), rng.random() * (photo.height - height)
    encoded = io.BytesIO()
    view = photo.resize(size, box=(x, y, x + width, y + height))
    view.save(encoded, "JPEG", quality=rng.randint(85, 96), subsampling=rng.choice(["4:4:4", "4:2:0"]))
    return encoded.getvalue()


def write_photos(corpus: Path, count: int, rng: random.Random) -> None:
    from PIL import Image

    originals = [(path.stem, Image.open(path).convert("RGB")) for path in original_photos()]
    samples = []
    for index in range(count):
        key, label = f"{index:07}", rng.randrange(len(originals))
        name, photo = originals[label]
        jpeg = random_view(photo, rng)
        path = corpus / PHOTOS / f"class{label:02}" / f"{key}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg)
        samples.append((key, {"jpg": jpeg, "cls": b"%d" % label, "json": json.dumps({"of": name}).encode()}))
    write_shards(corpus / PHOTO_SHARDS, samples)


def library_source() -> bytes:
    return b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))


def write_texts(corpus: Path, count: int, rng: random.Random) -> None:
    source = library_source()

    def excerpt() -> bytes:
        start = rng.randrange(len(source))
        return source[start : start + 1 + int(rng.gammavariate(2, 500))]

    samples = [(f"{index:07}", {ext: excerpt() for ext in ("txt", "py", "cpp")}) for index in range(count)]
    write_shards(corpus / TEXT_SHARDS, samples)
    for path in shards(corpus, TEXT_SHARDS):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=6))


def write_documents(corpus: Path, count: int, rng: random.Random) -> None:
    source = library_source().decode(errors="ignore")
    with open(corpus / DOCUMENTS, "w") as lines:
        for number in range(count):
            start = rng.randrange(len(source))
            text = source[start : start + 1 + int(rng.lognormvariate(7, 1))]
            print(json.dumps({"id": number, "text": text}), file=lines)


def write_mnist(raw: Path, photos: Sequence[Path]) -> None:
    """IDX files of Fashion-MNIST's size. Each image is a grey crop of a photo."""
    import numpy as np
    from PIL import Image

    greys = np.array([Image.open(path).convert("L").resize((112, 112)) for path in photos])
    crops = np.lib.stride_tricks.sliding_window_view(greys, (28, 28), axis=(1, 2))
    rng = np.random.default_rng(0)
    raw.mkdir(parents=True)
    for prefix, count in MNIST_COUNTS.items():
        photo, top, left = (rng.integers(size, size=count) for size in crops.shape[:3])
        for name, array in ("images", crops[photo, top, left]), ("labels", (photo % 10).astype(np.uint8)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (raw / f"{prefix}-{name}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


def fashion_mnist_root(corpus: Path) -> Path:
    """The `root` for torchvision. The stand-in is made on first use, apart, so that nobody takes it for real."""
    if (corpus / FASHION_MNIST).is_dir():
        return corpus
    if not (corpus / STAND_IN).is_dir():
        photos = sorted((corpus / PHOTOS).glob("*/*.jpg"), key=lambda path: path.name)[:200]
        with tempfile.TemporaryDirectory(dir=corpus) as folder:
            draft = Path(folder) / STAND_IN
            write_mnist(draft / FASHION_MNIST / "raw", photos)
            draft.rename(corpus / STAND_IN)
    return corpus / STAND_IN


def make_corpus(corpus: Path, seed: int, photos: int = PHOTO_COUNT, texts: int = TEXT_COUNT) -> None:
    """The folder appears only once it is complete, so an interrupted build is never measured."""
    corpus.parent.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory(dir=corpus.parent) as folder:
        draft = Path(folder) / "corpus"
        draft.mkdir()
        write_photos(draft, photos, rng)
        write_texts(draft, texts, rng)
        write_documents(draft, texts // 2, rng)
        draft.rename(corpus)

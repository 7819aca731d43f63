"""Parquet, Arrow, .npy, token, IDX and CIFAR files, each beside its usual reader."""

import os
import pickle
import tempfile
import zlib
from collections import Counter
from functools import partial
from itertools import chain

import numpy as np

from benchmarks.contest import Epochs, Row, grid, inline_line, loader_line, require
from benchmarks.corpus import DOCUMENTS, FASHION_MNIST, fashion_mnist_root
from benchmarks.rows.texts import documents, every_epoch, workload
from benchmarks.throughput import Throughput, Truth

BATCH = 256
WINDOW = 1024
CIFAR_IMAGES = 20_000


def table(corpus):
    import pyarrow as pa

    return pa.Table.from_pylist(list(documents(corpus)))


def write_parquet(corpus, file):
    import pyarrow.parquet as pq

    pq.write_table(table(corpus), file, row_group_size=2000)


def write_arrow(corpus, file):
    """As Hugging Face datasets does."""
    import pyarrow as pa

    with pa.ipc.new_stream(file, (rows := table(corpus)).schema) as writer:
        writer.write_table(rows, 1000)


def tokens(corpus):
    data = np.fromfile(corpus / DOCUMENTS, np.uint8, 50_000 * WINDOW)
    return data[: len(data) // WINDOW * WINDOW].astype(np.uint16).reshape(-1, WINDOW)


def cifar_pixels(corpus):
    return np.random.default_rng(0).integers(256, size=(CIFAR_IMAGES, 3072), dtype=np.uint8)


WRITERS = {
    "docs.parquet": write_parquet,
    "docs.arrow": write_arrow,
    "tokens.bin": lambda corpus, file: tokens(corpus).tofile(file),
    "tokens.npy": lambda corpus, file: np.save(file, tokens(corpus)),
    "data_batch_1": lambda corpus, file: pickle.dump(
        {"data": cifar_pixels(corpus), "labels": [1] * CIFAR_IMAGES}, file
    ),
}


def made(name, corpus):
    if not (path := corpus / name).exists():
        with open(partial_path := corpus / f"{name}.partial", "wb") as file:
            WRITERS[name](corpus, file)
        partial_path.replace(path)
    return str(path)


def opened(how, name, corpus):
    import feedline as fl

    return getattr(fl, how)(made(name, corpus))


def with_grain(corpus, memory_map):
    import grain

    return grain.experimental.ParquetIterDataset(made("docs.parquet", corpus), memory_map=memory_map)


def rows_of(dataset, kept_alive=None):
    for columns in dataset.iter(1000):  # far faster than its own loop over rows
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def with_datasets(corpus):
    """Streaming, as otherwise it reads a converted copy: see the Arrow row."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # or load_dataset reports the download
    import datasets

    cache, path = tempfile.TemporaryDirectory(), made("docs.parquet", corpus)
    rows = datasets.load_dataset("parquet", data_files=path, split="train", streaming=True, cache_dir=cache.name)
    return Epochs(partial(rows_of, rows, cache))


def with_saved_dataset(corpus):
    import datasets

    return Epochs(partial(rows_of, datasets.Dataset.from_file(made("docs.arrow", corpus))))


def with_pyarrow(corpus, batch_size, pre_buffer):
    import pyarrow.parquet as pq

    def epoch():
        batches = pq.ParquetFile(made("docs.parquet", corpus), pre_buffer=pre_buffer).iter_batches(batch_size)
        return chain.from_iterable(batch.to_pylist() for batch in batches)

    return Epochs(epoch)


def arrow_rows(corpus):
    import pyarrow as pa

    batches = pa.ipc.open_stream(pa.memory_map(made("docs.arrow", corpus)))
    return chain.from_iterable(batch.to_pylist() for batch in batches)


def idx_images(corpus):
    return fashion_mnist_root(corpus) / FASHION_MNIST / "raw" / "train-images-idx3-ubyte"


def loaded(kind, corpus):
    """The array that users index: mapped, or for MNIST and CIFAR loaded whole, as torchvision does."""
    if kind == "npy":
        return np.load(made("tokens.npy", corpus), mmap_mode="r")
    if kind == "tokens":
        return np.memmap(made("tokens.bin", corpus), np.uint16, "r").reshape(-1, WINDOW)
    if kind == "idx":
        return np.fromfile(idx_images(corpus), np.uint8, offset=16).reshape(-1, 28, 28)
    with open(made("data_batch_1", corpus), "rb") as file:
        return pickle.load(file)["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def with_numpy(kind, corpus, gather):
    """A gather for each batch, or a sample at a time as a Dataset gives them."""
    array, rng = np.asarray(loaded(kind, corpus)), np.random.default_rng(0)

    def epoch():
        for picks in np.split(rng.permutation(len(array)), range(BATCH, len(array), BATCH)):
            yield np.ascontiguousarray(array[picks] if gather else np.stack([array[at] for at in picks.tolist()]))

    return Epochs(epoch)


def shuffled_batches(kind, corpus):
    import feedline as fl

    path, format = {
        "npy": lambda: (made("tokens.npy", corpus), None),
        "tokens": lambda: (made("tokens.bin", corpus), fl.Tokens(WINDOW, "uint16")),
        "idx": lambda: (idx_images(corpus), None),
        "cifar": lambda: (made("data_batch_1", corpus), fl.Cifar()),
    }[kind]()
    return fl.read(path, format).shuffle(seed=0).batch(BATCH)


def array_of(batch):
    return batch["image"] if isinstance(batch, dict) else batch


def batch_size(batch):
    return len(array_of(batch))


def checksums(array):
    return Counter(zlib.crc32(row.tobytes()) for row in array)


def check_batches(expected, batches):
    seen = Counter()
    for batch in batches:
        seen.update(checksums(array_of(batch)))
    require(seen <= expected, "a row is wrong or came twice")


def array_truth(kind, corpus):
    array = loaded(kind, corpus)
    return Truth(len(array), partial(check_batches, checksums(array)))


def arrays(title, kind):
    dataset = partial(shuffled_batches, kind)
    return Row(
        "formats",
        f"{title}, shuffled, batch {BATCH}",
        Throughput(partial(array_truth, kind), batch_size),
        lines=(loader_line(dataset, 1), inline_line(dataset)),
        peers=grid("NumPy", partial(with_numpy, kind), gather=(True, False)),
    )


def lines(name, target):
    streamed, indexed = partial(opened, "stream", name), partial(opened, "read", name)
    return loader_line(streamed, target, "streamed"), loader_line(indexed, label="indexed")


ROWS = (
    Row(
        15,
        "Parquet rows as dicts",
        workload(documents),
        lines("docs.parquet", 2),
        peers=grid("Grain", with_grain, memory_map=(False, True))
        + grid("HF datasets", with_datasets)
        + grid("a pyarrow loop", with_pyarrow, batch_size=(256, 2000), pre_buffer=(False, True)),
    ),
    Row(
        "formats",
        "Arrow rows as dicts",
        workload(documents),
        lines("docs.arrow", 1),
        peers=grid("HF datasets", with_saved_dataset) + grid("a pyarrow loop", partial(every_epoch, arrow_rows)),
    ),
    arrays("Rows of a .npy file", "npy"),
    arrays("Windows of 1,024 tokens", "tokens"),
    arrays("Fashion-MNIST's IDX images", "idx"),
    arrays("CIFAR's Python batches", "cifar"),
)

"""Tar shards of small members, read into dicts of `__key__` and bytes."""

import mmap
import zlib
from functools import partial
from itertools import chain

from benchmarks.contest import CORES, Contender, Epochs, Line, Row, grid, inline_line, loader_line, require
from benchmarks.corpus import TEXT_SHARDS, read_samples, shards
from benchmarks.throughput import Throughput, Truth

READ_BUFFER = 128 * 1024


def streamed(corpus, suffix):
    import feedline as fl

    return fl.stream(shards(corpus, TEXT_SHARDS, suffix))


def indexed(corpus):
    import feedline as fl

    return fl.read(shards(corpus, TEXT_SHARDS))


def shuffled(corpus):
    return indexed(corpus).shuffle(seed=0)


def spdl_samples(path, source):
    """The samples of one shard. `source` is how its content reaches SPDL's parser."""
    from isal import igzip, igzip_threaded
    from spdl.io import iter_tarfile

    with open(path, "rb", buffering=READ_BUFFER) as file:
        content = {
            "file": lambda: file,
            "bytes": file.read,
            "mmap": lambda: memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)),
            "isal file": lambda: igzip.open(file),
            "isal thread": lambda: igzip_threaded.open(file),
            "isal bytes": lambda: igzip.decompress(file.read()),
        }[source]()
        gives_views = isinstance(content, bytes | memoryview)
        sample, current = None, None
        for name, data in iter_tarfile(content):
            key, _, extension = name.partition(".")
            if key != current:
                if sample:
                    yield sample
                sample, current = {"__key__": key}, key
            sample[extension] = data.tobytes() if gives_views else data
        if sample:
            yield sample
        if not gives_views:
            content.close()


def spdl_pipeline(paths, source, threads):
    """Yields a list for each shard: passing single samples through SPDL's queues is far slower."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(paths)
    builder.pipe(lambda path: list(spdl_samples(path, source)), concurrency=threads)
    pipeline = builder.add_sink(threads).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def with_spdl(suffix, corpus, source, threads):
    paths = shards(corpus, TEXT_SHARDS, suffix)
    if threads:
        return Epochs(lambda: chain.from_iterable(spdl_pipeline(paths, source, threads)))
    return Epochs(lambda: chain.from_iterable(spdl_samples(path, source) for path in paths))


def with_webdataset(suffix, corpus):
    import webdataset

    paths = [str(path) for path in shards(corpus, TEXT_SHARDS, suffix)]
    return webdataset.DataPipeline(webdataset.SimpleShardList(paths), webdataset.tarfile_to_samples())


SCHEMA = (".txt", ".py", ".cpp")


def ptar_groups(corpus):
    from feedline.ptar import Ptar

    reader = Ptar(shards(corpus, TEXT_SHARDS, ".tar.gz"), SCHEMA, encoding=None)
    return Epochs(lambda: reader.reset() or reader)


def checksum(fields):
    total = 0
    for extension, content in sorted(fields.items()):
        if not extension.startswith("__"):
            require(type(content) is bytes, f"{extension} is {type(content).__name__}, not bytes")
            total = zlib.crc32(content, zlib.crc32(extension.encode(), total))
    return total


def check(checksums, samples):
    unseen = dict(checksums)
    for sample in samples:
        if isinstance(sample, list):  # a group from Ptar
            sample = {"__key__": sample[0][1].partition(".")[0], **{n.partition(".")[2]: data for data, n in sample}}
        key = sample["__key__"]
        require(key in unseen, f"the key {key!r} is unknown or came twice")
        require(checksum(sample) == unseen.pop(key), f"wrong content in {key!r}")


def truth(corpus):
    checksums = {key: checksum(fields) for key, fields in read_samples(corpus, TEXT_SHARDS)}
    return Truth(len(checksums), partial(check, checksums))


def peers(suffix, sources):
    spdl = grid("SPDL", partial(with_spdl, suffix), source=sources, threads=(0, CORES))
    return spdl + grid("webdataset", partial(with_webdataset, suffix))


WORKLOAD = Throughput(truth, stride=1024)
PLAIN, GZIPPED = partial(streamed, suffix=".tar"), partial(streamed, suffix=".tar.gz")
ROWS = (
    Row(
        3,
        "Tar, three 1 kB members a sample",
        WORKLOAD,
        lines=(
            loader_line(PLAIN, 1.5, "streamed"),
            loader_line(indexed, 2, "indexed"),
            loader_line(shuffled, label="indexed, shuffled"),
            inline_line(PLAIN, "streamed"),
            inline_line(indexed, "indexed"),
        ),
        peers=peers(".tar", ("file", "bytes", "mmap")),
    ),
    Row(
        4,
        "The same as tar.gz",
        WORKLOAD,
        lines=(loader_line(GZIPPED, 2), Line(Contender("`Ptar`", ptar_groups), 2), inline_line(GZIPPED)),
        peers=peers(".tar.gz", ("isal file", "isal thread", "isal bytes")),
    ),
)

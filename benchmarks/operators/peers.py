"""The peers' pipelines that take more than a line, and plain Python where no library has the operator."""

import pickle
import time
from itertools import groupby

import numpy as np

from benchmarks.operators import elements

CONCURRENCY = 32
WAIT_SECONDS = 0.002
WINDOW = 2048
BATCH = 32


def grain():
    import grain

    return grain


def extra():
    return grain().experimental


def indexed(data):
    return grain().MapDataset.source(data)


def read(dataset, threads=0):
    """Grain's threads only slow down work that holds the GIL."""
    return dataset.to_iter_dataset(grain().ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads))


def stream(data):
    return read(indexed(data))


def grain_mix(data):
    return read(grain().MapDataset.mix(list(map(indexed, elements.three_to_one(data))), [3, 1]))


def grain_stream_mix(data):
    return grain().IterDataset.mix(list(map(stream, elements.three_to_one(data))), [3, 1])


def grain_interleave(data, buffer):
    return extra().InterleaveIterDataset(
        list(map(stream, elements.dealt(data, 4))), cycle_length=4, iter_buffer_size=buffer
    )


def grain_thrice():
    class Thrice(extra().FlatMapTransform):
        max_fan_out = 3
        flat_map = staticmethod(elements.thrice)

    return Thrice()


def grain_unbatch(data):
    class Rows(extra().FlatMapTransform):
        max_fan_out = len(data[0])
        flat_map = staticmethod(list)

    return extra().FlatMapIterDataset(stream(data), Rows())


def grain_first_fit(data, bins):
    lengths = {"ids": elements.row_length(data)}
    return extra().FirstFitPackIterDataset(stream(data), length_struct=lengths, num_packing_bins=bins)


def grain_concat(data):
    return extra().ConcatThenSplitIterDataset(stream(data), length_struct={"ids": elements.row_length(data)})


def nodes_mix(data):
    from torchdata import nodes

    sources = dict(zip("ab", map(nodes.IterableWrapper, elements.three_to_one(data)), strict=True))
    stop = nodes.StopCriteria.ALL_DATASETS_EXHAUSTED
    return nodes.Loader(nodes.MultiNodeWeightedSampler(sources, {"a": 3.0, "b": 1.0}, stop, rank=0, world_size=1))


def nodes_unbatch(data, then_batch=None):
    from torchdata import nodes

    node = nodes.Unbatcher(nodes.IterableWrapper(data))
    return nodes.Loader(nodes.Mapper(nodes.Batcher(node, then_batch), np.array) if then_batch else node)


def nodes_waiting(data):
    from torchdata import nodes

    return nodes.Loader(nodes.ParallelMapper(nodes.IterableWrapper(data), wait, CONCURRENCY, method="thread"))


def wait(element):
    time.sleep(WAIT_SECONDS)
    return element


def or_none(element):
    """Grain leaves out None."""
    try:
        return elements.fragile(element)
    except ValueError:
        return None


def pad(samples):
    lengths = np.array(list(map(elements.length, samples)))
    ids = np.zeros((len(samples), lengths.max()), np.int32)
    for row, sample in zip(ids, samples, strict=True):
        row[: len(sample["ids"])] = sample["ids"]
    return {"ids": ids, "ids_mask": np.arange(lengths.max()) < lengths[:, None]}


def plain_join(data):
    right = {elements.number(element): element for element in reversed(data)}
    return ((element, right[elements.number(element)]) for element in data)


def plain_bucket(data):
    for window in elements.parts(data, len(data) // WINDOW):
        yield from map(pad, elements.parts(sorted(window, key=elements.length), WINDOW // BATCH))


def plain_group(data):
    return (list(run) for _, run in groupby(data, elements.run_number))


def plain_replace(data):
    for index, element in enumerate(data):
        try:
            yield elements.fragile(element)
        except ValueError:
            yield elements.fragile(data[index + 1])


def plain_disk_cache(data, folder):
    path = folder / "pickles"
    if not path.exists():
        path.write_bytes(b"".join(pickle.dumps(element, protocol=5) for element in data))
    with path.open("rb") as file:
        yield from (pickle.load(file) for _ in data)


def plain_lanes(data, count):
    for turn in zip(*elements.dealt(data, count), strict=True):
        yield from turn

"""The functions that start a pipeline."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feedline.arguments import whole_number
from feedline.dataset import IterDataset, MapDataset
from feedline.formats import resolve
from feedline.formats.hugging_face import as_iterable, as_source
from feedline.order.seeds import Seed, digest
from feedline.stages.iterate import Iterate, NodeSource
from feedline.stages.sources import Range, Read, source_of
from feedline.stages.stream import Stream
from feedline.storage.disk_cache import DiskCache
from feedline.storage.paths import Paths
from feedline.storage.records import Format, Records


def source(data: Any) -> MapDataset[Any]:
    """Anything with `len` and `[]`. An array, or a dict or tuple of arrays, is read by columns.

    A Hugging Face `Dataset` is read by Arrow batches.

    >>> fl.source({"x": np.arange(3), "name": ["a", "b", "c"]})[1]
    {'x': np.int64(1), 'name': 'b'}
    """
    return data if isinstance(data, MapDataset) else MapDataset(source_of(as_source(data)))


def range(*arguments: int) -> MapDataset[int]:
    """As the builtin, at any size.

    >>> fl.range(10**12)[-1]
    999999999999
    """
    return MapDataset(Range(builtins.range(*arguments)))


def iterate[T](iterable: Iterable[T] | Callable[[], Iterable[T]]) -> IterDataset[T]:
    """An iterable, or a function that returns one for each epoch.

    A resume uses its `state_dict` and `load_state_dict`, or those of its iterator; without them it replays.
    A Hugging Face `IterableDataset` is also told each epoch.

    >>> list(fl.iterate(lambda: iter("ab")))
    ['a', 'b']
    """
    if not (isinstance(iterable, Iterable) or callable(iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"fl.iterate needs an iterable or a generator function, not a {type(iterable).__name__}.")
    is_node = hasattr(iterable, "reset") and hasattr(iterable, "get_state")
    return IterDataset(Iterate(NodeSource(iterable) if is_node else as_iterable(iterable)))


def read(
    paths: Paths,
    format: Format | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: DiskCache | None = None,
) -> MapDataset[Any]:
    """The samples in a file, folder, glob, brace range or list of those, in any order, through a cached index.

    For URLs, `storage_options` go to fsspec's file system, and `cache` keeps copies on a local disk.
    """
    files, format = resolve(paths, format, storage_options=storage_options, cache=cache)
    return MapDataset(Read(Records(files, format), repr(format)))


def stream(
    paths: Paths,
    format: Format | None = None,
    seed: int | None = None,
    parallel: int = 8,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: DiskCache | None = None,
) -> IterDataset[Any]:
    """Reads `parallel` files at a time, compressed ones too, taking a sample from each in turn.

    With a seed, the files come in a new order each epoch. `storage_options` and `cache` are as in `read`.
    """
    parallel = whole_number("parallel", parallel, 1)
    salted = None if seed is None else Seed(whole_number("seed", seed), digest("stream", seed))
    files, format = resolve(paths, format, storage_options=storage_options, cache=cache)
    return IterDataset(Stream(files, format, salted, parallel))

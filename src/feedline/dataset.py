"""Datasets: immutable recipes. Each method checks its arguments and returns a new recipe around one more stage."""

import math
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self, cast, overload

import numpy as np
from numpy.typing import NDArray

from feedline.arguments import optional_count, whole_number
from feedline.building.packing import packed, packing_for, pad
from feedline.building.rules import before_shard, cached, free_to_vary, mapped, seed_for, sharded, stable, unpadded
from feedline.errors import without_our_frames
from feedline.order.permutation import LONGEST
from feedline.order.ranges import index_array
from feedline.order.seeds import Scope
from feedline.runtime.run import first_epoch, only_element
from feedline.stages.asynchronous import CallAsync
from feedline.stages.batch import Batch, Collate
from feedline.stages.bucket import Bucket
from feedline.stages.expand import Expand, FlatMap, Keep, Unbatch
from feedline.stages.group import Group, GroupWindows
from feedline.stages.map import Call, CallSeeded, CallWithGenerator, CallWithIndex, Map, is_async
from feedline.stages.measure import Key, Size
from feedline.stages.pack import Overflow, PackMethod
from feedline.stages.repeat import NOTHING_TO_REPEAT, Repeat
from feedline.stages.select import Choose, Slice, Split
from feedline.stages.shard import Remainder, Shard
from feedline.stages.shuffle import Shuffle, ShuffleWindows
from feedline.stages.stage import Stage, chain
from feedline.stages.tolerance import ReplaceErrors, SkipErrors
from feedline.stages.values import spec_of
from feedline.stages.window import Windowed

_TRANSFORM_METHODS = ("map_with_index", "flat_map", "filter", "map")


class Dataset[T]:
    """What both kinds of dataset can do. Methods keep the kind unless they say otherwise."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def __iter__(self) -> Iterator[T]:
        """Epoch 0, in the calling thread."""
        try:
            for elements in first_epoch(self.stage):
                yield from elements
        except Exception as error:
            without_our_frames(error)
            raise

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()})".replace("\n", " -> ")

    def describe(self) -> str:
        """The stages, one on each line."""
        steps = reversed(list(chain(self.stage)))
        return "\n".join(
            step.op.label if isinstance(step, Map) else step.signature() or type(step).__name__ for step in steps
        )

    def known_length(self) -> int:
        if self.stage.length is None:
            why = (
                "is endless. End it with take(n)"
                if self.stage.endless
                else "is a stream, which must be read to count it"
            )
            raise TypeError(f"This dataset has no len: it {why}.")
        return self.stage.length

    def element_spec(self) -> Any:
        """The first element's structure, with a shape and a dtype for each leaf.

        >>> fl.range(8).batch(4).element_spec()
        Spec(shape=(4,), dtype=dtype('int64'))
        """
        for element in self:
            return spec_of(element)
        raise ValueError("An empty dataset has no element_spec.")

    def map(self, function: Callable[[T], Any], seed: int | None = None, concurrency: int = 32) -> Self:
        """`function(x)` for each element. Of an `async` function, `concurrency` calls wait at a time.

        With a seed, the global generators of Python, NumPy and torch are seeded for each element.

        >>> list(fl.range(3).map(lambda x: x * 10))
        [0, 10, 20]
        """
        if seed is not None and is_async(function):
            raise TypeError("Calls of an async function overlap, so they cannot each be seeded. Use random_map.")
        return self._map(Call if seed is None else CallSeeded, "map", function, seed, concurrency)

    def map_with_index(self, function: Callable[[int, T], Any], concurrency: int = 32) -> Self:
        """`function(index, x)`, where the index counts this dataset's elements, before any sharding.

        >>> list(fl.source(["a", "b"]).map_with_index(lambda i, x: f"{i}{x}"))
        ['0a', '1b']
        """
        return self._map(CallWithIndex, "map_with_index", function, None, concurrency)

    def random_map(self, function: Callable[[T, np.random.Generator], Any], seed: int, concurrency: int = 32) -> Self:
        """`function(x, rng)`. The draws depend only on the seed, the epoch and the element's place.

        The generator is good for that one call: do not keep it.
        """
        return self._map(CallWithGenerator, "random_map", function, whole_number("seed", seed), concurrency)

    def shuffle(self, seed: int, window: int | None = None) -> Self:
        """A new order in each epoch. With a window, which a stream needs, elements move only that far.

        On a MapDataset a window first moves whole blocks, such as files.

        >>> sorted(fl.range(4).shuffle(seed=0))
        [0, 1, 2, 3]
        """
        parent, window = unpadded(self.stage, "shuffle"), optional_count("window", window)
        salted = seed_for(parent, "shuffle", (Shuffle, ShuffleWindows), seed)
        if not parent.indexed:
            if window is None:
                raise TypeError("A stream cannot be shuffled whole. Give it a window: shuffle(seed, window=10_000).")
            return self._then(ShuffleWindows(parent, window, salted))
        if parent.length is None:
            raise TypeError("An endless dataset cannot be shuffled: call shuffle before repeat.")
        if parent.length > LONGEST:
            raise ValueError(f"shuffle takes at most 2**62 elements, not {parent.length}.")
        return self._then(Shuffle(parent, salted, window))

    def repeat(self, times: int | None = None, reseed_each_epoch: bool = True) -> Self:
        """`times` passes as one epoch, or endless ones. Each is shuffled and drawn anew, unless told not to.

        >>> list(fl.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        if self.stage.endless:
            raise ValueError("This dataset is already endless: remove one repeat().")
        if times is None and self.stage.length == 0:
            raise ValueError(NOTHING_TO_REPEAT)
        times = None if times is None else whole_number("times", times, 0)
        return self._then(Repeat(unpadded(self.stage, "repeat"), times, bool(reseed_each_epoch)))

    def take(self, count: int) -> Self:
        """The first `count` elements of each epoch."""
        return self._then(Slice(unpadded(self.stage, "take"), 0, whole_number("count", count, 0)))

    def skip(self, count: int) -> Self:
        """All but the first `count` elements."""
        return self._then(Slice(stable(self.stage, "skip"), whole_number("count", count, 0), None))

    def filter(self, predicate: Callable[[T], object]) -> IterDataset[T]:
        """The elements for which `predicate` is true, as a stream.

        >>> list(fl.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        return IterDataset(Expand(free_to_vary(self.stage, "filter"), Keep("filter", predicate), "filter"))

    def batch(self, size: int, drop_remainder: bool = False, collate: Callable[[list[T]], Any] | None = None) -> Self:
        """Stacks the leaves of dicts, tuples and dataclasses; str and bytes become lists.

        >>> list(fl.source([{"x": 1, "s": "a"}, {"x": 2, "s": "b"}]).batch(2))
        [{'x': array([1, 2]), 's': ['a', 'b']}]
        """
        parent, padded = self.stage, False
        if isinstance(parent, Shard) and parent.remainder == "pad":
            parent, padded = replace(parent, flagged=True), True
        size = whole_number("size", size, 1)
        return self._then(Batch(parent, size, bool(drop_remainder), Collate(collate, padded)))

    def shard(self, rank: int, world_size: int, remainder: Remainder | None = None) -> Self:
        """Deals element `i` to rank `i % world_size`.

        `remainder` says what happens to a last, incomplete round: "drop" it; "pad" it, and `batch` marks the
        real samples in a field "valid"; or leave it "uneven".

        >>> list(fl.range(7).shard(1, 3, remainder="drop"))
        [1, 4]
        """
        return self._then(sharded(self.stage, rank, world_size, remainder))

    def flat_map[U](self, function: Callable[[T], Iterable[U]]) -> IterDataset[U]:
        """Everything that `function` returns or yields for each element, as a stream.

        >>> list(fl.source(["ab", "", "c"]).flat_map(list))
        ['a', 'b', 'c']
        """
        return IterDataset(Expand(free_to_vary(self.stage, "flat_map"), FlatMap("flat_map", function), "flat_map"))

    def unbatch(self) -> IterDataset[Any]:
        """The samples of each batch, as a stream.

        >>> list(fl.source([{"x": [1, 2]}]).unbatch())
        [{'x': 1}, {'x': 2}]
        """
        return IterDataset(Expand(free_to_vary(self.stage, "unbatch"), Unbatch(), "unbatch"))

    def rebatch(self, size: int, drop_remainder: bool = False) -> IterDataset[Any]:
        """Batches of another size.

        >>> list(fl.range(4).batch(3).rebatch(2))
        [array([0, 1]), array([2, 3])]
        """
        return self.unbatch().batch(size, drop_remainder)

    def group(
        self, key: Callable[[T], Any], collate: Callable[[list[T]], Any] = list, window: int | None = None
    ) -> IterDataset[Any]:
        """Each run of elements with one key, as a list. With a window, all in it that have one key.

        >>> list(fl.source(["ab", "ac", "b", "ad"]).group(lambda word: word[0]))
        [['ab', 'ac'], ['b'], ['ad']]
        >>> list(fl.source(["ab", "ac", "b", "ad"]).group(lambda word: word[0], window=4))
        [['ab', 'ac', 'ad'], ['b']]
        """
        parent, ops = free_to_vary(self.stage, "group"), (Key("group", key), Collate(collate))
        if window is None:
            return IterDataset(Group(parent, *ops))
        return IterDataset(GroupWindows(parent, whole_number("window", window, 1), *ops))

    def bucket(
        self,
        length: Callable[[T], int],
        max_tokens: int | None = None,
        size: int | None = None,
        window: int = 2048,
        collate: Callable[[list[T]], Any] | None = None,
    ) -> IterDataset[Any]:
        """Batches of like length from each window, padded by `fl.pad()` unless there is another `collate`.

        A batch has `size` samples at most, and its count times its longest length is `max_tokens` at most.

        >>> sorted(fl.source(["a", "bbb", "c", "ddd"]).bucket(len, size=2))
        [['a', 'c'], ['bbb', 'ddd']]
        """
        size, max_tokens = optional_count("size", size), optional_count("max_tokens", max_tokens)
        if size is None and max_tokens is None:
            raise ValueError("bucket needs a bound for its batches: size=, max_tokens= or both.")
        window = whole_number("window", window, size or 1)
        window -= window % (size or 1)  # so that only an epoch's last window has a short batch
        parent, op = free_to_vary(self.stage, "bucket"), Collate(pad() if collate is None else collate)
        return IterDataset(Bucket(parent, window, Size("bucket", length), size, max_tokens, op))

    def pack(
        self,
        lengths: Mapping[str, int],
        method: PackMethod = "best_fit",
        window: int = 2048,
        fill: Any = 0,
        overflow: Overflow = "error",
        max_sequences_per_bin: int | None = None,
        meta_features: Collection[str] = (),
        sizes: Any = None,
    ) -> Dataset[dict[str, Any]]:
        """Several samples in each row, with `field_segment_ids` (0 is padding) and `field_positions`.

        >>> next(iter(fl.source([{"x": [7, 8]}, {"x": [9]}]).pack({"x": 4})))["x_segment_ids"]
        array([1, 1, 2, 0], dtype=int32)

        Args:
            lengths: The row's length for each field.
            method: "best_fit" or "first_fit" within each window, or "concat", which cuts samples to fill every row.
            fill: The padding, or a dict of it by field.
            overflow: What to do with a sample that is longer than a row: "error", "split", "truncate" or "drop".
            meta_features: Fields that get no segment ids. One that has no length becomes a list for each row.
            sizes: Every sample's length, or a dict of them by field. With it, a MapDataset stays one.
        """
        packing = packing_for(lengths, method, fill, overflow, max_sequences_per_bin, meta_features)
        return dataset_of(packed(self.stage, packing, whole_number("window", window, 1), sizes))

    def skip_errors(self, limit: int) -> IterDataset[T]:
        """Logs and leaves out up to `limit` samples an epoch that fail in the stages before.

        >>> list(fl.source(["1", "x", "3"]).map(int).skip_errors(1))
        [1, 3]
        """
        return IterDataset(SkipErrors(free_to_vary(self.stage, "skip_errors"), whole_number("limit", limit, 0)))

    def cache(self, folder: str | os.PathLike[str] | None = None) -> Self:
        """Keeps each element once it is computed: in memory, or in a file in `folder` that later runs use too."""
        return self._then(cached(self.stage, folder))

    def apply(self, transforms: Any, seed: int = 0) -> Dataset[Any]:
        """One transform or a list: functions of an element, or objects with a method named as the operator to use.

        >>> list(fl.range(3).apply([float, str]))
        ['0.0', '1.0', '2.0']
        """
        dataset: Dataset[Any] = self
        for transform in transforms if isinstance(transforms, (list, tuple)) else [transforms]:
            if hasattr(transform, "random_map"):
                dataset = dataset.random_map(transform.random_map, seed)
            elif name := next((name for name in _TRANSFORM_METHODS if hasattr(transform, name)), None):
                dataset = getattr(dataset, name)(getattr(transform, name))
            elif hasattr(transform, "batch_size") and not callable(transform):
                dataset = dataset.batch(transform.batch_size, getattr(transform, "drop_remainder", False))
            else:
                dataset = dataset.map(transform)
        return dataset

    def then(self, kind: Callable[..., Stage], /, *args: Any, **kwargs: Any) -> Dataset[Any]:
        """Adds a stage of your own: a subclass of `fl.IndexedStage` or `fl.WindowStage`, with its arguments."""
        stage = kind(unpadded(self.stage, "A stage of your own"), *args, **kwargs)
        if isinstance(stage, Windowed):
            free_to_vary(self.stage, type(stage).__name__)
            whole_number("window", stage.window, 1)
        elif not self.stage.indexed:
            raise TypeError(f"{type(stage).__name__} is indexed, so it cannot follow a stream. Use a WindowStage.")
        return dataset_of(stage)

    def pipe[U](self, function: Callable[..., U], /, *args: Any, **kwargs: Any) -> U:
        """`function(self, ...)`, to keep a chain readable."""
        return function(self, *args, **kwargs)

    def _then(self, stage: Stage) -> Self:
        return type(self)(stage)

    def _map(self, kind: type[Call], method: str, function: Any, seed: int | None, concurrency: int) -> Self:
        concurrency = whole_number("concurrency", concurrency, 1)
        op = CallAsync(method, function, concurrency) if is_async(function) else kind(method, function)
        return self._then(mapped(self.stage, op, seed))


class IterDataset[T](Dataset[T]):
    """A stream."""


class MapDataset[T](Dataset[T]):
    """A dataset with `len` and `[]`, which give epoch 0."""

    def __len__(self) -> int:
        return self.known_length()

    @overload
    def __getitem__(self, which: int) -> T: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | NDArray[Any]) -> Self: ...
    def __getitem__(self, which: Any) -> T | Self:
        """One element; or, for a slice or a list of indices, a dataset of those.

        >>> fl.range(10)[3], list(fl.range(10)[::-4]), list(fl.range(10)[[7, 2]])
        (3, [9, 5, 1], [7, 2])
        """
        if isinstance(which, slice):
            return self._then(self._slice(which))
        if np.ndim(which):
            return self._then(Choose(stable(self.stage, "Choosing by index"), self._within(_as_indices(which))))
        try:
            return cast(T, only_element(self.stage.get(self._within(index_array([operator.index(which)])), Scope())))
        except Exception as error:
            without_our_frames(error)
            raise

    def replace_errors(self, limit: int) -> Self:
        """Logs up to `limit` samples an epoch that fail, and gives the next good one in the place of each.

        >>> list(fl.source(["1", "x", "3"]).map(int).replace_errors(1))
        [1, 3, 3]
        """
        limit = whole_number("limit", limit, 0)
        return self._then(before_shard(self.stage, lambda stage: ReplaceErrors(stage, limit)))

    def split(self, sizes: Sequence[float], seed: int) -> list[Self]:
        """Random parts, by counts or fractions, that have the same members in every epoch.

        >>> [len(part) for part in fl.range(10).split([0.8, 0.2], seed=0)]
        [8, 2]
        """
        counts, parent = _counts(sizes, self.known_length()), unpadded(self.stage, "split")
        salted = seed_for(parent, "split", Split, seed)
        starts = accumulate(counts, initial=0)
        parts = [self._then(Split(parent, salted, start, count)) for start, count in zip(starts, counts, strict=False)]
        # A split holds earlier shuffles still to keep its members, so their job is done again after it.
        return [part.shuffle(seed) for part in parts] if parent.reshuffles else parts

    def _slice(self, which: slice) -> Stage:
        parent, length = stable(self.stage, "Slicing"), self.stage.length
        if length is not None:
            numbers = range(length)[which]
            return Slice(parent, numbers.start, numbers.stop, numbers.step)
        start = whole_number("On endless data, a slice's start", which.start or 0, 0)
        stop = None if which.stop is None else whole_number("On endless data, a slice's stop", which.stop, 0)
        step = whole_number("On endless data, a slice's step", 1 if which.step is None else which.step, 1)
        return Slice(parent, start, stop, step)

    def _within(self, indices: NDArray[Any]) -> NDArray[Any]:
        length = self.stage.length
        for index in (int(indices.min()), int(indices.max())) if len(indices) else ():
            if not (index >= 0 if length is None else -length <= index < length):
                raise IndexError(
                    f"Index {index} is outside this dataset of {'endless' if length is None else length} elements."
                )
        if length is None or not (indices < 0).any():
            return indices
        return index_array([index % length for index in indices.tolist()])


def dataset_of(stage: Stage) -> Dataset[Any]:
    return MapDataset(stage) if stage.indexed else IterDataset(stage)


def require_dataset[U](dataset: Dataset[U]) -> Dataset[U]:
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"Expected a feedline dataset, not a {type(dataset).__name__}. Wrap it in fl.source or fl.iterate."
        )
    return dataset


def _as_indices(which: Any) -> NDArray[Any]:
    indices = np.asarray(which)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError("Index a dataset with an int, a slice or a flat list of ints. For a mask, use np.flatnonzero.")
    return indices.astype(np.int64)


def _counts(sizes: Sequence[float], length: int) -> list[int]:
    if len(sizes) and min(sizes) >= 0:
        if all(isinstance(size, (int, np.integer)) for size in sizes) and sum(sizes) == length:
            return [int(size) for size in sizes]
        if math.isclose(sum(sizes), 1) and not all(isinstance(size, (int, np.integer)) for size in sizes):
            ends = [round(end * length) for end in accumulate(sizes[:-1])]
            return [stop - start for start, stop in zip([0, *ends], [*ends, length], strict=True)]
    raise ValueError(f"split needs counts that add up to {length}, or fractions that add up to 1, not {list(sizes)}.")

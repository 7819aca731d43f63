"""Datasets: immutable recipes. Each method checks its arguments and returns a new recipe around one more stage."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Generic, Self, TypeVar, cast, get_args, overload

import numpy as np
from numpy.typing import NDArray

from feedline.arguments import one_of, whole_number
from feedline.errors import without_our_frames
from feedline.order.permutation import LONGEST
from feedline.order.ranges import index_array
from feedline.order.seeds import Scope, Seed, digest
from feedline.runtime.run import first_epoch
from feedline.runtime.tasks import Attempt
from feedline.stages.batch import Batch, Collate
from feedline.stages.chunks import Op, Work
from feedline.stages.expand import Expand, Keep
from feedline.stages.map import Call, CallSeeded, CallWithGenerator, CallWithIndex, Map
from feedline.stages.repeat import NOTHING_TO_REPEAT, Repeat
from feedline.stages.select import Choose, Slice, Split
from feedline.stages.shard import Remainder, Shard
from feedline.stages.shuffle import Shuffle
from feedline.stages.stage import Stage, chain
from feedline.stages.values import rows

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Dataset(Generic[T]):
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
        return "\n".join(step.op.label if isinstance(step, Map) else step.signature() for step in steps)

    def known_length(self) -> int:
        if self.stage.length is None:
            why = (
                "is endless. End it with take(n)"
                if self.stage.endless
                else "is a stream, which must be read to count it"
            )
            raise TypeError(f"This dataset has no len: it {why}.")
        return self.stage.length

    def map(self, function: Callable[[T], Any], seed: int | None = None) -> Self:
        """`function(x)` for each element.

        With a seed, the global generators of Python, NumPy and torch are seeded for each element.

        >>> list(fl.range(3).map(lambda x: x * 10))
        [0, 10, 20]
        """
        return self._map(Call("map", function)) if seed is None else self._map(CallSeeded("map", function), seed)

    def map_with_index(self, function: Callable[[int, T], Any]) -> Self:
        """`function(index, x)`, where the index counts this dataset's elements, before any sharding.

        >>> list(fl.source(["a", "b"]).map_with_index(lambda i, x: f"{i}{x}"))
        ['0a', '1b']
        """
        return self._map(CallWithIndex("map_with_index", function))

    def random_map(self, function: Callable[[T, np.random.Generator], Any], seed: int) -> Self:
        """`function(x, rng)`. The draws depend only on the seed, the epoch and the element's place.

        The generator is good for that one call: do not keep it.
        """
        return self._map(CallWithGenerator("random_map", function), whole_number("seed", seed))

    def shuffle(self, seed: int) -> Self:
        """A new order in each epoch.

        >>> sorted(fl.range(4).shuffle(seed=0))
        [0, 1, 2, 3]
        """
        if not self.stage.indexed:
            raise TypeError("A stream cannot be shuffled whole. Shuffle before filter, or use fl.stream(seed=).")
        if self.stage.length is None:
            raise TypeError("An endless dataset cannot be shuffled: call shuffle before repeat.")
        if self.stage.length > LONGEST:
            raise ValueError(f"shuffle takes at most 2**62 elements, not {self.stage.length}.")
        return self._then(Shuffle(self._unpadded("shuffle"), self._seed(Shuffle, seed)))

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
        return self._then(Repeat(self._unpadded("repeat"), times, bool(reseed_each_epoch)))

    def take(self, count: int) -> Self:
        """The first `count` elements of each epoch."""
        return self._then(Slice(self._unpadded("take"), 0, whole_number("count", count, 0)))

    def skip(self, count: int) -> Self:
        """All but the first `count` elements."""
        return self._then(Slice(self._stable("skip"), whole_number("count", count, 0), None))

    def filter(self, predicate: Callable[[T], object]) -> "IterDataset[T]":
        """The elements for which `predicate` is true, as a stream.

        >>> list(fl.range(5).filter(lambda x: x % 2))
        [1, 3]
        """
        return IterDataset(Expand(self._free_to_vary("filter"), Keep("filter", predicate), "filter"))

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
        world_size = whole_number("world_size", world_size, 1)
        if (rank := whole_number("rank", rank, 0)) >= world_size:
            raise ValueError(f"rank must be below world_size, and {rank} is not below {world_size}.")
        if remainder is not None or (world_size > 1 and not self.stage.endless):
            one_of("On finite data, remainder", remainder, get_args(Remainder))
        if remainder == "pad" and isinstance(next(s for s in chain(self.stage) if not isinstance(s, Map)), Batch):
            raise ValueError('remainder="pad" would repeat whole batches unmarked. Put shard before batch.')
        if (self.stage.length or 0) > LONGEST:
            raise ValueError(f"shard takes at most 2**62 elements, not {self.stage.length}. Use take first.")
        return self._then(Shard(self._unpadded("shard"), rank, world_size, remainder))

    def pipe(self, function: Callable[..., U], /, *args: Any, **kwargs: Any) -> U:
        """`function(self, ...)`, to keep a chain readable."""
        return function(self, *args, **kwargs)

    def _then(self, stage: Stage) -> Self:
        return type(self)(stage)

    def _map(self, op: Op, seed: int | None = None) -> Self:
        stage = self.stage
        if isinstance(stage, Shard):
            # Chunks are lazy, so this costs nothing, and indices and draws are those from before the deal.
            return self._then(replace(stage, parent=self._then(stage.parent)._map(op, seed).stage))
        if seed is None:
            return self._then(Map(stage, op))
        # Past this point ranks hold different elements at the same place, and must not draw alike.
        ranks = [step.rank for step in stage.walk() if isinstance(step, Shard) and step.world_size > 1]
        return self._then(Map(stage, op, self._seed(Map, seed, *ranks[:1])))

    def _seed(self, kind: type, seed: int, *salt: int) -> Seed:
        """Salted with the stage's kind and how many of that kind precede it, so that no two share draws."""
        seed = whole_number("seed", seed)
        before = sum(isinstance(step, kind) and getattr(step, "seed", None) is not None for step in chain(self.stage))
        return Seed(seed, digest(kind.__name__.lower(), before, seed, *salt))

    def _unpadded(self, method: str) -> Stage:
        if isinstance(self.stage, Shard) and self.stage.remainder == "pad" and not self.stage.endless:
            raise ValueError(
                f'{method} would hide what shard(remainder="pad") added. Put it before shard, or after shard and batch.'
            )
        return self.stage

    def _stable(self, what: str) -> Stage:
        if self.stage.reshuffles and not self.stage.endless:
            raise ValueError(
                f"{what} on a shuffled dataset would pick other members in each epoch, and leak between parts. "
                "Use split for training and validation parts, shard for ranks, or do it before the shuffle."
            )
        return self._unpadded(what)

    def _free_to_vary(self, method: str) -> Stage:
        """For a stage after which nobody knows the length."""
        for step in chain(self.stage):
            if step.endless:
                break
            if isinstance(step, Shard) and step.world_size > 1 and step.remainder != "uneven":
                raise ValueError(
                    f"With {method} after shard, ranks end at different steps whatever the remainder. "
                    f'Put {method} before shard, repeat() the data, or say remainder="uneven".'
                )
        return self._unpadded(method)


class IterDataset(Dataset[T]):
    """A stream."""


class MapDataset(Dataset[T]):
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
            return self._then(Choose(self._stable("Choosing by index"), self._within(_as_indices(which))))
        chunk = self.stage.get(self._within(index_array([operator.index(which)])), Scope())
        outcome = Attempt(chunk, Work()).run()
        try:
            outcome.raise_if_failed(chunk)
        except Exception as error:
            without_our_frames(error)
            raise
        return cast(T, rows(outcome.values)[0])

    def split(self, sizes: Sequence[float], seed: int) -> list[Self]:
        """Random parts, by counts or fractions, that have the same members in every epoch.

        >>> [len(part) for part in fl.range(10).split([0.8, 0.2], seed=0)]
        [8, 2]
        """
        counts, parent = _counts(sizes, self.known_length()), self._unpadded("split")
        salted = self._seed(Split, seed)
        starts = accumulate(counts, initial=0)
        parts = [self._then(Split(parent, salted, start, count)) for start, count in zip(starts, counts, strict=False)]
        # A split holds earlier shuffles still to keep its members, so their job is done again after it.
        return [part.shuffle(seed) for part in parts] if parent.reshuffles else parts

    def _slice(self, which: slice) -> Stage:
        parent, length = self._stable("Slicing"), self.stage.length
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


def require_dataset(dataset: Dataset[U]) -> Dataset[U]:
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

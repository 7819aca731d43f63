"""Lazy runs of elements.

A stage does no work on data. It returns a chunk: a small tree that says how to compute some elements.
Chunks can be sliced, reordered and joined before anything is read, so elements that another rank
takes, or that a resume skips, cost nothing. Any slice of a chunk is a task that any worker can do.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.order.ranges import spread
from feedline.order.seeds import Indices
from feedline.stages.values import Fields, Selection, Values, concatenate, estimate_bytes, pick

_STRIP_BYTES = 1 << 24

# Says where element `i` came from, such as its file and key. It holds no data, so it may outlive its chunk.
type Namer = Callable[[int], str]
type Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


@dataclass
class Work:
    """One computation of a chunk: its memory, and how far it has come."""

    new_array: Allocate = np.empty
    workers: int = 1  # that may be at such work at once
    one_by_one: bool = False
    arrays: list[NDArray[Any]] = field(default_factory=list)
    copies_dicts: bool = False
    current: tuple[Chunk, int, list[Any]] | None = None
    kept: list[tuple[Any, Indices, list[Any]]] = field(default_factory=list)  # for caches
    made: dict[Any, Any] = field(default_factory=dict)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        self.arrays.append(self.new_array(shape, dtype))
        return self.arrays[-1]

    def begin(self, chunk: Chunk, first: int = 0) -> list[Any]:
        """The list for results from `first` on. Its length tells which element failed or hangs, at no cost."""
        self.current = (chunk, first, [])
        return self.current[2]

    def once[T](self, name: str, make: Callable[[int], T]) -> T:
        """`make(count)`, made once for all the `count` elements that the current op works on."""
        assert self.current
        if (key := (self.current[0], name)) not in self.made:
            self.made[key] = make(len(self.current[0]))
        return cast(T, self.made[key])


class Op:
    """A pure step that turns each element into one other. It is sent to a worker once."""

    label: str  # how errors name it
    runs_user_code = True  # may hold the GIL, and may not be thread-safe
    works_in_strips = False  # returns a list, and loses little by getting a few elements at a time
    fewest_in_a_task = 1
    awaits = False
    seeds_globals = False  # so it must not share a process with the training loop while that runs

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        """Returns the results, appending each to `done` as it goes if one can fail on its own."""
        raise NotImplementedError


class Chunk:
    __slots__ = ()

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, which: Selection) -> Chunk:
        raise NotImplementedError

    def compute(self, work: Work) -> Values:
        raise NotImplementedError

    def namer(self) -> Namer:
        raise NotImplementedError

    def inputs(self) -> Sequence[Chunk]:
        return ()

    def fed_by(self, number: int, failed: Indices) -> Indices:
        """The elements here that need the elements `failed` of input `number`."""
        return failed

    def walk(self) -> Iterator[Chunk]:
        yield self
        for chunk in self.inputs():
            yield from chunk.walk()

    def ops(self) -> list[Op]:
        return [chunk.op for chunk in self.walk() if isinstance(chunk, (Applied, Grouped))]

    def weight(self) -> int:
        """How many source elements stand behind this chunk."""
        return sum(len(chunk) for chunk in self.walk() if isinstance(chunk, Ready))


def _unnamed(index: int) -> str:
    return "an element"


@dataclass(slots=True, eq=False)
class Ready(Chunk):
    """Elements that are already there."""

    values: Values
    name: Namer = _unnamed

    def __len__(self) -> int:
        return len(self.values)

    def take(self, which: Selection) -> Chunk:
        name = self.name
        picked = range(len(self))[which] if isinstance(which, slice) else which
        return Ready(pick(self.values, which), lambda index: name(int(picked[index])))

    def compute(self, work: Work) -> Values:
        if work.copies_dicts and isinstance(self.values, list) and dict in set(map(type, self.values)):
            return [value.copy() if type(value) is dict else value for value in self.values]
        return self.values

    def namer(self) -> Namer:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Ready, (self.values,)  # names are resolved where the chunk was made


@dataclass(slots=True, eq=False)
class Applied(Chunk):
    """`op` on each element of `inner`, with that element's entry of each array in `extras`."""

    op: Op
    inner: Chunk
    extras: tuple[NDArray[Any], ...] = ()

    def __len__(self) -> int:
        return len(self.inner)

    def take(self, which: Selection) -> Chunk:
        return Applied(self.op, self.inner.take(which), tuple(extra[which] for extra in self.extras))

    def compute(self, work: Work) -> Values:
        steps = [self]
        while steps[0].op.works_in_strips and isinstance(inner := steps[0].inner, Applied) and inner.op.works_in_strips:
            steps.insert(0, inner)
        values = steps[0].inner.compute(work)
        if len(steps) == 1:
            return self.op.apply(values, self.extras, work.begin(self), work)
        # A strip at a time through all the steps, so that a decoded video, say, is not held for a whole batch.
        results: list[Any] = []
        width = 1
        while (first := len(results)) < len(values):
            which, largest = slice(first, first + width), 1
            strip = pick(values, which)
            for step in steps:
                strip = step.op.apply(strip, [extra[which] for extra in step.extras], work.begin(step, first), work)
                largest = largest if step is self else max(largest, estimate_bytes(strip[-1]))
            results += strip
            width = max(1, min(_STRIP_BYTES // largest, 64 * width))
        return results

    def namer(self) -> Namer:
        return self.inner.namer()

    def inputs(self) -> Sequence[Chunk]:
        return (self.inner,)


@dataclass(slots=True, eq=False)
class Grouped(Chunk):
    """`op` on each run `inner[bounds[i]:bounds[i + 1]]`."""

    op: Op
    inner: Chunk
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def take(self, which: Selection) -> Chunk:
        if isinstance(which, slice) and which.step in (None, 1):
            first, stop, _ = which.indices(len(self))
            bounds = self.bounds[first : stop + 1]
            return Grouped(self.op, self.inner.take(slice(bounds[0], bounds[-1])), bounds - bounds[0])
        members, bounds = spread(self.bounds[:-1][which], np.diff(self.bounds)[which])
        return Grouped(self.op, self.inner.take(members), bounds)

    def compute(self, work: Work) -> Values:
        values = self.inner.compute(work)
        return self.op.apply(values, self.bounds.tolist(), work.begin(self), work)

    def namer(self) -> Namer:
        name, bounds = self.inner.namer(), self.bounds
        return lambda index: f"the batch that begins with {name(int(bounds[index]))}"

    def inputs(self) -> Sequence[Chunk]:
        return (self.inner,)

    def fed_by(self, number: int, failed: Indices) -> Indices:
        return np.searchsorted(self.bounds, failed, "right") - 1


@dataclass(slots=True, eq=False)
class Joined(Chunk):
    """Element `i` is number `order[i]` of `parts` laid end to end. Each is used once."""

    parts: Sequence[Chunk]
    order: Indices

    def __len__(self) -> int:
        return len(self.order)

    def take(self, which: Selection) -> Chunk:
        picked, starts = self.order[which], _starts(self.parts)
        owners = np.searchsorted(starts, picked, "right") - 1
        return route(owners, lambda owner, at: self.parts[owner].take(picked[at] - starts[owner]))

    def compute(self, work: Work) -> Values:
        return pick(concatenate([part.compute(work) for part in self.parts]), self.order)

    def namer(self) -> Namer:
        name, order = _chained_namer(self.parts), self.order
        return lambda index: name(int(order[index]))

    def inputs(self) -> Sequence[Chunk]:
        return self.parts

    def fed_by(self, number: int, failed: Indices) -> Indices:
        return np.flatnonzero(np.isin(self.order, failed + _starts(self.parts)[number]))


@dataclass(slots=True, eq=False)
class Zipped(Chunk):
    """Tuples of an element from each part, or dicts with `names` as their keys."""

    parts: Sequence[Chunk]
    names: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    def take(self, which: Selection) -> Chunk:
        return Zipped([part.take(which) for part in self.parts], self.names)

    def compute(self, work: Work) -> Values:
        columns = tuple(part.compute(work) for part in self.parts)
        return Fields(columns if self.names is None else dict(zip(self.names, columns, strict=True)))

    def namer(self) -> Namer:
        names = [part.namer() for part in self.parts]
        return lambda index: " with ".join(name(index) for name in names)

    def inputs(self) -> Sequence[Chunk]:
        return self.parts


def join(parts: Sequence[Chunk], order: Indices | None = None) -> Chunk:
    """`parts` end to end, then reordered. Like parts fuse, so that an op still fills one block of memory."""
    first: Any = parts[0] if parts else Ready([])
    like: Any = parts
    if len(parts) <= 1:
        whole: Chunk = first
    elif all(isinstance(part, Ready) for part in parts):
        whole = Ready(concatenate([part.values for part in like]), _chained_namer(parts))
    elif all(isinstance(part, Applied) and part.op is first.op for part in parts):
        extras = zip(*(part.extras for part in like), strict=True)
        whole = Applied(first.op, join([part.inner for part in like]), tuple(map(np.concatenate, extras)))
    elif all(isinstance(part, Grouped) and part.op is first.op for part in parts):
        bounds = np.concatenate([[0], *(np.diff(part.bounds) for part in like)]).cumsum()
        whole = Grouped(first.op, join([part.inner for part in like]), bounds)
    else:
        return Joined(parts, np.arange(sum(map(len, parts))) if order is None else order)
    return whole if order is None else whole.take(order)


def route(owners: Indices, fetch: Callable[[int, Indices], Chunk]) -> Chunk:
    """Element `i` comes from input `owners[i]`; `fetch(owner, places)` gets all that one input gives."""
    by_owner = np.argsort(owners, kind="stable")
    groups = np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1) if len(owners) else []
    parts = [fetch(int(owners[places[0]]), places) for places in groups]
    order = np.empty_like(by_owner)
    order[by_owner] = np.arange(len(owners))
    return join(parts, order if len(parts) > 1 else None)


def _starts(parts: Sequence[Chunk]) -> list[int]:
    return list(accumulate(map(len, parts[:-1]), initial=0))


def _chained_namer(parts: Sequence[Chunk]) -> Namer:
    names, starts = [part.namer() for part in parts], _starts(parts)

    def name(index: int) -> str:
        part = bisect_right(starts, index) - 1
        return names[part](index - starts[part])

    return name

"""The functions that make one dataset of several."""

import builtins
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from feedline.arguments import one_of, whole_number
from feedline.building.rules import free_to_vary, unpadded
from feedline.dataset import Dataset, IterDataset, dataset_of, require_dataset
from feedline.order.mixture import whole_weights
from feedline.order.seeds import Seed, digest
from feedline.stages.combine import UNEQUAL, Concatenate, Zip
from feedline.stages.interleave import Interleave
from feedline.stages.iterate import Iterate, is_stateful
from feedline.stages.join import Join
from feedline.stages.lanes import Lanes, part_of
from feedline.stages.measure import Key, Size
from feedline.stages.mix import Mix
from feedline.stages.stage import Stage

Part = Callable[[Dataset[Any]], Any]


def mix(
    datasets: Sequence[Dataset[Any]] | Mapping[str, Dataset[Any]],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    seed: int = 0,
    stop: Literal["first", "all"] = "first",
    by: Callable[[Any], int] | None = None,
) -> Dataset[Any]:
    """Elements of each dataset in proportion to its weight, in a seeded order. Equal weights by default.

    It ends when the `"first"` input does, or when `"all"` have. `by` gives each element's size, to count
    tokens instead of samples. Inputs and weights may change at a restore; weight 0 retires an input.

    >>> sorted(fl.mix([fl.source(["a"]).repeat(), fl.source(["b"]).repeat()], [3, 1]).take(16))[11:13]
    ['a', 'b']
    """
    one_of("stop", stop, ("first", "all"))
    named = isinstance(datasets, Mapping)
    stages = _stages("mix", datasets.values() if isinstance(datasets, Mapping) else datasets)
    names = list(datasets) if named else list(range(len(stages)))
    if weights is not None and isinstance(weights, Mapping) != named:
        raise TypeError("Give mix its datasets and its weights in the same form: two lists, or two dicts by name.")
    given: dict[Any, Any] = dict.fromkeys(names, 1)
    if weights is not None:
        given = dict(weights) if isinstance(weights, Mapping) else dict(enumerate(weights))
    if odd := given.keys() ^ set(names):
        raise ValueError(f"mix needs one weight for each dataset, and these have only one of the two: {list(odd)}.")
    for name, weight in given.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"The weight of {name!r} is {weight!r}. Give a number above 0, or 0 to retire it.")
    if not any(given.values()) or len(set(map(str, names))) < len(names):
        raise ValueError("mix needs different names for its inputs, and at least one weight above 0.")
    sources = dict(builtins.zip(map(str, names), stages, strict=True))
    whole = tuple(whole_weights([given[name] for name in names]))
    salted = Seed(whole_number("seed", seed), digest("mix", seed))
    return dataset_of(Mix(sources, whole, salted, stop == "all", None if by is None else Size("mix", by)))


def concatenate(*datasets: Any) -> Dataset[Any]:
    """One dataset after another. They may be given as a list too.

    >>> list(fl.concatenate(fl.range(2), fl.source(["a"])))
    [0, 1, 'a']
    """
    stages = _stages("concatenate", _one_list(datasets))
    if any(stage.endless for stage in stages[:-1]):
        raise ValueError("Nothing after an endless dataset would be reached. End it with take, or use fl.mix.")
    return dataset_of(Concatenate(stages))


def zip(*datasets: Any, stop: Literal["first", "all"] | None = None, fill: Any = None) -> Dataset[Any]:
    """Tuples of an element from each dataset; from a dict of datasets, dicts.

    Finite ones must be equally long, unless it is to `stop` when the `"first"` ends, or when `"all"` have.
    `fill` then stands in for those that ended sooner.

    >>> list(fl.zip(fl.range(2), fl.source(["a", "b"])))
    [(0, 'a'), (1, 'b')]
    """
    if stop is not None:
        one_of("stop", stop, ("first", "all"))
    if fill is not None and stop != "all":
        raise ValueError('zip uses fill only with stop="all". Add that, or leave fill out.')
    given = _one_list(datasets)
    stages = _stages("zip", given.values() if isinstance(given, Mapping) else given)
    if stop is None and len(lengths := {stage.length for stage in stages} - {None}) > 1:
        raise ValueError(f"zip needs datasets of one length, not {lengths}. {UNEQUAL}")
    return dataset_of(Zip(stages, tuple(given) if isinstance(given, Mapping) else None, stop, fill))


def interleave[T](datasets: Iterable[Dataset[T]], cycle_length: int | None = None) -> IterDataset[T]:
    """An element from each of `cycle_length` datasets in turn, by default all. One that ends gives way to the next.

    >>> list(fl.interleave([fl.range(3), fl.source(["a"]), fl.source(["b"])], cycle_length=2))
    [0, 'a', 1, 'b', 2]
    """
    stages = _stages("interleave", datasets)
    width = len(stages) if cycle_length is None else whole_number("cycle_length", cycle_length, 1)
    if sum(stage.endless for stage in stages[:-1]) >= width:
        raise ValueError("Endless inputs would keep every turn, and later ones never begin. Raise cycle_length.")
    return IterDataset(Interleave(stages, width))


def _its_key(sample: Any) -> Any:
    return sample["__key__"]


def join(
    left: Dataset[Any],
    right: Dataset[Any],
    key: Callable[[Any], Any] = _its_key,
    right_key: Callable[[Any], Any] | None = None,
) -> IterDataset[tuple[Any, Any]]:
    """Each element of `left` with the one of `right` that has its key, by default its `"__key__"`.

    >>> list(fl.join(fl.source(["b1", "a1"]), fl.source(["a2", "b2"]), key=lambda word: word[0]))
    [('b1', 'b2'), ('a1', 'a2')]
    """
    first, second = _stages("join", [left, right])
    if second.endless or second.reshuffles:
        raise ValueError("join looks elements up in its second dataset: shuffle and repeat only the first.")
    return IterDataset(Join(first, second, Key("join", key), Key("join", right_key or key)))


def lanes[T](count: int, build: Callable[[Part], Dataset[T]]) -> IterDataset[T]:
    """`count` pipelines that take turns. A rank builds and runs only its own, so no work is repeated.

    `build(part)` makes one lane, where `part(dataset)` is that lane's share of a source.

    >>> list(fl.lanes(2, lambda part: part(fl.range(6)).batch(2)))
    [array([0, 2]), array([1, 3]), array([4]), array([5])]
    """
    count = whole_number("The number of lanes", count, 1)

    def lane(number: int) -> Stage:
        parts = []

        def part(dataset: Dataset[Any]) -> Dataset[Any]:
            parts.append(dataset)
            return dataset_of(part_of(require_dataset(dataset).stage, number, count))

        try:
            stage = require_dataset(build(part)).stage
        except ValueError as error:
            error.add_note(f"In lane {number} of {count}. A source with fewer elements leaves some lanes none.")
            raise
        if not parts:
            raise ValueError("build must call part(dataset) on its sources, or every lane would repeat them.")
        return stage

    stage = Lanes(count, lane)
    for number in (0, count - 1):  # the last has the smallest parts; every rank should meet its errors
        stage.lane(number)
    return IterDataset(stage)


def _one_list(datasets: tuple[Any, ...]) -> Any:
    return datasets[0] if len(datasets) == 1 and not isinstance(datasets[0], Dataset) else datasets


def _stages(name: str, datasets: Iterable[Dataset[Any]]) -> tuple[Stage, ...]:
    stages = tuple(unpadded(require_dataset(dataset).stage, name) for dataset in datasets)
    if not stages:
        raise ValueError(f"{name} needs at least one dataset.")
    if not all(stage.indexed for stage in stages):
        for stage in stages:
            free_to_vary(stage, name)
    stateful = [
        id(s.source) for stage in stages for s in stage.walk() if isinstance(s, Iterate) and is_stateful(s.source)
    ]
    if len(set(stateful)) < len(stateful):
        raise ValueError(f"Two inputs of {name} read one source that has a single state. Give each its own.")
    return stages

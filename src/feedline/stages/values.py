"""Computed elements, held as rows or as columns, and the nested structures that samples are made of."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import Indices

# A list of elements, an array or tensor whose rows are the elements, or one of the classes below.
Values: TypeAlias = Any
Selection: TypeAlias = slice | Indices

_SAMPLED = 5
_OBJECT_BYTES = 40


@dataclass(frozen=True)
class Integers:
    """Python ints, kept as an array until someone looks at them."""

    array: NDArray[Any]

    def __len__(self) -> int:
        return len(self.array)


@dataclass(frozen=True)
class Fields:
    """Dicts or tuples, kept as one column of values for each field."""

    columns: dict[Any, Values] | tuple[Values, ...]

    def __len__(self) -> int:
        return len(next(iter(children(self.columns))))

    def each(self, function: Callable[[Values], Values]) -> "Fields":
        return Fields(rebuild(self.columns, map(function, children(self.columns))))


def rows(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    if isinstance(values, Integers):
        return list(values.array.tolist())
    if not isinstance(values, Fields):
        return list(values)
    like = values.columns
    records = zip(*map(rows, children(like)), strict=True)
    if isinstance(like, dict):
        return list(map(dict, map(zip, repeat(list(like)), records)))
    return list(records) if type(like) is tuple else [rebuild(like, record) for record in records]


def pick(values: Values, which: Selection) -> Values:
    if isinstance(values, Integers):
        return Integers(values.array[which])
    if isinstance(values, Fields):
        return values.each(lambda column: pick(column, which))
    if isinstance(values, list) and not isinstance(which, slice):
        return [values[index] for index in which.tolist()]
    return values[which]


def concatenate(parts: list[Values]) -> Values:
    if all(isinstance(part, Integers) for part in parts):
        return Integers(np.concatenate([part.array for part in parts]))
    return list(chain.from_iterable(map(rows, parts)))


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def is_structure(value: Any) -> bool:
    return isinstance(value, (dict, tuple, Mapping)) or hasattr(type(value), "__dataclass_fields__")


def children(structure: Any) -> Iterable[Any]:
    if isinstance(structure, (tuple, list)):
        return structure
    if isinstance(structure, (dict, Mapping)):
        return structure.values()
    return [getattr(structure, field.name) for field in dataclasses.fields(structure)]


def rebuild(like: Any, members: Iterable[Any]) -> Any:
    """A structure of the same kind as `like`, around other children."""
    if isinstance(like, (dict, Mapping)):
        return dict(zip(like, members, strict=True))
    if isinstance(like, list):
        return list(members)
    if isinstance(like, tuple):
        return getattr(type(like), "_make", tuple)(members)
    # Not through __init__, whose checks and conversions were written for one sample.
    result = copy.copy(like)
    for field, member in zip(dataclasses.fields(like), members, strict=True):
        object.__setattr__(result, field.name, member)
    return result


def estimate_bytes(value: Any, depth: int = 6) -> int:
    """Roughly the memory behind `value`, from a few members of each long list."""
    kind = type(value)
    if kind is bytes or kind is str:
        return len(value) + _OBJECT_BYTES
    if kind is int or kind is float or depth == 0:
        return _OBJECT_BYTES
    if kind is not dict and isinstance(size := getattr(value, "nbytes", None), int):
        return size + _OBJECT_BYTES
    if kind is dict or isinstance(value, list) or is_structure(value):
        members = value if isinstance(value, list) else list(children(value))
        some = members[:: len(members) // _SAMPLED + 1] if isinstance(value, list) else members[:64]
        total = sum([estimate_bytes(member, depth - 1) for member in some])
        return sys.getsizeof(value) + total * len(members) // max(len(some), 1)
    if isinstance(size := getattr(value, "size", None), tuple) and hasattr(value, "getbands"):
        return int(4 * size[0] * size[1])  # a Pillow image
    return sys.getsizeof(value) + estimate_bytes(getattr(value, "__dict__", 0), depth - 1)

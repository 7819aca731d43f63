"""Computed elements, held as rows or as columns, and the nested structures that samples are made of."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from operator import setitem
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import Indices

# A list of elements, an array or tensor whose rows are the elements, or one of the classes below.
type Values = Any
type Selection = slice | Indices

_SAMPLED = 5
_OBJECT_BYTES = 40
_FASTEST_FILL = 20e9  # bytes a second
_IMMUTABLE = {int, float, bool, str, bytes, type(None)}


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

    def each(self, function: Callable[[Values], Values]) -> Fields:
        return Fields(rebuild(self.columns, map(function, children(self.columns))))


def rows(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    if isinstance(values, Integers):
        return cast(list[Any], values.array.tolist())
    if not isinstance(values, Fields):
        return list(values)
    like = values.columns
    if isinstance(like, dict):
        dicts: list[Any] = [{} for _ in range(len(values))]
        for key, column in like.items():
            deque(map(setitem, dicts, repeat(key), rows(column)), maxlen=0)
        return dicts
    records = zip(*map(rows, children(like)), strict=True)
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
    """Columns stay columns where they are alike."""
    first = parts[0]
    if all(type(part) is type(first) for part in parts):
        if isinstance(first, Integers):
            return Integers(np.concatenate([part.array for part in parts]))
        if isinstance(first, np.ndarray) and len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
            return np.concatenate(parts)
        if isinstance(first, Fields) and len({_outline(part.columns) for part in parts}) == 1:
            columns = zip(*(children(part.columns) for part in parts), strict=True)
            return Fields(rebuild(first.columns, [concatenate(list(column)) for column in columns]))
    return list(chain.from_iterable(map(rows, parts)))


def _outline(structure: Any) -> tuple[Any, ...]:
    return type(structure), tuple(structure) if isinstance(structure, dict) else len(list(children(structure)))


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


def detached(value: Any) -> Any:
    """A copy that shares nothing that can change."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray or (kind in (dict, list) and _IMMUTABLE.issuperset(map(type, children(value)))):
        return value.copy()
    if kind in (dict, list, tuple):
        return rebuild(value, map(detached, children(value)))
    return value.clone() if is_tensor(value) else copy.deepcopy(value)


def same(one: Any, other: Any, tolerance: float = 0) -> bool:
    """Whether two samples are equal, as far as can be told. NaN equals NaN."""
    if type(one) is not type(other) or (isinstance(one, Mapping) and list(one) != list(other)):
        return False
    if isinstance(one, list) or is_structure(one):
        ones, others = list(children(one)), list(children(other))
        return len(ones) == len(others) and all(map(same, ones, others, repeat(tolerance)))
    if isinstance(one, (str, bytes, int, set)):
        return bool(one == other)
    try:
        one, other = np.asarray(one), np.asarray(other)
    except TypeError, ValueError, RuntimeError:
        return True
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.kind in "fc":
        return np.allclose(one, other, tolerance, tolerance / 100, equal_nan=True)
    return one.dtype.kind == "O" or np.array_equal(one, other)


def new_bytes(size: float, seconds: float) -> float:
    """How much of `size` can be new memory, if it took `seconds` to produce. The rest was there already."""
    return min(size, seconds * _FASTEST_FILL) + 1


def estimate_bytes(value: Any, depth: int = 6) -> int:
    """Roughly the memory behind `value`, from a few members of each long list."""
    kind = type(value)
    if kind is bytes or kind is str:
        return len(value) + _OBJECT_BYTES
    if kind is int or kind is float or depth == 0:
        return _OBJECT_BYTES
    if kind is not dict and getattr(value, "is_sparse", None) is True:  # torch raises if asked for its nbytes
        return int(value._values().nbytes + value._indices().nbytes)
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


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: Any  # that of an array or a tensor, or else the Python type


def spec_of(value: Any) -> Any:
    if is_structure(value):
        return rebuild(value, map(spec_of, children(value)))
    if isinstance(value, list):
        inner = spec_of(value[0]) if value else None
        return Spec((len(value), *inner.shape), inner.dtype) if isinstance(inner, Spec) else Spec((len(value),), object)
    return Spec(tuple(getattr(value, "shape", ())), getattr(value, "dtype", type(value)))

"""Turns samples into one batch of the same structure. No value is ever cut or rounded to fit."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.stages.chunks import Work
from feedline.stages.values import Fields, Integers, Values, children, is_structure, is_tensor, rebuild, rows

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_PLAIN = {int: np.int64, float: np.float64, bool: np.bool_}
_WORTH_A_LOOP = 16_384  # bytes in one sample


def collate(samples: Values, work: Work, path: str = "") -> Any:
    if not isinstance(samples, list):
        return _from_columns(samples, work, path)
    first, kinds = samples[0], set(map(type, samples))
    if len(kinds) == 1:
        if type(first) in (str, bytes):
            return samples
        if type(first) is np.ndarray:
            return _stack(samples, work, path)
        if type(first) in _PLAIN:
            try:
                return np.array(samples, _PLAIN[type(first)])
            except OverflowError:
                return _numbers(samples)
    if kinds <= {np.str_, np.bytes_}:
        return [sample.item() for sample in samples]
    if is_structure(first):
        columns = columns_of(samples, kinds, path)
        return rebuild(first, [collate(column, work, f"{path}[{key!r}]") for key, column in columns.items()])
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return _numbers(samples)
    if all(map(is_tensor, samples)):
        return _stack_tensors(samples, work, path)
    if len(kinds) == 1 and type(first).__name__ == "MaskedArray":
        _require_one_shape(samples, path)
        return np.ma.stack(samples)
    if all(kind in (list, np.ndarray, np.memmap) or issubclass(kind, _NUMBERS) for kind in kinds):
        if not all(map(holds_numbers, filter(_is_filled, samples))) or not any(map(_is_filled, samples)):
            return samples
        arrays = [_numbers(sample) if isinstance(sample, list) else np.asarray(sample) for sample in samples]
        if all(isinstance(array, np.ndarray) for array in arrays):
            return _stack(arrays, work, path, samples)
    return samples


def _is_filled(sample: Any) -> bool:
    return not isinstance(sample, list) or bool(sample)


def holds_numbers(sample: Any) -> bool:
    """Going by the first leaf. NumPy would also swallow images and tensors."""
    while isinstance(sample, (list, tuple)) and sample:
        sample = sample[0]
    return isinstance(sample, (np.ndarray, *_NUMBERS))


def _from_columns(column: Values, work: Work, path: str) -> Any:
    if isinstance(column, Fields):
        like = column.columns
        named = like.items() if isinstance(like, dict) else enumerate(like)
        return rebuild(like, [collate(inner, work, f"{path}[{key!r}]") for key, inner in named])
    array = column.array if isinstance(column, Integers) else column
    if isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind in "OSTU":
        return collate(rows(column), work, path)
    return array


def columns_of(samples: list[Any], kinds: set[type], path: str) -> dict[Any, list[Any]]:
    first = samples[0]
    try:
        if isinstance(first, (dict, Mapping)):
            # Lengths first: a defaultdict would invent the keys that it lacks.
            if len(set(map(len, samples))) > 1 or (kinds != {dict} and len(set(map(frozenset, samples))) > 1):
                raise KeyError
            columns = {key: [sample[key] for sample in samples] for key in first}
        elif len(kinds) == 1:
            columns = dict(enumerate(map(list, zip(*map(children, samples), strict=True))))
        else:
            raise TypeError
    except LookupError, TypeError, ValueError:
        other = next(sample for sample in samples if _outline(sample) != _outline(first))
        raise ValueError(
            f"Cannot batch {_field(path)}: one is {_outline(first)} and another {_outline(other)}"
            f"{_key(other)}. Give them the same fields in a map, or pass collate=."
        ) from None
    return columns


def _numbers(numbers: list[Any]) -> Any:
    """An array, if one can hold exactly these (perhaps nested) numbers; else the list."""
    try:
        array = np.array(numbers)
    except ValueError:
        return numbers
    return array if array.dtype.kind in "biumM" or (array.dtype.kind in "fc" and _exact(array, numbers)) else numbers


def _exact(array: NDArray[Any], originals: list[Any]) -> bool:
    """Whether the integers among `originals` survived becoming floats. Python compares the two exactly."""
    large = np.argwhere(np.abs(array) >= np.float64(2**53))
    for place in large.tolist():
        original: Any = originals
        for index in place:
            original = original[index]
        if isinstance(original, (int, np.integer)) and int(original) != array[tuple(place)].item():
            return False
    return True


def _stack(arrays: list[Any], work: Work, path: str, originals: list[Any] | None = None) -> Any:
    first = arrays[0]
    _require_one_shape(arrays, path)
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        if len({dtype.kind in "biufc" for dtype in dtypes}) > 1:
            return originals or arrays
        mixed = np.stack(arrays)
        return mixed if mixed.dtype.kind not in "fc" or _exact(mixed, arrays) else originals or arrays
    if first.base is not None and (block := _already_in_place(arrays, work)) is not None:
        return block
    if first.nbytes < _WORTH_A_LOOP or first.dtype.hasobject:
        return np.array(arrays, first.dtype)
    batch = work.allocate((len(arrays), *first.shape), first.dtype)
    for at, array in enumerate(arrays):
        batch[at] = array
    return batch


def _already_in_place(arrays: list[NDArray[Any]], work: Work) -> NDArray[Any] | None:
    """The stretch of one of this task's own blocks whose rows these arrays are, if they are."""
    first = arrays[0]
    for block in work.arrays:
        if block.shape[1:] != first.shape or block.dtype != first.dtype or not first.nbytes:
            continue
        row = (first.ctypes.data - block.ctypes.data) // first.nbytes
        stretch = block[row : row + len(arrays)]
        if row >= 0 and len(stretch) == len(arrays):
            places = range(stretch.ctypes.data, stretch.ctypes.data + stretch.nbytes, first.nbytes)
            if all(a.ctypes.data == at and a.flags.c_contiguous for a, at in zip(arrays, places, strict=True)):
                return stretch
    return None


def _stack_tensors(tensors: list[Any], work: Work, path: str) -> Any:
    torch = sys.modules["torch"]
    try:
        arrays = [tensor.numpy() for tensor in tensors]
    except TypeError, RuntimeError:  # bfloat16, another device, or part of a graph
        _require_one_shape(tensors, path)
        return torch.stack(tensors)
    batch = _stack(arrays, work, path, tensors)
    return batch if batch is tensors else torch.from_numpy(batch)


def _require_one_shape(arrays: list[Any], path: str) -> None:
    if len(shapes := {array.shape for array in arrays}) > 1:
        one, another = sorted(map(tuple, shapes))[:2]
        raise ValueError(
            f"Cannot batch {_field(path)}: one has shape {one} and another {another}. "
            "Give them one shape in a map, or pass collate=fl.pad()."
        )


def _field(path: str) -> str:
    return f"field {path} of these samples" if path else "these samples"


def _outline(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"a dict of {sorted(sample, key=repr)}"
    return f"a {type(sample).__name__}" + (f" of {len(sample)}" if isinstance(sample, tuple) else "")


def _key(sample: Any) -> str:
    return f" (key {sample['__key__']!r})" if isinstance(sample, Mapping) and "__key__" in sample else ""

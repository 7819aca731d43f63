"""A collate function that pads."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feedline.stages.chunks import Work
from feedline.stages.collate import collate, columns_of, holds_numbers
from feedline.stages.values import is_structure, is_tensor, rebuild


def holding_fill(dtype: np.dtype[Any], fill: Any) -> np.dtype[Any]:
    """`dtype`, widened if it cannot hold `fill`, as unsigned tokens cannot hold -100."""
    if dtype.kind in "fc" or np.array(fill).astype(dtype) == fill:
        return dtype
    if dtype == np.uint64 and isinstance(fill, (int, np.integer)):
        return np.dtype(np.int64)  # and not floats
    return np.result_type(dtype, np.min_scalar_type(fill) if isinstance(fill, (int, np.integer)) else np.float32)


@dataclass(frozen=True)
class Pad:
    fields: Collection[Any] | None
    fill: Any
    length: Any
    multiple_of: int
    batch_size: int | None

    runs_on_threads: ClassVar[bool] = True

    def __call__(self, samples: list[Any]) -> Any:
        missing = (self.batch_size or len(samples)) - len(samples)
        if missing < 0:
            raise ValueError(f"A batch of {len(samples)} cannot be padded to batch_size={self.batch_size}.")
        batch = self._padded(samples, None, "", missing)[0]
        if self.batch_size is None:
            return batch
        if not isinstance(batch, dict):
            raise TypeError('pad(batch_size=) marks real samples in a field "valid", so samples must be dicts.')
        return {**batch, "valid": np.arange(self.batch_size) < len(samples)}

    def _padded(self, samples: list[Any], field: Any, path: str, missing: int) -> tuple[Any, NDArray[Any] | None]:
        """One field's batch, and its mask if it holds sequences."""
        first = samples[0]
        if is_structure(first):
            columns = columns_of(samples, set(map(type, samples)), path)
            if (
                not path
                and (unknown := self._named() - columns.keys())
                and not any(map(is_structure, first.values() if isinstance(first, Mapping) else ()))
            ):
                raise KeyError(f"pad was told of the fields {sorted(unknown)}, and the samples have {list(columns)}.")
            parts = {key: self._padded(column, key, f"{path}[{key!r}]", missing) for key, column in columns.items()}
            batch = rebuild(first, [values for values, _ in parts.values()])
            if isinstance(batch, dict):
                masks = {f"{key}_mask": mask for key, (_, mask) in parts.items() if mask is not None}
                batch |= {name: mask for name, mask in masks.items() if name not in batch}
            return batch, None
        fill = self.fill.get(field, 0) if isinstance(self.fill, Mapping) else self.fill
        arrays = self._sequences(samples, field)
        if arrays is None:
            return _with_more_rows(collate(samples, Work(), path), missing, fill), None
        values, mask = self._stacked(arrays, field, path, missing, fill)
        if is_tensor(first):
            values, mask = map(sys.modules["torch"].from_numpy, (values, mask))
        return values, mask

    def _named(self) -> set[Any]:
        return {
            key for option in (self.fields, self.fill, self.length) if isinstance(option, Collection) for key in option
        }

    def _sequences(self, samples: list[Any], field: Any) -> list[NDArray[Any]] | None:
        """The samples as arrays, if this field is one to pad: a named one, or by default a flat or ragged one."""
        if self.fields is not None and field not in self.fields:
            return None
        if set(map(type, samples)) != {np.ndarray} and not all(
            is_tensor(s) or (isinstance(s, (list, np.ndarray)) and (not np.size(s[:1]) or holds_numbers(s)))
            for s in samples
        ):
            return None
        arrays = list(map(np.asarray, samples))
        if arrays[0].dtype.kind not in "biufc" or not arrays[0].ndim:
            return None
        return arrays if self.fields or arrays[0].ndim == 1 or len({array.shape for array in arrays}) > 1 else None

    def _stacked(self, arrays: list[Any], field: Any, path: str, missing: int, fill: Any) -> tuple[Any, Any]:
        sizes = np.array([*map(len, arrays), *[0] * missing])
        filled = [array for array in arrays if len(array)]
        length = self.length.get(field) if isinstance(self.length, Mapping) else self.length
        if length is None:
            length = -(-int(sizes.max()) // self.multiple_of) * self.multiple_of
        elif sizes.max() > length:
            raise ValueError(f"Field {path} has length {sizes.max()}, over pad's length={length}. Cut it in a map.")
        dtypes = {array.dtype for array in filled}
        dtype = holding_fill(np.result_type(*dtypes) if dtypes else np.dtype(np.int64), fill)
        rest = tuple(map(max, zip(*{array.shape[1:] for array in filled}, strict=True)))
        batch: Any = np.zeros((len(sizes), length, *rest), dtype)  # zeros come cheaper than any other fill
        if fill:
            batch.fill(fill)
        for at, array in enumerate(arrays):
            if rest and len(array):
                batch[(at, *map(slice, array.shape))] = array
            elif len(array):
                batch[at, : len(array)] = array
        # Each row of the mask is a stretch of one long step from true to false.
        step = np.zeros(2 * length, bool)
        step[:length] = True
        return batch, np.ndarray((length + 1, length), bool, step, strides=(1, 1))[length - sizes]


def _with_more_rows(batch: Any, missing: int, fill: Any) -> Any:
    if not missing:
        return batch
    if isinstance(batch, list):
        return batch + [type(batch[0])() if isinstance(batch[0], (str, bytes)) else None] * missing
    array = np.asarray(batch)
    array = np.concatenate([array, np.full((missing, *array.shape[1:]), fill, holding_fill(array.dtype, fill))])
    return sys.modules["torch"].from_numpy(array) if is_tensor(batch) else array

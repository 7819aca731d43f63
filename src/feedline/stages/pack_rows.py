"""The work on data that packing needs: measuring samples, cutting them, and filling rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.order.seeds import Indices
from feedline.stages.chunks import Op, Work
from feedline.stages.pad import holding_fill
from feedline.stages.values import Fields, Values, rows


@dataclass(frozen=True)
class RowFormat:
    lengths: tuple[tuple[str, int], ...]
    carried: tuple[str, ...]  # without segment ids; as a list for each row unless they have a length too
    fills: tuple[Any, ...]

    def checked(self, sample: Any) -> dict[str, Any]:
        """The sample with an array in each field that has a length."""
        expected = {field for field, _ in self.lengths} | set(self.carried)
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"pack needs dict samples with the fields {sorted(expected)}, not a {type(sample).__name__}."
            )
        if sample.keys() != expected:
            raise ValueError(
                f"pack expects the fields {sorted(expected)}, and this sample has {list(sample)}. List each field in "
                "lengths or in meta_features, or remove it in a map."
            )
        checked = dict(sample)
        for field, _ in self.lengths:
            value = sample[field]
            array = np.asarray(value, np.int64 if isinstance(value, list) and not value else None)
            if array.dtype.kind not in "biufc" or not (array.ndim or field in self.carried):
                raise TypeError(
                    f"pack needs a sequence of numbers in {field!r}, not this {type(value).__name__}. Tokenise text "
                    "first, and name single values in meta_features."
                )
            checked[field] = np.atleast_1d(array)
        return checked


@dataclass(frozen=True, eq=False)
class _RowOp(Op):
    format: RowFormat
    label = "pack"
    runs_user_code = False


class Prepare(_RowOp):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        samples, fields = rows(values), [field for field, _ in self.format.lengths]
        if not self._are_arrays(samples, fields):
            for sample in samples:
                done.append(self.format.checked(sample))
            samples = done
        return Fields((samples, np.array([[len(sample[field]) for sample in samples] for field in fields]).T))

    def _are_arrays(self, samples: list[Any], fields: list[str]) -> bool:
        expected = {*fields, *self.format.carried}
        if not all(type(sample) is dict and sample.keys() == expected for sample in samples):
            return False
        arrays = [sample[field] for field in fields for sample in samples]
        if set(map(type, arrays)) != {np.ndarray} or not all(array.ndim for array in arrays):
            return False
        return all(dtype.kind in "biufc" for dtype in {array.dtype for array in arrays})


class Cut(_RowOp):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        samples, sizes = Prepare(self.format).apply(values, (), done, work).columns
        samples, fields = samples[:], [field for field, _ in self.format.lengths]
        done.clear()
        if len(wrong := np.flatnonzero((sizes != extras[2]).any(axis=1))):
            done += samples[: (at := int(wrong[0]))]
            raise ValueError(f"sizes= gives this sample the lengths {extras[2][at]}, and it has {sizes[at]}.")
        for at in np.flatnonzero((extras[1] - extras[0] != sizes).any(axis=1)).tolist():
            spans = zip(fields, extras[0][at].tolist(), extras[1][at].tolist(), strict=True)
            samples[at] = samples[at] | {field: samples[at][field][start:stop] for field, start, stop in spans}
        return samples


class Carried(list[Any]):
    """The values of one row's samples. `batch` leaves these as lists, as their lengths differ."""


class FillRows(_RowOp):
    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        samples = rows(values)
        kinds = (
            {(sample[field].dtype, sample[field].shape[1:]) for sample in samples} for field, _ in self.format.lengths
        )
        if all(len(kind) == 1 for kind in kinds):
            return self._rows(samples, np.array(extras), work)
        for first, stop in pairwise(extras):  # each row gets its own type, whatever else is in the task
            done += rows(self._rows(samples[first:stop], np.array([0, stop - first]), work))
        return done

    def _rows(self, samples: list[Any], bounds: Indices, work: Work) -> Fields:
        columns: dict[str, Any] = {}
        edges = list(pairwise(bounds.tolist()))
        numbers = np.arange(1, len(samples) + 1) - bounds[:-1].repeat(np.diff(bounds))
        ids = np.insert(numbers, bounds[1:], 0).astype(np.int32)  # each row's samples, then its padding
        for (field, length), fill in zip(self.format.lengths, self.format.fills, strict=True):
            arrays = [sample[field] for sample in samples]
            sizes = np.fromiter(map(len, arrays), np.int64, len(arrays))
            gaps = length - np.add.reduceat(sizes, bounds[:-1])
            filled = [array for array in arrays if len(array)] if not sizes.all() else arrays
            like = (filled or arrays)[0]
            dtype = holding_fill(np.result_type(*{array.dtype for array in filled or arrays}), fill)
            padding = np.full((int(gaps.max()), *like.shape[1:]), fill, dtype)
            if filled is not arrays:
                arrays = [array if len(array) else padding[:0] for array in arrays]
            columns[field] = _joined(arrays, padding, edges, gaps, length, work)
            if field not in self.format.carried:
                ramp = np.arange(length, dtype=np.int32)
                columns[f"{field}_segment_ids"] = ids.repeat(np.insert(sizes, bounds[1:], gaps)).reshape(-1, length)
                ramps = [ramp[:size] for size in sizes.tolist()]
                columns[f"{field}_positions"] = _joined(ramps, ramp * 0, edges, gaps, length, work)
        for field in self.format.carried:
            if field not in columns:
                columns[field] = [Carried(sample[field] for sample in samples[first:stop]) for first, stop in edges]
        return Fields(columns)


def _joined(
    arrays: list[Any], padding: NDArray[Any], edges: list[tuple[int, int]], gaps: Indices, length: int, work: Work
) -> NDArray[Any]:
    parts = []
    for (first, stop), gap in zip(edges, gaps.tolist(), strict=True):
        parts += arrays[first:stop]
        parts.append(padding[:gap])
    out = work.allocate((len(edges), length, *padding.shape[1:]), padding.dtype)
    np.concatenate(parts, out=out.reshape(len(edges) * length, *padding.shape[1:]))
    return out


def cumulative_lengths(segment_ids: Any, include_padding: bool = True) -> NDArray[np.int32]:
    """The bounds of the sequences in packed rows laid end to end, as variable-length attention takes them.

    Each row's padding counts as one more sequence. Leave it out if the tokens are unpadded first.

    >>> fl.cumulative_lengths([[1, 1, 2, 0], [1, 1, 1, 1]])
    array([0, 2, 3, 4, 8], dtype=int32)
    """
    ids = np.atleast_2d(np.asarray(segment_ids))
    begins = np.ones(ids.shape, bool)
    begins[..., 1:] = ids[..., 1:] != ids[..., :-1]
    kept = begins.ravel() if include_padding else begins[ids != 0]
    return np.append(np.flatnonzero(kept), len(kept)).astype(np.int32)

"""The arguments of `pack` and `pad`."""

from collections.abc import Collection, Mapping
from numbers import Number
from typing import Any, get_args

import numpy as np

from feedline.arguments import one_of, optional_count, whole_number
from feedline.building.rules import free_to_vary
from feedline.stages.pack import Overflow, PackEndToEnd, Packing, PackKnown, PackMethod, PackWindows
from feedline.stages.pack_rows import RowFormat
from feedline.stages.pad import Pad
from feedline.stages.stage import Stage


def pad(
    fields: Collection[str] | None = None,
    *,
    fill: Any = 0,
    length: int | Mapping[str, int] | None = None,
    multiple_of: int = 1,
    batch_size: int | None = None,
) -> Pad:
    """A `collate` that pads sequences at their end. In a dict, `field_mask` is true for what is real.

    >>> fl.pad(fill=-1)([{"x": [7]}, {"x": [8, 9]}])["x"].tolist()
    [[7, -1], [8, 9]]

    Args:
        fields: Those to pad. By default every flat sequence of numbers, and any array whose shape varies.
        fill: The padding, or a dict of it by field: `{"labels": -100}`.
        length: A fixed length, or a dict of them by field. By default the batch's longest.
        multiple_of: Rounds the longest up.
        batch_size: Pads a short batch with more rows, and adds a boolean field "valid".
    """
    for value in length.values() if isinstance(length, Mapping) else [length]:
        optional_count("length", value)
    _check_fill(fill)
    named = None if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
    return Pad(
        named, fill, length, whole_number("multiple_of", multiple_of, 1), optional_count("batch_size", batch_size)
    )


def packing_for(
    lengths: Mapping[str, int],
    method: PackMethod,
    fill: Any,
    overflow: Overflow,
    most: int | None,
    meta_features: Collection[str],
) -> Packing:
    one_of("method", method, get_args(PackMethod.__value__))
    one_of("overflow", overflow, get_args(Overflow.__value__))
    carried = (meta_features,) if isinstance(meta_features, str) else tuple(meta_features)
    if not isinstance(lengths, Mapping) or not lengths.keys() - carried:
        raise ValueError(f'pack needs the length of a row for each field, such as {{"ids": 2048}}, not {lengths!r}.')
    rooms = {field: whole_number(f"The length of {field!r}", length, 1) for field, length in lengths.items()}
    _check_fill(fill)
    fills = fill if isinstance(fill, Mapping) else dict.fromkeys(rooms, fill)
    if unknown := fills.keys() - rooms.keys():
        raise ValueError(f"fill names {sorted(unknown)}, and the packed fields are {list(rooms)}.")
    if method == "concat" and len({room for field, room in rooms.items() if field not in carried}) > 1:
        raise ValueError('method="concat" cuts all fields at the same places: give them one length, or use "best_fit".')
    if method == "concat" and overflow not in ("error", "split"):
        raise ValueError('method="concat" always splits long samples. Leave overflow out, or use "best_fit".')
    format = RowFormat(tuple(rooms.items()), carried, tuple(fills.get(field, 0) for field in rooms))
    return Packing(format, method, overflow, optional_count("max_sequences_per_bin", most))


def packed(stage: Stage, packing: Packing, window: int, sizes: Any) -> Stage:
    parent = free_to_vary(stage, "pack")
    if sizes is None:
        return PackEndToEnd(parent, packing) if packing.method == "concat" else PackWindows(parent, window, packing)
    if not parent.indexed or parent.endless or parent.reshuffles:
        raise ValueError("sizes= needs a MapDataset in its own order. Pack first, then shuffle and repeat the rows.")
    columns = []
    for field, _ in packing.format.lengths:
        given = sizes.get(field) if isinstance(sizes, Mapping) else None if field in packing.format.carried else sizes
        column = (
            np.ones(parent.length or 0, int) if given is None and field in packing.format.carried else np.asarray(given)
        )
        if column.shape != (parent.length,) or (column.size and (column.dtype.kind not in "iu" or column.min() < 0)):
            raise ValueError(f"sizes must give a whole length of {field!r} for each of the {parent.length} samples.")
        columns.append(column.astype(np.int64))
    known = PackKnown(parent, packing, window, np.column_stack(columns))
    known.length  # noqa: B018 - plans the rows now, so that a sample that is too long is reported here
    return known


def _check_fill(fill: Any) -> None:
    for value in fill.values() if isinstance(fill, Mapping) else [fill]:
        if not isinstance(value, (Number, np.generic)):
            raise TypeError(f"fill must be a number, or a dict of numbers by field, not {value!r}.")

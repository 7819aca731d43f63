"""Turns an Arrow table into columns. A value never depends on its neighbours, so tables may be cut anywhere."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.extras import require
from feedline.stages.values import Fields, Integers, Values, rows


def columns_of(table: Any) -> Values:
    """The rows of a Table or RecordBatch as dicts, held by column. They share no memory with it."""
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    pa = require("pyarrow", "parquet")
    return _fields(table.column_names, [_column(pa, _in_one_piece(pa, column)) for column in table.columns])


def take(table: Any, which: NDArray[np.int64]) -> Any:
    """The rows with these sorted numbers."""
    if len(which) <= 1 or (which[1:] - which[:-1] == 1).all():
        return table.slice(int(which[0]) if len(which) else 0, len(which))
    try:
        return table.take(which)
    except NotImplementedError:  # as for string views and run-end encoding
        return require("pyarrow", "parquet").concat_tables([table.slice(at, 1) for at in which.tolist()])


def _in_one_piece(pa: Any, column: Any) -> Any:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _fields(names: list[str], columns: list[Values]) -> Fields:
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {Counter(names).most_common(1)[0][0]!r}")
    return Fields(dict(zip(names, columns, strict=True)))


def _column(pa: Any, array: Any) -> Values:
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        return _column(pa, array.dictionary_decode())
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    if isinstance(kind, pa.BaseExtensionType) and not is_tensor:  # whether or not this process knows the extension
        return _column(pa, array.storage)
    is_struct = types.is_struct(kind) and kind.num_fields
    is_list = hasattr(array, "value_lengths") and not types.is_map(kind)
    if types.is_boolean(kind) or not (is_tensor or is_struct or is_list or _fits_numpy(types, kind)):
        return array.to_pylist()
    if array.null_count:
        return _with_nulls(pa, array)
    if is_tensor:
        return _tensors(pa, array)
    if is_struct:
        return _fields([field.name for field in kind], [_column(pa, child) for child in array.flatten()])
    if is_list:
        return _lists(pa, array)
    return Integers(_numpy(array)) if types.is_int64(kind) else _numpy(array)


def _fits_numpy(types: Any, kind: Any) -> bool:
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_timestamp, types.is_date, types.is_duration
    return any(test(kind) for test in tests)


def _numpy(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False, writable=True)


def _with_nulls(pa: Any, array: Any) -> list[Any]:
    """NumPy would turn nulls into NaN, and the integers beside them into floats."""
    valid = _numpy(array.is_valid())
    present = take(pa.table([array], ["values"]), valid.nonzero()[0]).column(0)
    values = iter(rows(_column(pa, _in_one_piece(pa, present))) if len(present) else ())
    return [next(values) if is_valid else None for is_valid in valid.tolist()]


def _tensors(pa: Any, array: Any) -> Values:
    if array.storage.flatten().null_count:
        return _column(pa, array.storage)
    return array.to_numpy_ndarray().copy()


def _lists(pa: Any, array: Any) -> Values:
    """A list of numbers is an array, unless it holds a null. Lists of one length stay one array."""
    members, lengths = array.flatten(), _numpy(array.value_lengths())
    spans = pairwise([0, *lengths.cumsum().tolist()])
    if not _fits_numpy(pa.types, members.type):
        values = rows(_column(pa, members))
        return [values[first:stop] for first, stop in spans]
    if members.null_count:
        values, dtype = rows(_column(pa, members)), _numpy(members[:0]).dtype
        lists = [values[first:stop] for first, stop in spans]
        return [part if any(value is None for value in part) else np.array(part, dtype) for part in lists]
    flat = _numpy(members)
    if len(lengths) and (lengths == lengths[0]).all():
        return flat.reshape(len(lengths), lengths[0])
    return [flat[first:stop] for first, stop in spans]

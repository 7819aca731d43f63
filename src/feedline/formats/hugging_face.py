"""The datasets of Hugging Face's `datasets`, as sources. It is imported only by whoever made one."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import StateError
from feedline.extras import require
from feedline.formats.arrow_columns import columns_of
from feedline.stages.values import Fields, Integers, Values, is_tensor

# The steps that come back exactly from their own state. A shuffle buffer, for one, forgets what it holds.
_RESUMABLE = {
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "SkipExamplesIterable",
    "TakeExamplesIterable",
    "StepExamplesIterable",
    "RepeatExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}


def _is_a(name: str, thing: Any) -> bool:
    """A subclass may read in its own way, so it does not count."""
    return type(thing) is getattr(sys.modules.get("datasets"), name, None)


def as_source(data: Any) -> Any:
    """A `Dataset` that reads many rows at once. Anything else stays as it is."""
    return _Rows(copy.copy(data)) if _is_a("Dataset", data) else data


def as_iterable(data: Any) -> Any:
    """An `IterableDataset` that resumes exactly. Anything else stays as it is."""
    return _Passes(data) if _is_a("IterableDataset", data) else data


class _Rows:
    """Row `i` equals `dataset[i]`, in types too, whatever it is read with."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, form = dataset, dataset.format
        has_options = form["format_kwargs"] or form["output_all_columns"] or not form["columns"]
        self._is_plain = form["type"] in (None, "numpy", "torch") and not has_options
        decodes = require("datasets.features.features", "datasets").require_decoding
        # With nothing to decode, a process would spend more on sending the rows than it saves.
        self.runs_on_threads = self._is_plain and not any(decodes(dataset.features[name]) for name in form["columns"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rows, (self._dataset,)  # which travels as the paths of its files; `_batches` would be copied

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: list[int]) -> Values:
        dataset = self._dataset
        if not self._is_plain:
            # A transform gets one row at a time, or padding, say, would depend on the size of a task.
            return [dataset[index] for index in indices]
        table = self._gather(indices)
        if dataset.format["type"] is None:
            return Fields(self._formatter.format_batch(table))
        return Fields({name: self._tensors(table.select([name])) for name in table.column_names})

    @cached_property
    def _formatter(self) -> Any:
        get_formatter = require("datasets.formatting", "datasets").get_formatter
        return get_formatter(self._dataset.format["type"], features=self._dataset.features)

    @cached_property
    def _batches(self) -> tuple[list[Any], Any, Any]:
        """The record batches, where each starts, and the mapping that select, shuffle or filter has left."""
        dataset, mapping = self._dataset, self._dataset._indices
        table = dataset.data.table.select([name for name in dataset.column_names if name in dataset.format["columns"]])
        batches = table.to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        return batches, starts, None if mapping is None else mapping.column(0).to_numpy()

    def _gather(self, indices: list[int]) -> Any:
        """Joins slices, since `Table.take` may first copy all of a table's batches into one."""
        batches, starts, mapping = self._batches
        wanted = np.array(indices) if mapping is None else mapping[indices].astype(np.int64)
        owners = starts.searchsorted(wanted, "right") - 1
        firsts = np.flatnonzero(np.append(True, (np.diff(wanted) != 1) | (np.diff(owners) != 0)))
        runs = np.stack([owners[firsts], (wanted - starts[owners])[firsts], np.diff(firsts, append=len(wanted))], 1)
        slices = [batches[owner].slice(offset, length) for owner, offset, length in runs.tolist()]
        return require("pyarrow", "datasets").Table.from_batches(slices).combine_chunks()

    def _tensors(self, table: Any) -> Values:
        """One column under the "numpy" or "torch" format."""
        name, column = table.column_names[0], table.column(0)
        convert = self._converters.get(name)
        if convert and not column.null_count and not _holds_nulls(column):
            values = columns_of(table).columns[name]
            values = values.array if isinstance(values, Integers) else values
            return list(map(convert, values)) if isinstance(values, list) else convert(values)
        return [self._formatter.format_row(table.slice(at, 1))[name] for at in range(len(table))]

    @cached_property
    def _converters(self) -> dict[str, Callable[[Any], Any]]:
        """For numbers, lists of numbers and text. The library's formatter shows on an example which type it gives."""
        pa = require("pyarrow", "datasets")
        formatter, converters = type(self._formatter)(), {}
        for field in self._dataset.data.schema:
            is_list = isinstance(field.type, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))
            leaf = field.type.value_type if is_list else field.type
            if hasattr(self._dataset.features[field.name], "decode_example"):
                continue
            if pa.types.is_integer(leaf) or pa.types.is_floating(leaf):
                example: Any = [0] * getattr(field.type, "list_size", 1) if is_list else 0
            elif field.type in (pa.string(), pa.large_string()):
                example = "text"
            else:
                continue
            converters[field.name] = _like(formatter.format_row(pa.table({"x": pa.array([example], field.type)}))["x"])
        return converters


def _holds_nulls(column: Any) -> bool:
    return any(chunk.flatten().null_count for chunk in column.chunks if hasattr(chunk, "value_lengths"))


def _like(example: Any) -> Callable[[Any], Any]:
    if isinstance(example, str):
        return type(example)
    if is_tensor(example):
        convert = _like(example.numpy())  # torch would start threads of its own for this
        return lambda array: sys.modules["torch"].from_numpy(convert(array))
    return lambda array: array.astype(example.dtype, copy=False)


class _Passes:
    """Each pass reads a copy, since the library keeps positions in objects that datasets share."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, split = dataset, dataset._distributed
        self.rank_and_world_size = split and (split.rank, split.world_size)  # from `split_dataset_by_node`

    def __iter__(self) -> Iterator[Any]:
        return self.iterate_epoch(0)

    def iterate_epoch(self, epoch: int) -> Iterator[Any]:
        """Counted from the dataset's own epoch. An iterator without a state is resumed by replay."""
        dataset, steps = object.__new__(type(self._dataset)), list[Any]()  # copy.copy would share the __dict__
        # Under repeat an epoch may have 64 bits, and the library subtracts it from seeds.
        vars(dataset).update(vars(self._dataset), _epoch=self._dataset.epoch + epoch % 2**32)
        dataset._ex_iterable = _copied(dataset._ex_iterable, steps)
        return _Pass(dataset) if all(type(step).__name__ in _RESUMABLE for step in steps) else iter(dataset)


def _copied(step: Any, steps: list[Any]) -> Any:
    steps.append(step := copy.copy(step))
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _copied(step.ex_iterable, steps)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = [_copied(inner, steps) for inner in step.ex_iterables]
    return step


class _Pass(Iterator[Any]):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._samples = dataset, iter(dataset)  # a generator, which looks at nothing until `next`
        self._loaded: Any = None
        self._is_begun = False

    def __next__(self) -> Any:
        self._is_begun = True
        return next(self._samples)

    def state_dict(self) -> Any:
        """Until a pass has begun, the dataset's is that of the pass before."""
        return self._dataset.state_dict() if self._is_begun else self._loaded

    def load_state_dict(self, state: Any) -> None:
        if state is None:
            return
        if not isinstance(state, dict) or "epoch" not in state:
            raise StateError("The state was not saved from an IterableDataset. Build the loader as it was.")
        self._loaded = state
        self._dataset.set_epoch(state["epoch"])  # or the state would be ignored without a word
        self._dataset.load_state_dict(state)

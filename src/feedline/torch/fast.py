"""Whole batches at once, for datasets whose exact type is known.

Nothing is remembered between batches, since users change a dataset's attributes as they go. Whatever may decline a
batch does so before any of the user's code has run, so the ordinary way can still take it, and raise what it raises.
"""

import copy
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils import collate

from feedline.order.seeds import Indices
from feedline.stages.chunks import Allocate
from feedline.torch.images import Images, faster_loader, is_stock, name_of, split

Batch = list[torch.Tensor]
Reader = Callable[[Any, Indices, Allocate], Batch | None]

_STOCK_COLLATORS = {
    **{kind: function for kind, function in collate.default_collate_fn_map.items() if is_stock(function)},
    torch.Tensor: collate.collate_tensor_fn,
    int: collate.collate_int_fn,
}
_PLAIN_TENSOR = (torch.empty(0, device="cpu"),)
_FEWEST_FROM_A_PART = 8  # of a ConcatDataset, on average; fewer cost more to sort out than they save
_CHEAP_TO_COPY = 32 * 1024
_INTEGERS = frozenset([int, np.int64])


class Part(NamedTuple):
    """The samples of a batch that come from one innermost dataset."""

    dataset: Any
    indices: Indices
    rows: Indices | None  # where they go in the batch; None if they are all of it


def shortcut(dataset: Any, allocate: Allocate) -> Callable[[Indices], Any] | None:
    """A faster `default_collate([dataset[i] for i in indices])` with the same result, or None if we know of none."""
    return partial(_fetch, dataset, allocate) if _is_stock_setting() and _is_covered(dataset) else None


def _is_stock_setting() -> bool:
    # A function mode, such as torch.set_default_device, changes what collation makes.
    return collate.default_collate_fn_map == _STOCK_COLLATORS and not torch.overrides.has_torch_function(_PLAIN_TENSOR)


def _is_unpatched(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return is_stock(Subset.__getitem__) and is_stock(getattr(dataset.__getitems__, "__func__", None))
    return is_stock(type(dataset).__getitem__) and not hasattr(dataset, "__getitems__")


def _is_covered(dataset: Any) -> bool:
    kind = type(dataset)
    if kind is Subset:
        covered = _is_covered(dataset.dataset)
    elif kind is ConcatDataset:
        covered = all(map(_is_covered, dataset.datasets))
    else:
        covered = kind is TensorDataset or (name_of(kind) in _READERS and split(dataset.transform) is not None)
    return covered and _is_unpatched(dataset)


def _fetch(dataset: Any, allocate: Allocate, indices: Indices) -> Any:
    try:
        parts = _locate(dataset, indices, None) if _is_stock_setting() else None
        batch = parts and _read(parts, len(indices), allocate)
    except IndexError:
        parts = batch = None
    if parts and not batch:
        batch = _transform_each(parts, len(indices), allocate)
    if batch:
        return batch
    if getattr(dataset, "__getitems__", None):
        return default_collate(dataset.__getitems__(indices.tolist()))
    return default_collate([dataset[index] for index in indices.tolist()])


def _locate(dataset: Any, indices: Indices, rows: Indices | None) -> list[Part] | None:
    """Follows the indices down through Subset and ConcatDataset."""
    kind = type(dataset)
    if kind is Subset and _is_unpatched(dataset):
        chosen = _choose(dataset.indices, indices)
        return None if chosen is None else _locate(dataset.dataset, chosen, rows)
    if kind is ConcatDataset and _is_unpatched(dataset):
        return _locate_in_concat(dataset, indices, np.arange(len(indices)) if rows is None else rows)
    return [Part(dataset, indices, rows)] if name_of(kind) in _READERS and _is_unpatched(dataset) else None


def _choose(choices: Any, indices: Indices) -> Indices | None:
    """`choices[indices]`, if those are plain integers."""
    if type(choices) in (list, tuple, range):
        picked = itemgetter(*indices.tolist())(choices) if len(indices) > 1 else [choices[indices[0]]]
        return np.fromiter(picked, np.int64, len(picked)) if _INTEGERS.issuperset(map(type, picked)) else None
    array = _as_array(choices)
    if array is None or array.ndim != 1 or array.dtype.kind != "i":
        return None
    return np.asarray(array[indices], np.int64)


def _locate_in_concat(dataset: Any, indices: Indices, rows: Indices) -> list[Part] | None:
    if len(dataset.datasets) * _FEWEST_FROM_A_PART > len(indices):
        return None
    starts = np.array([0, *dataset.cumulative_sizes])
    indices = np.where(indices < 0, indices + starts[-1], indices)
    owners = starts.searchsorted(indices, "right") - 1
    parts = []
    for owner in set(owners.tolist()):
        own = owners == owner
        found = _locate(dataset.datasets[owner], indices[own] - starts[owner], rows[own]) if owner >= 0 else None
        if found is None:
            return None
        parts += found
    return parts


def _read(parts: list[Part], size: int, allocate: Allocate) -> Batch | None:
    """The batch, if it takes only copying and arithmetic."""
    if len(parts) == 1:
        dataset, indices, _ = parts[0]
        return _READERS[name_of(type(dataset))](dataset, indices, allocate)
    pieces = []
    for part in parts:
        piece = _read([part], len(part.indices), np.empty)
        if not piece:
            return None
        pieces.append(piece)
    if len({tuple((field.shape[1:], field.dtype) for field in piece) for piece in pieces}) > 1:
        return None  # torch promotes the types, or raises
    batch = []
    for fields in zip(*pieces, strict=True):
        arrays = [_bits(field).numpy() for field in fields]
        out = allocate((size, *arrays[0].shape[1:]), arrays[0].dtype)
        for part, array in zip(parts, arrays, strict=True):
            out[part.rows] = array
        batch.append(_as_tensor(out, fields[0].dtype))
    return batch


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy has no bfloat16, but can move its bits."""
    return tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 and not tensor.requires_grad else tensor


def _as_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def _as_array(values: Any, convert: Callable[[torch.Tensor], torch.Tensor] | None = None) -> NDArray[Any] | None:
    """A view of a plain array or tensor. Unlike torch, NumPy wakes no threads for a small job."""
    if type(values) is np.ndarray:
        return values
    if type(values) is not torch.Tensor or values.requires_grad:
        return None
    try:
        return (convert(values) if convert else values).numpy()
    except TypeError, RuntimeError:  # another device, sparse, quantised, conjugated
        return None


def _gather(array: NDArray[Any], indices: Indices, allocate: Allocate) -> NDArray[Any]:
    out = allocate((len(indices), *array.shape[1:]), array.dtype)
    if not array.flags.c_contiguous or not out.size:  # `take` would first copy the whole array
        out[...] = array[indices]
    elif out.nbytes <= _CHEAP_TO_COPY:
        array.take(indices, 0, out)  # goes through a copy of `out`, in case an index is bad
    elif -len(array) <= indices.min() and indices.max() < len(array):
        array.take(indices, 0, out, "wrap")
    else:
        raise IndexError
    return out


def _read_tensors(dataset: Any, indices: Indices, allocate: Allocate) -> Batch | None:
    batch = []
    for tensor in dataset.tensors:
        array = _as_array(tensor, _bits) if type(tensor) is torch.Tensor else None
        if array is None:
            return None
        batch.append(_as_tensor(_gather(array, indices, allocate), tensor.dtype))
    return batch


def _read_mnist(dataset: Any, indices: Indices, allocate: Allocate, column: int | None = None) -> Batch | None:
    data, targets = _as_array(dataset.data), dataset.targets
    if type(dataset.data) is not torch.Tensor or data is None or data.ndim != 3:
        return None
    labels = _as_array(targets)
    if labels is not None:
        labels = labels[indices] if column is None else labels[indices, column]
    elif column is None:
        labels = _choose(targets, indices)
    if labels is None or labels.ndim != 1 or labels.dtype.kind not in "iu":
        return None
    images = _read_images(dataset, data[:, None], indices, allocate)
    return None if images is None else [images, torch.from_numpy(labels.astype(np.int64, copy=False))]


def _read_qmnist(dataset: Any, indices: Indices, allocate: Allocate) -> Batch | None:
    return _read_mnist(dataset, indices, allocate, column=0) if dataset.compat else None


def _read_cifar(dataset: Any, indices: Indices, allocate: Allocate) -> Batch | None:
    data, targets = dataset.data, dataset.targets
    if type(data) is not np.ndarray or data.shape[3:] != (3,):
        return None
    labels = _choose(targets, indices) if type(targets) is list else None
    if labels is None:
        return None
    images = _read_images(dataset, data.transpose(0, 3, 1, 2), indices, allocate)  # as it lies in memory
    return None if images is None else [images, torch.from_numpy(labels)]


def _read_images(dataset: Any, data: NDArray[Any], indices: Indices, allocate: Allocate) -> torch.Tensor | None:
    steps = split(dataset.transform)
    if steps is None or steps.head or dataset.target_transform is not None:
        return None
    if data.dtype != np.uint8 or not steps.levels.suits(data.shape[1]):
        return None
    pixels = data.take(indices, 0) if data.flags.c_contiguous else np.ascontiguousarray(data[indices])
    out = allocate(pixels.shape, np.float32)
    steps.levels.write(pixels, out)
    return torch.from_numpy(out)


def _transform_each(parts: list[Part], size: int, allocate: Allocate) -> Batch | None:
    """Runs torchvision's own `__getitem__` for each sample in order, on shallow copies that lack the last steps."""
    splits = [None if type(part.dataset) is TensorDataset else split(part.dataset.transform) for part in parts]
    if None in splits:
        return None
    images = Images(size, allocate)
    order: list[Any] = [None] * size
    for (dataset, indices, rows), steps in zip(parts, filter(None, splits), strict=True):
        twin = copy.copy(dataset)
        twin.transform = partial(images.add, steps)
        if hasattr(dataset, "loader"):
            twin.loader = faster_loader(dataset.loader, steps.head)
        for row, index in zip(range(size) if rows is None else rows.tolist(), indices.tolist(), strict=True):
            order[row] = twin, index
    results, targets = zip(*[twin[index] for twin, index in order], strict=True)
    return [images.collate(results), default_collate(targets)]  # type: ignore[arg-type]  # torch passes a tuple too


# The datasets that we know, each with a way to read many samples at once. When that declines, and for files, the
# torchvision ones go through `_transform_each`.
_READERS: dict[str, Reader] = {
    "torch.utils.data.dataset.TensorDataset": _read_tensors,
    "torchvision.datasets.mnist.MNIST": _read_mnist,
    "torchvision.datasets.mnist.FashionMNIST": _read_mnist,
    "torchvision.datasets.mnist.KMNIST": _read_mnist,
    "torchvision.datasets.mnist.EMNIST": _read_mnist,
    "torchvision.datasets.mnist.QMNIST": _read_qmnist,
    "torchvision.datasets.cifar.CIFAR10": _read_cifar,
    "torchvision.datasets.cifar.CIFAR100": _read_cifar,
    "torchvision.datasets.folder.ImageFolder": lambda dataset, indices, allocate: None,
}

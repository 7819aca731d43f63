"""torch's default collation with quicker leaves: the same values, built in reused memory."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as stock

from feedline.runtime.arena import SMALLEST
from feedline.stages.chunks import Allocate

_DTYPE = attrgetter("dtype")
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def _tensors(batch: Sequence[Any], allocate: Allocate) -> Any:
    first = batch[0]
    with torch._C.DisableTorchFunctionSubclass():
        if get_worker_info() is None and len(batch) * first.numel() < SMALLEST // 4:
            return None  # there is no fresh memory to save
        kinds = {(each.dtype, each.layout, each.is_cpu, each.is_nested, each.requires_grad) for each in batch}
        if kinds != {(first.dtype, torch.strided, True, False, False)} or first.is_quantized:
            return None
        size, shape, dtype = len(batch) * first.nbytes, (len(batch), *first.shape), first.dtype
        if not _is_laid_out_alike(first.is_contiguous()):
            return None
    if size < SMALLEST:
        return torch.stack(list(batch)).contiguous()
    return torch.stack(list(batch), out=torch.from_numpy(allocate((size,), np.uint8)).view(dtype).view(shape))


def _arrays(batch: Sequence[Any], allocate: Allocate) -> Any:
    first = batch[0]
    if first.dtype.kind not in "biufc" or not first.dtype.isnative or not _is_laid_out_alike(first.flags.c_contiguous):
        return None
    if set(map(type, batch)) != {np.ndarray} or set(map(_DTYPE, batch)) != {first.dtype}:
        return None
    if len(batch) * first.nbytes < SMALLEST:
        return torch.from_numpy(np.array(batch, order="C"))
    return torch.from_numpy(np.stack(batch, out=allocate((len(batch), *first.shape), first.dtype)))


def _numbers(batch: Sequence[Any], allocate: Allocate) -> Any:
    kind = type(batch[0])
    dtype = _INT64 if kind is int else _FLOAT64 if kind is float else getattr(batch[0], "dtype", None)
    if dtype is None or dtype.kind not in "biuf" or len(set(map(type, batch))) > 1:
        return None
    return torch.from_numpy(np.array(batch, dtype))


def _is_laid_out_alike(contiguous: bool) -> bool:
    """In the main process, torch keeps a layout such as channels-last. In a worker it never does."""
    return contiguous or get_worker_info() is not None


_QUICKER: dict[Any, Callable[[Sequence[Any], Allocate], Any]] = {
    stock.collate_tensor_fn: _tensors,
    stock.collate_numpy_array_fn: _arrays,
    stock.collate_numpy_scalar_fn: _numbers,
    stock.collate_int_fn: _numbers,
    stock.collate_float_fn: _numbers,
}


def _leaf(usual: Any, allocate: Allocate, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    try:
        result = _QUICKER[usual](batch, allocate)
    except AttributeError, OverflowError, ValueError:  # a mixed or ragged batch, on which torch has the last word
        result = None
    return usual(batch, collate_fn_map=collate_fn_map) if result is None else result


def quicker_leaves(allocate: Allocate) -> dict[Any, Any]:
    """torch's table of types, but for the entries that the user has replaced."""
    table = stock.default_collate_fn_map
    if table[torch.Tensor] is not stock.collate_tensor_fn:  # arrays go through it as well
        return dict(table)
    return {kind: partial(_leaf, usual, allocate) if usual in _QUICKER else usual for kind, usual in table.items()}


def quicker(collate_fn: Any, allocate: Allocate) -> Any:
    is_stock = collate_fn is stock.default_collate
    return partial(stock.collate, collate_fn_map=quicker_leaves(allocate)) if is_stock else collate_fn


def adopt(allocate: Allocate) -> None:
    """For a worker process, where a `collate_fn` that calls torch's would take fresh shared memory for each batch."""
    stock.default_collate_fn_map.update(quicker_leaves(allocate))

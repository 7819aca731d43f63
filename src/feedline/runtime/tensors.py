"""Pickles tensors as plain memory. torch's own way copies all of the storage behind a view, through a zip file."""

import sys
from pickle import PickleBuffer
from typing import Any

import numpy as np

from feedline.extras import require


def reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    kind: Any = type(tensor)
    if kind is not torch.Tensor or tensor.__dict__:
        ordinary = kind.__reduce_ex__ is torch.Tensor.__reduce_ex__ and kind.__getstate__ is object.__getstate__
        if not ordinary or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.requires_grad:
            return NotImplemented
        return _as_subclass, (tensor.as_subclass(torch.Tensor), kind, tensor.__dict__)
    try:
        array = tensor.numpy()
    except TypeError, RuntimeError:
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
        if is_plain and tensor.is_floating_point() and tensor.itemsize <= 2:  # NumPy lacks the type, but moves its bits
            return _viewed, (tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8), tensor.dtype)
        return NotImplemented
    if array.flags.c_contiguous:
        return _tensor, (PickleBuffer(array), array.dtype.str, array.shape)
    axes = np.argsort([-stride for stride in array.strides], kind="stable")  # keeps a layout such as channels-last
    dense: Any = np.ascontiguousarray(array.transpose(axes))
    return _tensor, (PickleBuffer(dense), dense.dtype.str, dense.shape, axes.argsort().tolist())


def _tensor(memory: Any, dtype: str, shape: tuple[int, ...], axes: list[int] | None = None) -> Any:
    torch = sys.modules.get("torch") or require("torch", "torch")
    array = np.ndarray(shape, dtype, memory)
    return torch.from_numpy(array.transpose(axes) if axes else array)


def _as_subclass(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _viewed(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)

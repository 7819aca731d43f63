"""Hands batches over as the training framework's arrays."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.extras import require
from feedline.stages.values import children, is_structure, rebuild

Output: TypeAlias = Literal["numpy", "torch"]


def converter(output: Output, device: Any) -> Callable[[Any], Any] | None:
    """None where batches are left as they are."""
    if output == "numpy":
        return None
    torch = require("torch", "torch")
    # Resolved on the caller's thread: on any other, a bare "cuda" would mean the first GPU.
    target = None if device is None else torch.empty(0, device=device).device

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            # Views that torch can take are shared; read-only, reversed and byte-swapped ones are copied.
            fits = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
            value = torch.from_numpy(value if fits else value.astype(value.dtype.newbyteorder("="), order="C"))
        if isinstance(value, torch.Tensor):
            return value if target is None else value.to(target)
        if isinstance(value, list) and value and isinstance(value[0], (str, bytes)):
            return value
        if isinstance(value, MutableMapping) and type(value) is not dict:  # it may have methods of its own
            converted = copy.copy(value)
            converted.update(rebuild(value, map(convert, children(value))))
            return converted
        if isinstance(value, list) or is_structure(value):
            return rebuild(value, map(convert, children(value)))
        return value

    return convert

"""Hands batches over as the training framework's arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from feedline.extras import require
from feedline.runtime.cuda import CudaLink, Staging, moved
from feedline.runtime.jax_arrays import check_places, jax_converter
from feedline.runtime.leaves import Path, map_leaves
from feedline.stages.stage import Stage

type Output = Literal["numpy", "torch", "jax"]


@dataclass(frozen=True)
class Route:
    """The steps that a batch takes to the training loop. Those that are None are left out."""

    convert: Callable[[Any], Any] | None = None  # on the host, as far ahead as the pipeline runs
    send: Callable[[Any], Any] | None = None  # takes memory on a device, so it is only a little ahead
    claim: Callable[[Any], Any] | None = None  # on the thread that asks for the batch
    finish: Callable[[], None] | None = None  # after the last `send`


def check_output(output: Output, device: Any, stage: Stage) -> None:
    """Reports what can be known without starting a device."""
    if output == "jax":
        check_places(device, stage)
    elif output == "torch":
        require("torch", "torch")
    elif device is not None:
        raise ValueError('NumPy arrays have no device: add output="torch" or output="jax".')


def route_for(output: Output, device: Any) -> Route:
    """Call it on the user's thread: on any other, a bare "cuda" would mean the first GPU."""
    if output == "numpy":
        return Route()
    if output == "jax":
        return Route(send=jax_converter(device))
    torch = require("torch", "torch")
    convert = partial(map_leaves, partial(_as_tensor, torch))
    if device is None:
        return Route(convert)
    target = torch.empty(0, device=device).device
    if target.type == "cuda":
        staging = Staging(CudaLink(target))
        return Route(convert, staging.send, staging.claim, staging.finish)
    if target.type == "cpu":
        return Route(lambda batch: moved(target, convert(batch)))
    return Route(convert, partial(moved, target))


def _as_tensor(torch: Any, value: Any, path: Path) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return value
    # Views that torch can take are shared; read-only, reversed and byte-swapped ones are copied.
    fits = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if fits else value.astype(value.dtype.newbyteorder("="), order="C"))

"""Turns batches into JAX arrays, on a device or across a mesh."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.extras import require
from feedline.runtime.leaves import Path, describe, map_leaves, named_children
from feedline.stages.shard import Shard
from feedline.stages.stage import Stage
from feedline.stages.values import is_structure, is_tensor

_WHOLE_IN_FLOAT32 = 1 << 24  # beyond this, float32 skips whole numbers


def check_places(places: Any, stage: Stage) -> None:
    jax = require("jax", "jax")
    shards = [step for step in stage.walk() if isinstance(step, Shard) and step.world_size > 1]
    uneven = not stage.endless and any(shard.remainder == "uneven" for shard in shards)

    def check(place: Any, path: Path) -> None:
        if place is not None and not isinstance(place, (jax.Device, jax.sharding.Sharding)):
            raise TypeError(
                f'With output="jax", device takes one of jax.local_devices(), a sharding such as '
                f"NamedSharding(mesh, spec), or a tree of those, not {place!r}."
            )
        if uneven and not getattr(place, "is_fully_addressable", True):
            raise ValueError(
                'A global array needs a part of one size from every process, which remainder="uneven" does not give. '
                'Use "drop" or "pad", or repeat() the data.'
            )

    map_leaves(check, places)


def jax_converter(places: Any) -> Callable[[Any], Any]:
    jax = require("jax", "jax")
    # Each thread has its own of these settings, and the caller's are the ones that count.
    x64, default_device = jax.config.jax_enable_x64, jax.config.jax_default_device

    def put(arrays: list[Any], leaf: Any, path: Path) -> Any:
        if not _is_numeric(jax, leaf):
            return leaf
        if (place := _place_of(places, path)) is None and places is not None:
            return leaf
        host = leaf.numpy(force=True) if is_tensor(leaf) else np.asarray(leaf)
        host = _narrowed(host, jax.dtypes.canonicalize_dtype(host.dtype.newbyteorder("=")), path)
        arrays.append(_put(jax, host, place, path))
        return arrays[-1]

    def convert(batch: Any) -> Any:
        arrays: list[Any] = []
        with jax.enable_x64(x64), jax.default_device(default_device):
            converted = map_leaves(partial(put, arrays), batch)
        # Host memory is reused once nothing refers to it. `batch` does until the copies end, and an array that
        # shares it, as on the CPU, does for as long as it lives.
        jax.block_until_ready(arrays)
        return converted

    return convert


def _is_numeric(jax: Any, leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):  # bfloat16 and its like are of kind V
        return leaf.dtype.kind in "biufc" or (leaf.dtype.kind == "V" and jax.dtypes.issubdtype(leaf.dtype, np.number))
    return is_tensor(leaf) or isinstance(leaf, jax.Array)


def _place_of(places: Any, path: Path) -> Any:
    for key in path:
        if not (isinstance(places, list) or is_structure(places)):
            return places
        places = dict(named_children(places)).get(key, {})
    if isinstance(places, list) or is_structure(places):
        raise ValueError(
            f"The tree given as device has no entry for the array {describe(path)}. "
            "Give it a device or a sharding, or None to leave it on the host."
        )
    return places


def _narrowed(array: NDArray[Any], dtype: np.dtype[Any], path: Path) -> NDArray[Any]:
    """JAX would make the same cast, and say nothing of values that it wraps around."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, copy=False)
    if dtype.itemsize == array.dtype.itemsize:
        return narrow
    changed = narrow != array
    if dtype.kind in "fc":
        changed &= abs(array) > _WHOLE_IN_FLOAT32
    if changed.any():
        raise OverflowError(
            f"{describe(path)} holds {array[changed][0]}, which JAX would turn into {narrow[changed][0]} ({dtype}). "
            'Call jax.config.update("jax_enable_x64", True), cast it in a map, or leave it on the host with None '
            "in a tree given as device."
        )
    return narrow


def _put(jax: Any, array: NDArray[Any], place: Any, path: Path) -> Any:
    if not isinstance(place, jax.sharding.Sharding):
        return jax.device_put(array, place)
    try:
        return jax.make_array_from_process_local_data(place, array)
    except ValueError as error:
        raise ValueError(
            f"{describe(path)}, of shape {array.shape}, does not divide among the devices of {place}. "
            "If it is an epoch's last, short batch, give batch drop_remainder=True or collate=fl.pad(batch_size=...). "
            "Otherwise change the batch size, or give this array its own sharding in a tree."
        ) from error

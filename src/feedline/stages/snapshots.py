"""Copies of a user's `state_dict()` that survive JSON unchanged, with no pickle."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.extras import require
from feedline.stages.values import is_tensor

_THAW: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "dict": lambda members: dict(zip(members[::2], members[1::2], strict=True)),
    "bytes": lambda members: base64.b64decode(members[0]),
    "array": lambda members: np.frombuffer(bytearray(members[2]), members[0]).reshape(members[1]),
    "scalar": lambda members: members[0][()],
    "tensor": lambda members: require("torch", "torch").from_numpy(members[0]),
}


def freeze(value: Any) -> Any:
    """Plain values stay; anything else becomes a list that starts with its kind."""
    if value is None or type(value) in (int, str, float, bool):
        return value
    if isinstance(value, dict):
        return ["dict", *(freeze(part) for item in value.items() for part in item)]
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return [kind.__name__, *map(freeze, value)]
    if isinstance(value, np.generic):
        return ["scalar", freeze(np.asarray(value))]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
        return ["array", value.dtype.str, freeze(value.shape), freeze(value.tobytes())]
    if is_tensor(value):
        return ["tensor", freeze(value.numpy(force=True))]
    raise TypeError(
        f"The source's state_dict() holds a {type(value).__name__}, which a JSON state cannot. "
        "Return numbers, text, bytes and arrays, in dicts, lists, tuples and sets."
    )


def thaw(frozen: Any) -> Any:
    return _THAW[frozen[0]](list(map(thaw, frozen[1:]))) if isinstance(frozen, list) else frozen

"""Users' values as JSON that gives them back unchanged, with no pickle: for states, and for caches on disk."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.extras import require
from feedline.stages.values import is_tensor

_PLAIN = {type(None), int, str, float, bool}
_THAW: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "dict": lambda members: dict(zip(members[::2], members[1::2], strict=True)),
    "array": lambda members: np.frombuffer(bytearray(members[2]), members[0]).reshape(members[1]),
    "scalar": lambda members: members[0][()],
    "tensor": lambda members: require("torch", "torch").from_numpy(members[0]),
}


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def freeze(
    value: Any, put_bytes: Callable[[bytes], Any] = _as_text, special: Callable[[Any], Any] | None = None
) -> Any:
    """Plain values stay; anything else becomes a list that starts with its kind. `special` has the first say."""
    if type(value) in _PLAIN:
        return value
    if special and (frozen := special(value)):
        return frozen
    if isinstance(value, dict):
        return ["dict", *[freeze(part, put_bytes, special) for item in value.items() for part in item]]
    if isinstance(value, (list, set)) or type(value) is tuple:
        kind = "list" if isinstance(value, list) else "set" if isinstance(value, set) else "tuple"
        return [kind, *[each if type(each) in _PLAIN else freeze(each, put_bytes, special) for each in value]]
    if isinstance(value, np.generic):
        return ["scalar", freeze(np.asarray(value), put_bytes)]
    if isinstance(value, bytes):
        return ["bytes", put_bytes(value)]
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
        return ["array", value.dtype.str, freeze(value.shape), ["bytes", put_bytes(value.tobytes())]]
    if is_tensor(value):
        return ["tensor", freeze(value.numpy(force=True), put_bytes)]
    raise TypeError(
        f"A {type(value).__name__} cannot be stored without pickle. A source's state_dict(), and what is cached on "
        "disk, may hold numbers, text, bytes and arrays, in dicts, lists, tuples and sets."
    )


def thaw(frozen: Any, get_bytes: Callable[[Any], bytes] = base64.b64decode, kinds: Mapping[str, Any] = _THAW) -> Any:
    if not isinstance(frozen, list):
        return frozen
    if frozen[0] == "bytes":
        return get_bytes(frozen[1])
    build = kinds.get(frozen[0]) or _THAW[frozen[0]]
    return build([thaw(part, get_bytes, kinds) if isinstance(part, list) else part for part in frozen[1:]])


def to_bytes(value: Any) -> bytes:
    """Its bytes and arrays as they are, then the JSON, then where that begins."""
    data = bytearray()

    def put(part: bytes) -> list[int]:
        data.extend(part)
        return [len(data) - len(part), len(data)]

    text = json.dumps(freeze(value, put)).encode()
    return b"".join([data, text, len(data).to_bytes(8)])


def from_bytes(data: bytes) -> Any:
    return thaw(json.loads(data[int.from_bytes(data[-8:]) : -8]), lambda span: data[span[0] : span[1]])

"""Decodes a sample's fields by their extensions."""

import functools
import importlib
import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_parse_json = json.JSONDecoder().decode


def _text(data: bytes) -> str:
    return data.decode().removeprefix("\ufeff")  # Several times as fast as the "utf-8-sig" codec.


def _integer(data: bytes) -> int:
    return int(_text(data))


def _json(data: bytes) -> Any:
    return _parse_json(_text(data))


def _npy(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _npz(data: bytes) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _image(data: bytes) -> Any:
    return importlib.import_module("feedline.vision").decode_image(data)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["txt", "text", "transcript", "caption"], _text),
    **dict.fromkeys(["cls", "cls2", "class", "count", "id", "index", "inx"], _integer),
    **dict.fromkeys(["json", "jsn"], _json),
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"], _image),
    "npy": _npy,
    "npz": _npz,
}


@functools.lru_cache(maxsize=1024)
def _decoder(field: object) -> Callable[[bytes], Any] | None:
    return _DECODERS.get(str(field).rpartition(".")[2].lower())


def decode(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Decodes the fields that are still bytes, each by its last extension. Nothing is unpickled.

    >>> decode({"__key__": "a", "cls": b"7", "meta.json": b"[1]", "bin": b"?"})
    {'__key__': 'a', 'cls': 7, 'meta.json': [1], 'bin': b'?'}
    """
    decoded = {**sample}
    for field, value in sample.items():
        if isinstance(value, bytes) and (decoder := _decoder(field)):
            try:
                decoded[field] = decoder(value)
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                raise ValueError(f"Cannot decode the field {field!r}: {error}") from error
    return decoded


decode.runs_on_threads = True  # type: ignore[attr-defined]

"""Decodes a sample's fields by their extensions."""

import functools
import importlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.extras import require
from feedline.storage.records import MAX_RECORD_BYTES

type Decoders = Mapping[str, Callable[[bytes], Any] | None]

IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "webp", "avif", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")
_AUDIO_EXTENSIONS = ("wav", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff", "au")

# libsndfile makes do with what is left of a sound, and tells only in its log.
_CUT_CHUNK = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
_CUT_OGG = "Last page lacks an end-of-stream bit.\nOgg: Junk after the last page."
_UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe declares this or more.
_TENSOR_TYPES = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BF16": "<u2"},
}

_parse_json = json.JSONDecoder().decode


def _text(data: bytes) -> str:
    return data.decode().removeprefix("\ufeff")  # Several times as fast as the "utf-8-sig" codec.


def _integer(data: bytes) -> int:
    return int(_text(data))


def _float(data: bytes) -> float:
    return float(_text(data))


def _json(data: bytes) -> Any:
    return _parse_json(_text(data))


def _npy(data: bytes) -> Any:
    """NumPy's reader would allocate whatever the header declares, before it sees how much data there is."""
    width = 2 if data[6:7] == b"\1" else 4
    start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
    shape, is_fortran, dtype = _npy_layout(data[: min(start, 1 << 14)])
    if dtype.hasobject:
        raise ValueError("it holds pickled objects. To trust them, give fl.decoder a function of your own.")
    view = np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C")
    if data[6] > 2:  # Its fields' names are in UTF-8, for which NumPy has no public header reader.
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return view.copy("K")


@functools.lru_cache(maxsize=1024)
def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    source, npy = io.BytesIO(header), np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(source) == (1, 0) else npy.read_array_header_2_0)(source)


def _npz(limit: int, data: bytes) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist()), limit)
        for entry in archive.infolist():
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds no others
                raise ValueError(f"{entry.filename!r} is not compressed as NumPy does it.")
            with archive.open(entry) as member:
                content = member.read(entry.file_size)
            name = entry.filename.removesuffix(".npy")
            arrays[name] = _npy(content) if content.startswith(np.lib.format.MAGIC_PREFIX) else content
    return arrays


def _image(data: bytes) -> Any:
    return importlib.import_module("feedline.vision").decode_image(data)


def _audio(limit: int, data: bytes) -> dict[str, Any]:
    with require("soundfile", "audio").SoundFile(io.BytesIO(data)) as sound:
        _check_size(4 * sound.frames * sound.channels, limit)
        if _is_cut_short(sound.extra_info):
            raise ValueError("the sound is cut short. Copy or write it again.")
        return {"samples": sound.read(sound.frames, "float32", always_2d=True), "rate": sound.samplerate}


def _is_cut_short(log: str) -> bool:
    if "should be" in log and (sizes := _CUT_CHUNK.search(log)):
        return int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE  # Some writers count a byte of padding.
    return _CUT_OGG in log


def _msgpack(data: bytes) -> Any:
    return require("msgpack", "msgpack").unpackb(data, strict_map_key=False)


def _safetensors(data: bytes) -> dict[str, Any]:
    arrays = {}
    for name, tensor in sorted(require("safetensors", "safetensors").deserialize(data)):  # Its own order varies.
        if (kind := tensor["dtype"]) not in _TENSOR_TYPES:
            raise ValueError(f"NumPy lacks the dtype {kind!r}. Use fl.decoder(safetensors=safetensors.torch.load).")
        array = np.frombuffer(tensor["data"], _TENSOR_TYPES[kind])
        if kind == "BF16":  # the upper half of a float32
            array = (array.astype(np.uint32) << 16).view(np.float32)
        arrays[name] = array.reshape(tensor["shape"])
    return arrays


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it would take {size} bytes, which is over the limit. Use fl.decoder(max_record_bytes=...).")


def _built_in(limit: int) -> Decoders:
    return {
        **dict.fromkeys(["txt", "text", "transcript", "caption"], _text),
        **dict.fromkeys(["cls", "cls2", "class", "count", "id", "index", "inx", "int"], _integer),
        **dict.fromkeys(["json", "jsn"], _json),
        **dict.fromkeys([*IMAGE_EXTENSIONS, "image"], _image),
        **dict.fromkeys(_AUDIO_EXTENSIONS, functools.partial(_audio, limit)),
        **dict.fromkeys(["msgpack", "mp", "msg"], _msgpack),
        "float": _float,
        "npy": _npy,
        "npz": functools.partial(_npz, limit),
        "safetensors": _safetensors,
    }


@functools.lru_cache(maxsize=1024)
def _name_and_extension(field: object) -> tuple[str, str]:
    name = str(field).lower()
    return name, name.rpartition(".")[2]


def _decode(decoders: Decoders, sample: Mapping[str, Any]) -> dict[str, Any]:
    try:
        decoded = {**sample}
    except TypeError:
        raise TypeError(
            f"Decoding goes by the fields' names, so it needs a dict, not {type(sample).__name__}."
        ) from None
    for field, value in sample.items():
        if isinstance(value, bytes):
            name, extension = _name_and_extension(field)
            if function := decoders.get(name if name in decoders else extension):
                try:
                    decoded[field] = function(value)
                except ImportError, MemoryError:
                    raise
                except Exception as error:
                    raise ValueError(f"Cannot decode the field {field!r}: {error}") from error
    return decoded


_DEFAULTS = _built_in(MAX_RECORD_BYTES)


def decode(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Decodes the fields that are still bytes, each by its last extension. Nothing is unpickled.

    >>> decode({"__key__": "a", "cls": b"7", "meta.json": b"[1]", "bin": b"?"})
    {'__key__': 'a', 'cls': 7, 'meta.json': [1], 'bin': b'?'}
    """
    return _decode(_DEFAULTS, sample)


decode.runs_on_threads = True  # type: ignore[attr-defined]


def decoder(
    decoders: Decoders | None = None,
    /,
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    **more: Callable[[bytes], Any] | None,
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A `decode` with functions of your own, each for an extension or a field's whole name. None keeps the bytes.

    >>> decoder(hex=bytes.hex, cls=None)({"a.hex": b"z", "cls": b"7", "txt": b"a"})
    {'a.hex': '7a', 'cls': b'7', 'txt': 'a'}
    """
    own = {name.lower().removeprefix("."): function for name, function in {**(decoders or {}), **more}.items()}
    for name, function in own.items():
        if function is not None and not callable(function):
            raise TypeError(f"The decoder for {name!r} must be a function of bytes, or None, not {function!r}.")
    table = {**_built_in(max_record_bytes), **own}

    def decode(sample: Mapping[str, Any]) -> dict[str, Any]:
        return _decode(table, sample)

    decode.runs_on_threads = all(  # type: ignore[attr-defined]
        function is None or getattr(function, "runs_on_threads", False) is True for function in own.values()
    )
    return decode

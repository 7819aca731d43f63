"""One sample as a record of each format. Workers do this, so it keeps nothing between samples."""

import io
import json
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from feedline.extras import require
from feedline.formats import tfrecord
from feedline.formats.tar.members import KEY
from feedline.stages.values import is_tensor

_IMAGES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP", "tif": "TIFF", "tiff": "TIFF"}
_JPEG_QUALITY = 95
_KINDS: dict[str, Any] = {"text": str, "bytes": bytes, "booleans": bool | np.bool_, "numbers": int | float | np.number}


class Record(NamedTuple):
    content: Any
    size: int
    key: str | None = None  # which must not come twice in a shard
    kinds: frozenset[tuple[str, str]] = frozenset()  # of the values in each field of a table


def _plain(value: Any) -> Any:
    # A time would become a bare count of nanoseconds.
    if (isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM") or is_tensor(value):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}. Convert it first, or write tar or Parquet.")


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def _json(value: Any) -> bytes:
    return _to_json(value).encode(errors="backslashreplace")  # which is JSON's own escape for a lone surrogate


def json_line(number: int, sample: Any) -> Record:
    line = _json(sample) + b"\n"
    return Record(line, len(line))


def tf_record(number: int, sample: Any) -> Record:
    framed = tfrecord.encode(sample)
    return Record(framed, len(framed))


def tar_members(number: int, sample: Any) -> Record:
    fields = {field: value for field, value in _as_dict(sample).items() if not field.startswith("__")}
    key = f"{number:09}" if sample.get(KEY) is None else str(sample[KEY])
    *folders, base = key.split("/")
    if not base or "." in base or "\0" in key or {"", ".", ".."} & set(folders):
        raise ValueError(
            f"The key {key!r} would not be read back. It must be a relative path whose last part has no dot."
        )
    if not fields or any(not field or "/" in field or "\0" in field for field in fields):
        raise ValueError(f"A sample in a tar needs fields that are named like extensions, and this has {list(fields)}.")
    if len(set(map(str.lower, fields))) < len(fields):  # WebDataset reads names in lower case.
        raise ValueError(f"The fields of a sample in a tar must differ in more than case, unlike {list(fields)}.")
    parts: list[bytes] = []
    for field, value in fields.items():
        header, data = tarfile.TarInfo(f"{key}.{field}"), _member(field, value)
        header.size = len(data)
        parts += header.tobuf(encoding="utf-8"), data, bytes(-len(data) % tarfile.BLOCKSIZE)
    return Record(b"".join(parts), sum(map(len, parts)), key)


def _member(field: str, value: Any) -> bytes:
    """What `decode` turns back into `value`."""
    extension, out = field.rpartition(".")[2].lower(), io.BytesIO()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if extension == "json":
        return _json(value)
    if extension == "npy":
        np.save(out, value, allow_pickle=False)
    elif extension == "npz":
        if any(np.asarray(array).dtype.hasobject for array in value.values()):  # NumPy would pickle them.
            raise TypeError(f"The field {field!r} holds Python objects. Give it arrays, or end its name in .json.")
        np.savez(out, **value)
    elif extension in _IMAGES:
        image = value if hasattr(value, "getbands") else require("PIL.Image", "vision").fromarray(np.asarray(value))
        image.save(out, _IMAGES[extension], quality=_JPEG_QUALITY)
    elif isinstance(value := _unwrapped(value), str | Number):
        return str(int(value) if isinstance(value, bool) else value).encode()
    else:
        raise TypeError(
            f"The field {field!r} holds a {type(value).__name__}. Make it bytes, or end its name in .json or .npy."
        )
    return out.getvalue()


def _unwrapped(value: Any) -> Any:
    """A label often comes as NumPy's bool, or as an array or tensor with no axes."""
    is_wrapped = isinstance(value, np.ndarray | np.bool_) or is_tensor(value)
    return _plain(value) if is_wrapped and value.ndim == 0 else value


def table_row(number: int, sample: Any) -> Record:
    row = _for_arrow(_as_dict(sample))
    return Record(row, _weigh(row), kinds=frozenset(_kinds(row, "")))


def _kinds(value: Any, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _kinds(member, f"{field}.{key}" if field else key)
    elif isinstance(value, list):
        one_of_each = dict(zip(map(type, value), value, strict=True))
        for member in value if one_of_each.keys() & {dict, list, np.ndarray} else one_of_each.values():
            yield from _kinds(member, field)
    elif isinstance(value, np.ndarray):
        yield from _kinds(value[:1].tolist(), field)
    elif kind := next((name for name, types in _KINDS.items() if isinstance(value, types)), None):
        yield field, kind


def check_kinds(kinds: Iterable[tuple[str, str]]) -> None:
    """Arrow would quietly turn text into bytes, and booleans into floats."""
    for field, count in Counter(field for field, _ in kinds).most_common(1):
        if count > 1:
            found = " and ".join(sorted(kind for name, kind in kinds if name == field))
            raise TypeError(f"The field {field!r} holds {found}, which do not make a table. Give each field one type.")


def _for_arrow(value: Any) -> Any:
    if is_tensor(value):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim < 2:  # Arrow takes only flat arrays
        # A copy, since the row is held for long, and a view would keep all of its base alive.
        return value.astype(value.dtype.newbyteorder("=")) if value.ndim else value[()]
    if isinstance(value, Mapping):
        return {key: _for_arrow(member) for key, member in value.items()}
    return list(map(_for_arrow, value)) if isinstance(value, list | tuple | np.ndarray) else value


def _weigh(value: Any) -> int:
    """Unlike its memory, this is the same in every process, and so are the cuts between shards."""
    if isinstance(value, dict | list):
        return sum(map(_weigh, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def _as_dict(sample: Any) -> Mapping[str, Any]:
    if not isinstance(sample, Mapping) or not all(isinstance(field, str) for field in sample):
        raise TypeError(f"This format holds dicts with names for keys, not a {type(sample).__name__}. Add a map.")
    return sample

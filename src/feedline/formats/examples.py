"""TensorFlow's `Example` and `SequenceExample` messages as dicts, through protobuf."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline.extras import require
from feedline.stages.values import is_tensor

# Field numbers count from 1. A map is stored as repeated entries, which are quicker to go through as such.
# An Example is stored exactly as a SequenceExample with only a context, so one message reads both.
_SCHEMA = {
    "Bytes": ["repeated bytes value"],
    "Floats": ["repeated float value"],
    "Integers": ["repeated int64 value"],
    "Feature": ["oneof Bytes strings", "oneof Floats floats", "oneof Integers integers"],
    "NamedFeature": ["optional string name", "optional Feature feature"],
    "Features": ["repeated NamedFeature entries"],
    "Steps": ["repeated Feature features"],
    "NamedSteps": ["optional string name", "optional Steps steps"],
    "Sequences": ["repeated NamedSteps entries"],
    "Example": ["optional Features context", "optional Sequences sequences"],
}
_EMPTY = (b"", b"\n\0", b"\x12\0", b"\n\0\x12\0")
_MANY = 48  # Protobuf's own conversion to an array is slow to start, so fewer numbers go through a list.


@functools.cache
def _message_type(wanted: str = "Example") -> Any:
    schema = require("google.protobuf.descriptor_pb2", "tfrecord").FileDescriptorProto(name="example", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = schema.message_type.add(name=name)
        for number, (label, kind, field) in enumerate(map(str.split, fields), 1):
            typed: dict[str, Any] = {"type_name": f".{kind}"} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            placed = {"oneof_index": 0} if label == "oneof" else {"label": f"LABEL_{label.upper()}"}
            message.field.add(name=field, number=number, **typed, **placed)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = require("google.protobuf.descriptor_pool", "tfrecord").DescriptorPool()
    pool.Add(schema)
    return require("google.protobuf.message_factory", "tfrecord").GetMessageClass(pool.FindMessageTypeByName(wanted))


def parse(record: bytes, scalars: Collection[str] | None = None) -> dict[str, Any]:
    """An `Example` or `SequenceExample` as a dict. See `TFRecord` for its values."""
    read = _message_type().FromString
    try:
        message = read(record)
    except require("google.protobuf.message", "tfrecord").DecodeError as error:
        raise ValueError("it is not an Example or SequenceExample") from error
    sample = {(name := entry.name): _values(entry.feature, name, scalars) for entry in message.context.entries[:]}
    if message.HasField("sequences"):
        sequences = {entry.name: entry.steps.features for entry in message.sequences.entries}
        for name, steps in sequences.items():
            if name in sample:
                raise ValueError(f"{name!r} is both a context feature and a feature list")
            sample[name] = [_values(step, name, scalars) for step in steps]
    if not sample and record not in _EMPTY:  # Protobuf passes over the fields of any other message.
        raise ValueError("it is not an Example or SequenceExample")
    return sample


def _values(feature: Any, name: str, scalars: Collection[str] | None) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "integers":
        values: Any = feature.integers.value
        values = np.array(values[:] if len(values) < _MANY else values, np.int64)
    elif kind == "floats":
        values = feature.floats.value
        values = np.array(values[:] if len(values) < _MANY else values, np.float32)
    else:
        values = feature.strings.value[:]
        if scalars is None and len(values) == 1:
            return values[0]
    return values if scalars is None else shaped(values, name, scalars)


def shaped(values: Any, name: str, scalars: Collection[str]) -> Any:
    if name not in scalars:
        return values
    if len(values) != 1:
        raise ValueError(f"{name!r} is among the scalars, but has {len(values)} values")
    return values[0]


def parse_integers(packed: bytes) -> Any:
    """Varints that follow each other, as an array of int64."""
    framed = _message_type("Bytes")(value=[packed]).SerializeToString()  # A packed list is stored as a string is.
    try:
        return np.array(_message_type("Integers").FromString(framed).value, np.int64)
    except require("google.protobuf.message", "tfrecord").DecodeError as error:
        raise ValueError("these are not varints") from error


def serialize(sample: Mapping[str, Any]) -> bytes:
    """A dict of bytes, text, numbers, or flat lists and arrays of those, as an `Example`."""
    message = _message_type()(context={})
    for name, value in sample.items():
        if not isinstance(name, str):
            raise TypeError(f"An Example's features have names, not keys such as {name!r}.")
        feature = message.context.entries.add(name=name).feature
        feature.SetInParent()
        try:
            _fill(feature, value)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"An Example cannot hold the field {name!r}: {error}. "
                "Give bytes, text, int64 or float values, alone or in a flat list or array."
            ) from error
    serialized: bytes = message.SerializeToString()
    return serialized


def _fill(feature: Any, value: Any) -> None:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim > 1:
        raise ValueError(f"its shape {value.shape} would be lost")
    is_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"  # known even if it is empty
    is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iub"
    value = value.tolist() if isinstance(value, np.ndarray) else value
    values = value if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, values))

    def all_are(*allowed: type) -> bool:
        return bool(kinds) and all(issubclass(kind, allowed) for kind in kinds)

    if is_integers or all_are(int, np.integer, np.bool_):
        feature.integers.value.extend(list(map(int, values)))
    elif is_floats or all_are(int, float, np.integer, np.floating):
        feature.floats.value.extend(list(map(float, values)))
    elif all_are(str, bytes, bytearray, memoryview):
        feature.strings.value.extend([item.encode() if isinstance(item, str) else bytes(item) for item in values])
    elif kinds:
        raise TypeError(f"it holds {' and '.join(sorted(kind.__name__ for kind in kinds))}")

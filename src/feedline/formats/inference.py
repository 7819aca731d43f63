"""Chooses the format from the files' names."""

import re
from typing import Any

from feedline.formats.array_record import ArrayRecord
from feedline.formats.arrow import Arrow
from feedline.formats.csv import Csv
from feedline.formats.idx import Idx
from feedline.formats.json_array import JsonArray
from feedline.formats.json_lines import JsonLines
from feedline.formats.npy import Npy
from feedline.formats.parquet import Parquet
from feedline.formats.tar import Tar
from feedline.formats.text import Text
from feedline.formats.tfrecord import TFRecord
from feedline.formats.zip import Zip
from feedline.storage.compression import split_compression
from feedline.storage.paths import File, Paths, expand
from feedline.storage.records import Format

_SHARDS: tuple[Any, ...] = (
    Tar(),
    JsonLines(),
    Csv(),
    Parquet(),
    Arrow(),
    Npy(),
    Idx(),
    TFRecord(),
    ArrayRecord(),
    Zip(),
)
# In a folder of shards, these are notes about them.
_NOTES: tuple[Any, ...] = (JsonArray(), Text())
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")  # as in train.tfrecord-00000-of-00008


def resolve(paths: Paths, format: Format | None, **options: Any) -> tuple[tuple[File, ...], Format]:
    """Lists the files, and infers their format if it is None."""
    paths = paths if isinstance(paths, str | set | frozenset) or hasattr(paths, "__fspath__") else list(paths)
    if format is None:
        try:
            files = _listing(paths, _SHARDS, options)
        except FileNotFoundError:
            files = _listing(paths, _SHARDS + _NOTES, options)
        format = _only_format(files)
    elif isinstance(format, type) or not hasattr(format, "extensions"):
        raise TypeError(f"format must be an object such as fl.Tar() or fl.Csv(), not {format!r}.")
    else:
        files = _listing(paths, (format,), {"recursive": getattr(format, "recursive", False), **options})
    return files, format.for_files(files) if hasattr(format, "for_files") else format


def format_named(name: str) -> Format | None:
    return next((format for format in _SHARDS + _NOTES if _fits(name, format)), None)


def _listing(paths: Paths, formats: tuple[Format, ...], options: dict[str, Any]) -> tuple[File, ...]:
    return expand(paths, lambda name: any(_fits(name, format) for format in formats), **options)


def _only_format(files: tuple[File, ...]) -> Format:
    format = format_named(files[0].name)
    if format is None:
        known = ", ".join(extension for choice in _SHARDS + _NOTES for extension in choice.extensions)
        raise ValueError(
            f"Cannot infer one format from the names, because of {files[0].path} (known: {known}). "
            "Leave that file out, or give the format, such as fl.Tar() or fl.Files()."
        )
    for file in files:
        if not _fits(file.name, format):
            raise ValueError(
                f"Cannot infer one format from the names, because of {file.path} beside {files[0].name}. "
                f"Leave one of them out, or give the format, such as fl.{type(format).__name__}()."
            )
    return format


def _fits(name: str, format: Format) -> bool:
    return _SHARD_NUMBER.sub("", split_compression(name)[0]).endswith(format.extensions)

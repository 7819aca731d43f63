"""Hive partitions: columns that are stored only in the names of folders, as in `year=2024/lang=en/0.parquet`."""

import os
from collections.abc import Mapping
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from feedline.errors import StorageError
from feedline.extras import require
from feedline.storage import File
from feedline.storage.remote.redaction import is_http

_NULL = "__HIVE_DEFAULT_PARTITION__"
ARROW_TYPES: Mapping[type, str] = {str: "string", int: "int64", float: "float64", bool: "bool"}


def partitions_of(file: File, types: Mapping[str, type] | None, stored: list[str]) -> dict[str, Any]:
    """Arrow scalars, from the unbroken run of such folders above the file. Its `stored` columns come first."""
    folders = (unquote(file.path) if is_http(file.path) else file.path).replace(os.sep, "/").split("/")[:-1]
    found = {}
    for folder in reversed(list(takewhile(lambda name: name.find("=") > 0, reversed(folders)))):
        name, text = map(unquote, folder.split("=", 1))
        if name not in stored:
            pa, kind = require("pyarrow", "parquet"), (types or {}).get(name, str)
            try:
                found[name] = pa.scalar(None if text == _NULL else text, pa.string()).cast(ARROW_TYPES[kind])
            except ValueError:
                raise StorageError(
                    f"In {file.path}, the folder {folder!r} holds no {kind.__name__}. Change partition_types."
                ) from None
    return found


def with_partitions(table: Any, partitions: Mapping[str, Any]) -> Any:
    for name, value in partitions.items():
        table = table.append_column(name, require("pyarrow", "parquet").repeat(value, len(table)))
    return table

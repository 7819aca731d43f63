"""Compressed files, known by their extension."""

import importlib
import os
from typing import Any, BinaryIO

_ZSTD = "compression.zstd"
_MODULES = {".gz": "isal.igzip", ".zst": _ZSTD, ".zstd": _ZSTD, ".xz": "lzma", ".bz2": "bz2"}
_SHORT_FORMS = {
    ".tgz": ".tar.gz",
    ".tzst": ".tar.zst",
    ".txz": ".tar.xz",
    ".tbz": ".tar.bz2",
    ".tbz2": ".tar.bz2",
}
COMPRESSED_ENDINGS = (*_MODULES, *_SHORT_FORMS)


def split_compression(name: str) -> tuple[str, str]:
    """Splits a name in lower case: "A.TGZ" gives ("a.tar", ".gz"), and "a.tar" ("a.tar", "")."""
    stem, extension = os.path.splitext(name.lower())
    name = stem + _SHORT_FORMS.get(extension, extension)
    stem, extension = os.path.splitext(name)
    return (stem, extension) if extension in _MODULES else (name, "")


def opener(name: str) -> Any:
    """The `open` function that gives this file's decompressed bytes."""
    module = _MODULES.get(split_compression(name)[1])
    return importlib.import_module(module).open if module else open


def decompressed(name: str, stored: BinaryIO) -> Any:
    """The contents of the open file `stored`. Closing the result may leave `stored` open."""
    return opener(name)(stored, "rb") if split_compression(name)[1] else stored

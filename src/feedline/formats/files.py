"""Each file as one sample."""

import functools
import os
from dataclasses import KW_ONLY, dataclass
from dataclasses import field as option
from typing import Any

import numpy as np

from feedline.errors import StorageError
from feedline.formats.tar.members import KEY
from feedline.storage import File, Index, read_ranges
from feedline.storage.ranges import Integers
from feedline.storage.records import MAX_RECORD_BYTES


@dataclass(frozen=True, kw_only=True)
class WholeFiles:
    """Reads files as they are stored. A subclass says what sample each makes."""

    max_record_bytes: int = option(default=MAX_RECORD_BYTES, repr=False)

    whole_files = True

    def sample(self, file: File, content: bytes) -> dict[str, Any]:
        raise NotImplementedError

    def read(self, index: Index, records: Integers) -> list[dict[str, Any]]:
        files = [self._checked(index.files[number]) for number in records.tolist()]
        sizes = np.array([file.size for file in files], np.int64)
        return list(
            map(self.sample, files, read_ranges(index.files, records, np.zeros_like(sizes), sizes), strict=True)
        )

    def name(self, index: Index, record: int) -> str:
        return "the content"

    def _checked(self, file: File) -> File:
        if file.size > self.max_record_bytes:
            raise StorageError(
                f"{file.path} has {file.size} bytes, which is over the limit. "
                f"Raise fl.{type(self).__name__}(max_record_bytes=...)."
            )
        return file


@dataclass(frozen=True)
class Files(WholeFiles):
    """`/data/a.WAV` gives `{"__key__": "/data/a.WAV", "wav": b"..."}`, ready for `decode`.

    `field` gives every file's content one name. `extensions` and `recursive` choose among a folder's files.
    """

    extensions: tuple[str, ...] = option(default=("",), repr=False)
    _: KW_ONLY
    field: str | None = None
    recursive: bool = option(default=True, repr=False)

    def __post_init__(self) -> None:
        given = [self.extensions] if isinstance(self.extensions, str) else self.extensions
        object.__setattr__(self, "extensions", tuple(name and f".{name.lstrip('*.').lower()}" for name in given))

    def sample(self, file: File, content: bytes) -> dict[str, Any]:
        return {KEY: file.path, self.field or _field(file.path.rpartition(".")[2]): content}


@functools.lru_cache(maxsize=256)
def _field(after_last_dot: str) -> str:
    return "data" if not after_last_dot or "/" in after_last_dot or os.sep in after_last_dot else after_last_dot.lower()

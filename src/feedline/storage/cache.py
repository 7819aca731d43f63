"""Keeps indexes in the user's cache folder."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress

from feedline.errors import StorageError
from feedline.storage.disk_cache import cache_folder
from feedline.storage.index import FileIndex, Index, map_index, write_index
from feedline.storage.paths import File
from feedline.storage.remote.threads import side_by_side

_VERSION = 1  # Raise it when the form on disk, or what a format puts in its tables, changes.


def cached_index(files: tuple[File, ...], kind: str, build: Callable[[File], FileIndex]) -> tuple[str, Index]:
    """Gives the index of `files` and its path. `kind` names what `build` does.

    Each file's own index is kept too, so another list of the same files does not read them again.
    """

    def part(file: File) -> FileIndex:
        _, index = cached_index((file,), kind, build)
        return FileIndex(index.tables, index.labels.tolist())

    def parts() -> Iterable[FileIndex]:
        if len(files) == 1:
            return map(build, files)
        return map(part, files) if all(file.is_local for file in files) else side_by_side(part, files)

    identity = repr((_VERSION, kind, [(file.path, file.size, file.times) for file in files]))
    name = hashlib.sha256(identity.encode()).hexdigest()[:32] + ".index"
    try:
        return _load_or_write(os.path.abspath(os.path.join(cache_folder(), "indexes", name)), files, parts)
    except StorageError:
        raise
    except OSError:  # The cache folder is read-only or full.
        return _load_or_write(os.path.join(_private_folder().name, name), files, parts)


def _load_or_write(path: str, files: tuple[File, ...], parts: Callable[[], Iterable[FileIndex]]) -> tuple[str, Index]:
    with suppress(OSError, ValueError):
        return path, map_index(path, files, verify=True)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # Ranks that start together each write the same bytes under a name of their own, so no lock is needed.
    draft = f"{path}.{os.urandom(8).hex()}.part"
    try:
        with open(draft, "xb") as target:
            write_index(target, parts(), folder)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.remove(draft)
    return path, map_index(path, files, verify=False)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Removed when the interpreter exits."""
    return tempfile.TemporaryDirectory(prefix="feedline-", ignore_cleanup_errors=True)

"""From what the user wrote to a list of files."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeAlias

from braceexpand import braceexpand

from feedline.errors import StorageError
from feedline.storage.compression import split_compression

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed."""

    path: str
    size: int
    # Tools such as `cp -p` put the modification time back, so the change time counts too.
    times: tuple[int, int] = field(repr=False)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, (status.st_mtime_ns, status.st_ctime_ns))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_local(self) -> bool:
        """Whether `path` may be given to the system, or to a library that wants a path."""
        return True

    def open(self) -> BinaryIO:
        """The bytes as they are stored, seekable. Call `check_unchanged` after reading."""
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise self.unreadable(error) from error

    def check_unchanged(self) -> None:
        """Called after reading, so that bytes from another version of the file are never used."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self.unreadable(error) from error
        if status.st_size != self.size or (status.st_mtime_ns, status.st_ctime_ns) != self.times:
            raise StorageError(f"{self.path} changed after the dataset was made. Make the dataset again.")

    def unreadable(self, cause: OSError) -> StorageError:
        return StorageError(f"{self.path} cannot be read: {cause}. Check the file and its storage.")


def expand(
    paths: Paths,
    is_data: Callable[[str], bool],
    *,
    recursive: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache: Any = None,
) -> tuple[File, ...]:
    """Lists files: lists and braces in the order written, folders and globs sorted.

    `is_data` picks among the files of a folder. Files that are named or matched are always taken.
    """
    patterns = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if isinstance(paths, set | frozenset):
        patterns.sort()  # A set's order differs from one process to the next.
    if not patterns:
        raise ValueError("The list of paths is empty.")
    files: list[File] = []
    for pattern in patterns:
        for path in _matches(pattern):
            files += map(File.at, _in_folder(path, is_data, recursive) if os.path.isdir(path) else [path])
    return tuple(files)


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    try:
        choices = list(braceexpand(os.path.expanduser(pattern), escape=False))
    except ValueError:  # Braces that do not pair up are part of a name.
        choices = [pattern]
    matches = []
    for choice in choices:
        found = [choice] if os.path.exists(choice) else _glob(choice)
        if not found:
            origin = "" if choice == pattern else f" (from {pattern!r})"
            raise FileNotFoundError(f"No file matches {choice!r}{origin}. Check the path.")
        matches += found
    return matches


def _glob(pattern: str) -> list[str]:
    # The leading folders that exist are literal too: "run [2]/*.tar" holds no character class.
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    found = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    # "**" matches folders as well as the files in them, which would then come twice.
    return sorted([path for path in found if not os.path.isdir(path)] or found)


def _walk(folder: str, is_data: Callable[[str], bool], recursive: bool) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = sorted((entry.name, entry.path, entry.is_dir()) for entry in listing if entry.name[0] != ".")
    for name, path, is_folder in entries:
        if is_folder and recursive:
            yield from _walk(path, is_data, recursive)
        elif not is_folder and is_data(name):
            yield path


def _in_folder(folder: str, is_data: Callable[[str], bool], recursive: bool) -> list[str]:
    paths = list(_walk(folder, is_data, recursive))
    if not paths:
        raise FileNotFoundError(
            f"The folder {folder!r} holds no data files. For files in its subfolders, or with other "
            "extensions, give a pattern such as 'folder/**/*.tar'."
        )
    forms: dict[str, tuple[str, str]] = {}
    for path in paths:
        stem, compression = split_compression(path)
        other, other_compression = forms.setdefault(stem, (path, compression))
        if compression != other_compression:
            raise ValueError(
                f"{other} and {path} look like the same data, which would then come twice. "
                "Give a pattern that picks the files, such as 'folder/*.tar'."
            )
    return paths

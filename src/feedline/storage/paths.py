"""From what the user wrote to a list of files."""

import glob
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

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


def expand(paths: Paths, is_data: Callable[[str], bool]) -> tuple[File, ...]:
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
            files += map(File.at, _in_folder(path, is_data) if os.path.isdir(path) else [path])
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


def _in_folder(folder: str, is_data: Callable[[str], bool]) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith(".") and is_data(name))
    paths = [path for name in names if not os.path.isdir(path := os.path.join(folder, name))]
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

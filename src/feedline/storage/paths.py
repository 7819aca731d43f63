"""From what the user wrote to a list of files."""

import glob
import importlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from braceexpand import braceexpand

from feedline.storage.compression import COMPRESSED_ENDINGS, split_compression
from feedline.storage.disk_cache import DiskCache
from feedline.storage.file import File as File
from feedline.storage.remote.redaction import public

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SERVER = re.compile(r"[A-Za-z][\w+.-]+://[^/]*")
_FLATTENED_URL = re.compile(r"[A-Za-z][\w+.-]+:/")


def expand(
    paths: Paths,
    is_data: Callable[[str], bool],
    *,
    recursive: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache: DiskCache | None = None,
) -> tuple[File, ...]:
    """Lists files: lists and braces in the order written, folders and globs sorted.

    `is_data` picks among the files of a folder, and with `recursive` of its subfolders. Files that are
    named or matched are always taken. `storage_options` and `cache` are for URLs.
    """
    patterns = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if isinstance(paths, set | frozenset):
        patterns.sort()  # A set's order differs from one process to the next.
    if not patterns:
        raise ValueError("The list of paths is empty.")
    if not isinstance(cache, DiskCache | None):
        raise TypeError(f"cache must be an fl.DiskCache(folder), not a {type(cache).__name__}.")
    choices = [(choice, pattern) for pattern in patterns for choice in _choices(pattern.removeprefix("file://"))]
    files: list[File] = []
    for server, group in groupby(choices, key=lambda pair: _server(pair[0])):
        if server:
            urls = [url for url, _ in group]
            listing = importlib.import_module("feedline.storage.remote.listing")  # asyncio is slow to import
            listings = listing.list_urls(urls, is_data, recursive, storage_options or {}, cache)
            for url, (is_folder, found) in zip(urls, listings, strict=True):
                files += _checked(public(url), found) if is_folder else found
            continue
        for path in (path for pair in group for path in _matches(*pair)):
            if os.path.isdir(path):
                files += _checked(path, list(_walk(os.path.abspath(path), is_data, recursive)))
            else:
                files.append(File.at(path))
    return tuple(files)


def _server(path: str) -> str | None:
    match = _SERVER.match(path)
    return match[0] if match else None


def _choices(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    try:
        return list(braceexpand(os.path.expanduser(pattern), escape=False))
    except ValueError:  # Braces that do not pair up are part of a name.
        return [pattern]


def _matches(choice: str, pattern: str) -> list[str]:
    found = [choice] if os.path.exists(choice) else _glob(choice)
    if not found:
        if "://" in pattern:  # such as fsspec's chains, "zip://a::s3://b"
            raise FileNotFoundError(f"No file matches {public(choice)!r}. A URL must start with one scheme.")
        if flattened := _FLATTENED_URL.match(choice):
            url = public(f"{flattened[0]}/{choice[flattened.end() :]}")
            raise FileNotFoundError(f"No file matches {url!r} on this disk. Give a URL as a str: a Path drops a slash.")
        origin = "" if choice == pattern else f" (from {pattern!r})"
        raise FileNotFoundError(f"No file matches {choice!r}{origin}. Check the path.")
    return found


def _glob(pattern: str) -> list[str]:
    # The leading folders that exist are literal too: "run [2]/*.tar" holds no character class.
    folder = os.path.dirname(pattern)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    found = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    # "**" matches folders as well as the files in them, which would then come twice.
    return sorted([path for path in found if not os.path.isdir(path)] or found)


def _walk(folder: str, is_data: Callable[[str], bool], recursive: bool, above: tuple[str, ...] = ()) -> Iterator[File]:
    if (real := os.path.realpath(folder)) in above:  # A link back up leads only to files that come anyway.
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=attrgetter("name"))
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, is_data, recursive, (*above, real)) if recursive else ()
        elif is_data(entry.name):
            yield File.of(entry.path, os.stat(entry.path))


def _checked(folder: str, files: Sequence[File]) -> Sequence[File]:
    """The files of a folder, unless there are none, or the same data is there in two forms."""
    if not files:
        raise FileNotFoundError(
            f"The folder {folder!r} holds no data files. For files in its subfolders, or with other "
            "extensions, give a pattern such as 'folder/**/*.tar'."
        )
    if not any(file.path.lower().endswith(COMPRESSED_ENDINGS) for file in files):
        return files
    forms: dict[str, tuple[str, str]] = {}
    for file in files:
        stem, compression = split_compression(file.path)
        other, other_compression = forms.setdefault(stem, (file.path, compression))
        if compression != other_compression:
            raise ValueError(
                f"{other} and {file.path} look like the same data, which would then come twice. "
                "Give a pattern that picks the files, such as 'folder/*.tar'."
            )
    return files

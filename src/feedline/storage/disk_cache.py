"""Copies of remote files on a local disk."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import platformdirs

from feedline.arguments import byte_count
from feedline.errors import StorageError
from feedline.extras import require

_OUR_NAME = re.compile(r"[0-9a-f]{32}\.(copy|part)")
_SPARE_BYTES = 20 * 10**9
_TRIMMED_SHARE = 0.9  # Making room for many files at once spares a look at the whole folder for each.


class DiskCache:
    """Keeps whole remote files in `folder`, up to `limit`, dropping those that were opened longest ago.

    Processes that share the folder download each file once. `checksums` maps each file's name, or more of
    the end of its path, to text such as "sha256:9f86...". A download that differs is an error.
    """

    def __init__(
        self, folder: str | os.PathLike[str], limit: int | str = "100GB", checksums: Mapping[str, str] | None = None
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.limit = byte_count("limit", limit)
        self.checksums = None if checksums is None else {name: text.lower() for name, text in checksums.items()}
        for name, checksum in (self.checksums or {}).items():
            method, _, digits = checksum.partition(":")
            size = hashlib.new(method).digest_size if method in hashlib.algorithms_guaranteed else 0
            if not size or not re.fullmatch(f"[0-9a-f]{{{2 * size}}}", digits):
                raise ValueError(f"The checksum of {name} must be like 'sha256:' and its digits, not {checksum!r}.")

    def __repr__(self) -> str:
        return f"DiskCache({str(self.folder)!r}, limit={self.limit})"

    def check(self, path: str, size: int) -> None:
        """Refuses a file when it is listed, rather than hours into a job."""
        self._checksum(path)
        if size > self.limit:
            raise ValueError(f"{path} has {size} bytes, more than the whole of {self!r}. Raise the limit.")

    def holds(self, key: str, path: str) -> bool:
        return self._place(key, path).exists()

    def open(self, key: str, path: str, size: int, download: Callable[[BinaryIO], None]) -> BinaryIO:
        """The copy of the file at `path`, whose version `key` stands for. It stays readable if it is dropped."""
        place = self._place(key, path)
        with suppress(OSError):
            return _use(place, size)
        try:
            with self._lock(place.name):
                with suppress(FileNotFoundError):  # Another process may have had the lock.
                    return _use(place, size)
                return self._fill(place, path, size, download)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"{path} cannot be kept in {self.folder}: {error}. Free some space, or name another folder."
            ) from error

    def _checksum(self, path: str) -> str:
        if self.checksums is None:
            return ""
        parts = path.split("/")
        for ending in ("/".join(parts[first:]) for first in range(len(parts))):
            if checksum := self.checksums.get(ending) or self.checksums.get(unquote(ending)):
                return checksum
        raise ValueError(f"The cache's checksums have none for {path}. Add one under {parts[-1]!r}.")

    def _place(self, key: str, path: str) -> Path:
        # The checksum is part of the name, so that a copy which was never checked is not taken for one that was.
        return self.folder / f"{hashlib.sha256((key + self._checksum(path)).encode()).hexdigest()[:32]}.copy"

    def _lock(self, name: str, timeout: float = -1) -> Any:
        """Files share 4,096 locks, since a lock's own file can never be removed safely."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        lock = require("filelock", "remote").FileLock(self.folder / "locks" / name[:3])
        return lock.acquire(timeout, poll_interval=0.002 if name == "sum" else 0.05)  # That one is held briefly.

    def _fill(self, place: Path, path: str, size: int, download: Callable[[BinaryIO], None]) -> BinaryIO:
        draft = place.with_suffix(".part")
        try:
            with open(draft, "w+b") as target:
                with self._lock("sum"):  # Copies are dropped only under this lock.
                    self._make_room(size)
                    target.truncate(size)  # so that others count all of it from now on
                download(target)
                target.flush()
                os.fsync(target.fileno())  # or a power cut could leave a hollow copy under the final name
                if expected := self._checksum(path):
                    method = expected.partition(":")[0]
                    target.seek(0)
                    if (found := f"{method}:{hashlib.file_digest(target, method).hexdigest()}") != expected:
                        raise StorageError(f"{path} has the checksum {found}, not {expected}. Check both.")
            with self._lock("sum"):
                os.replace(draft, place)
                copy = _use(place, size)
                self._make_room(0)  # Downloads that ran side by side may not all have fitted.
                return copy
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Adds `size` to the running total, and looks through the folder only if that is too much or unknown."""
        record = self.folder / "locks" / "total"
        total = self.limit + 1
        with suppress(OSError, ValueError):
            total = int(record.read_text()) + size
        record.write_text(str(total if total <= self.limit else self._trim(size)))

    def _trim(self, total: int) -> int:
        """Given the bytes that are about to come, returns the total with them."""
        copies = []
        for place in self.folder.iterdir():
            if not _OUR_NAME.fullmatch(place.name):
                continue
            with suppress(OSError):  # A busy lock raises a kind of OSError.
                status = place.stat()
                total += status.st_size
                if place.suffix == ".copy":
                    copies.append((status.st_mtime_ns, status.st_size, place))
                    continue
                with self._lock(place.name, timeout=0):  # It is free, so the draft's process died.
                    place.unlink()
                    total -= status.st_size
        goal = total if total <= self.limit else self.limit * _TRIMMED_SHARE
        for _, size, place in sorted(copies):
            if total > goal:
                with suppress(OSError):  # Windows refuses while the file is open.
                    place.unlink()
                    total -= size
        return total


def cache_folder() -> str:
    return os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline", appauthor=False)


def spare_cache(size: int) -> DiskCache:
    """For a file whose server sends only all of it, when the user named no cache."""
    return DiskCache(os.path.join(cache_folder(), "downloads"), max(size, _SPARE_BYTES))


def _use(place: Path, size: int) -> BinaryIO:
    if place.stat().st_size != size:
        raise FileNotFoundError(f"{place} is not whole")
    with suppress(OSError):  # It may belong to another user.
        os.utime(place)
    return open(place, "rb")

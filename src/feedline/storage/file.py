"""One file that was listed."""

import os
from dataclasses import dataclass, field
from typing import BinaryIO

from feedline.errors import StorageError


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed."""

    path: str
    size: int
    # Tools such as `cp -p` put the modification time back, so the change time counts too.
    times: tuple[int, int] = field(repr=False)

    @staticmethod
    def at(path: str | os.PathLike[str]) -> File:
        return File.of(os.path.abspath(path), os.stat(path))

    @staticmethod
    def of(path: str, status: os.stat_result) -> File:
        return File(path, status.st_size, (status.st_mtime_ns, status.st_ctime_ns))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_local(self) -> bool:
        """Whether `path` may be given to the system, or to a library that wants a path."""
        return True

    def open(self, sequential: bool = False) -> BinaryIO:
        """The bytes as they are stored, seekable. Call `check_unchanged` after reading.

        `sequential` says that most of the rest will be read, so it is worth fetching ahead from the start.
        """
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise self.unreadable(error) from error

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Called after reading, so that bytes from another version of the file are never used."""
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
        except OSError as error:
            raise self.unreadable(error) from error
        if status.st_size != self.size or (status.st_mtime_ns, status.st_ctime_ns) != self.times:
            raise changed(self.path)

    def unreadable(self, cause: OSError) -> StorageError:
        return StorageError(f"{self.path} cannot be read: {cause}. Check the file and its storage.")


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed after the dataset was made. Make the dataset again.")

"""Bytes by number in one file, which many processes may fill and read at once."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from feedline.errors import StorageError

_AMONG = "FROM blobs WHERE number IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class Blobs:
    """An SQLite table. It is opened for each call, so that it can be used from any thread or process."""

    path: str

    def has(self, numbers: list[int]) -> list[bool]:
        with self._open() as table:
            found = {number for (number,) in table.execute(f"SELECT number {_AMONG}", [json.dumps(numbers)])}
        return [number in found for number in numbers]

    def get(self, numbers: list[int]) -> list[bytes]:
        with self._open() as table:
            found = dict(table.execute(f"SELECT number, data {_AMONG}", [json.dumps(numbers)]))
        if len(found) < len(set(numbers)):
            raise StorageError(f"The cache {self.path} lost elements while it was in use. Start the job again.")
        return [found[number] for number in numbers]

    def put(self, numbers: list[int], blobs: list[bytes]) -> None:
        with self._open() as table:
            table.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?)", zip(numbers, blobs, strict=True))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=600)) as connection, connection:
                connection.execute("PRAGMA synchronous = OFF")  # safe if the job is killed; a cache can be rebuilt
                connection.execute("CREATE TABLE IF NOT EXISTS blobs (number INTEGER PRIMARY KEY, data BLOB)")
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"The cache {self.path} cannot be used: {error}. Free some space, delete it, or name another folder."
            ) from error

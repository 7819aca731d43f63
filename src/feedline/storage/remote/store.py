"""A connection to remote storage, and the rules for trying again."""

import asyncio
import logging
import os
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from feedline.arguments import whole_number
from feedline.errors import StorageError
from feedline.extras import require
from feedline.storage.remote.redaction import public, redact

REQUESTS_AT_ONCE = 64
FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED_PAUSE = 0.25, 10.0, 60
_TIMEOUT, _RETRIES = 30.0, 7
_LASTING = (FileNotFoundError, PermissionError, ImportError, LookupError, TypeError, ValueError)
_REFUSALS = ("OSError: Forbidden", "NoCredentialsError", "ClientAuthenticationError")  # These carry no status.
_LIBRARIES = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "az": ("adlfs", "azure"),
    "abfs": ("adlfs", "azure"),
    "abfss": ("adlfs", "azure"),
    "hf": ("huggingface_hub", "hf"),
}

_log = logging.getLogger("feedline")
_jitter = random.SystemRandom()  # The user's generator must not move, and forked workers must not pause alike.
# Clients are never dropped: a forked worker that closed its parent's would cut the parent's connections.
_turns: dict[int, tuple[Any, asyncio.Semaphore]] = {}


@dataclass(frozen=True)
class Entry:
    """An object as a server described it."""

    address: str = field(repr=False)  # may hold credentials
    size: int
    version: str  # empty if the server gives none
    serves_ranges: bool = True


class Store:
    """An fsspec file system that connects anew in each process."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)
        self.timeout = self.options.pop("timeout", _TIMEOUT)
        self.retries = whole_number("retries", self.options.pop("retries", _RETRIES), 0)
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError("The timeout in storage_options must be a number of seconds above 0.")
        self.client: Any = None
        self._process = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"client": None, "_process": 0}

    async def describe(self, address: str) -> Entry:
        """One attempt to find an object's size and version."""
        raise NotImplementedError

    async def copy(self, entry: Entry, start: int, end: int, write: Callable[[bytes], object]) -> bool:
        """One attempt to pass on a range, or its beginning. False if the object is no longer `entry`."""
        raise NotImplementedError

    def connect(self) -> None:
        if self._process == os.getpid():
            return
        if library := _LIBRARIES.get(self.url.partition(":")[0]):
            require(*library)
        require("aiohttp", "remote")
        to_file_system = require("fsspec.core", "remote").url_to_fs
        try:
            client = to_file_system(self.url, **self.options)[0]
        except Exception as error:
            reason = self._reason(error, self.url)
        else:
            _turns.setdefault(id(client), (client, asyncio.Semaphore(REQUESTS_AT_ONCE)))
            self.client, self._process = client, os.getpid()
            return
        raise ValueError(f"{public(self.url)} cannot be opened: {reason}. Check the URL and storage_options.")

    def submit[T](self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        self.connect()
        return asyncio.run_coroutine_threadsafe(work(*arguments), require("fsspec.asyn", "remote").get_loop())

    async def persist[T](self, path: str, attempt: Callable[[], Awaitable[T]], progress: Callable[[], int] = int) -> T:
        """Repeats `attempt`, with growing pauses, until it fails too often in a row with no `progress`."""
        failures, reached = 0, progress()
        while True:
            try:
                async with _turns[id(self.client)][1]:
                    return await attempt()
            except Exception as error:
                # The error itself may hold credentials, so ours is raised outside this block, with no chain.
                reason, status, asked = self._reason(error, path), _status(error), _retry_after(error)
                missing = status == 404 or isinstance(error, FileNotFoundError)
                lasting = status < 500 and status not in (408, 429) if status else isinstance(error, _LASTING)
            failures, reached = 1 if progress() > reached else failures + 1, progress()
            if missing:
                raise FileNotFoundError(f"No file matches {public(path)!r}. Check the path.")
            if lasting or reason.startswith(_REFUSALS):
                raise StorageError(f"{public(path)} cannot be read: {reason}. Check the URL and storage_options.")
            if failures > self.retries:
                raise StorageError(
                    f"{public(path)} cannot be read: {reason} (attempts: {failures}). "
                    "Check the server, or raise 'retries' or 'timeout' in storage_options."
                )
            _log.info("Trying %s again: %s", public(path), reason)
            pause = min(FIRST_PAUSE * 2 ** min(failures - 1, 16), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            await asyncio.sleep(max(pause, asked))

    def _reason(self, error: Exception, url: str) -> str:
        if isinstance(error, TimeoutError | require("fsspec", "remote").FSTimeoutError):
            return f"timed out after {self.timeout:g} s"
        return redact(f"{type(error).__name__}: {error}", f"{url} {self.url}", self.options).rstrip(".")


def _status(error: Exception) -> int:
    """The HTTP status, under any of the names that clients give it."""
    holders = error, getattr(error, "response", None)
    values = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code", "code"))
    status = next((value for value in values if isinstance(value, int)), 0)
    return status if status >= 400 else 0


def _retry_after(error: Exception) -> int:
    seconds = str((getattr(error, "headers", None) or {}).get("Retry-After"))
    return min(int(seconds), _LONGEST_ASKED_PAUSE) if seconds.isdecimal() else 0


def wait[T](future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


async def together[T](work: Callable[..., Awaitable[T]], calls: Iterable[tuple[Any, ...]]) -> list[T]:
    """The results in order. A bounded number are under way, and the first failure ends the rest."""
    waiting, results = enumerate(calls), {}

    async def take_turns() -> None:
        for number, arguments in waiting:
            results[number] = await work(*arguments)

    tasks = [asyncio.ensure_future(take_turns()) for _ in range(REQUESTS_AT_ONCE)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[number] for number in range(len(results))]

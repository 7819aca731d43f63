"""One remote file that was listed."""

import io
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import BinaryIO
from urllib.parse import unquote

from feedline.errors import StorageError
from feedline.storage.disk_cache import DiskCache
from feedline.storage.file import File, changed
from feedline.storage.remote.reader import LEAST_BYTES, PIECE_BYTES, Reader
from feedline.storage.remote.redaction import is_http
from feedline.storage.remote.store import Entry, Store, together, wait
from feedline.storage.remote.threads import side_by_side


@dataclass(frozen=True)
class RemoteFile(File):
    """`path` holds no credentials, and `times` is a digest that stands for the version."""

    entry: Entry = field(repr=False, compare=False)
    store: Store = field(repr=False, compare=False)
    cache: DiskCache | None = field(repr=False, compare=False)
    key: str = field(repr=False, compare=False)  # of its copy in the cache

    @property
    def name(self) -> str:
        name = self.path.rpartition("/")[2]
        return unquote(name) if is_http(self.path) else name

    @property
    def is_local(self) -> bool:
        return False

    def open(self, sequential: bool = False) -> BinaryIO:
        if self.cache:
            return self.cache.open(self.key, self.path, self.size, self._download)
        return io.BufferedReader(self._reader(sequential), LEAST_BYTES)

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Every request has checked that already."""

    async def fetch(self, start: int, end: int) -> bytes:
        parts: list[bytes] = []
        await self._transfer(start, end, parts.append)
        return b"".join(parts)

    def _reader(self, sequential: bool) -> Reader:
        return Reader(self.size, partial(self.store.submit, self.fetch), sequential)

    def _download(self, target: BinaryIO) -> None:
        if self.entry.serves_ranges:
            with self._reader(sequential=True) as source:
                shutil.copyfileobj(source, target, min(self.size + 1, PIECE_BYTES))
        else:
            wait(self.store.submit(self._transfer, 0, self.size, target.write))

    async def _transfer(self, start: int, end: int, write: Callable[[bytes], object]) -> None:
        """After a fault, this goes on from the byte reached."""

        def advance(data: bytes) -> None:
            nonlocal start
            write(data)
            start += len(data)

        async def attempt() -> bool:
            while (before := start) < end:
                if not await self.store.copy(self.entry, start, end, advance):
                    return False
                if start == before:
                    raise ConnectionError(f"the server sent nothing from byte {start} on")
            return True

        url = self.entry.address if is_http(self.entry.address) else self.path  # Other addresses lack the scheme.
        try:
            unchanged = await self.store.persist(url, attempt, lambda: start)
        except FileNotFoundError:
            raise StorageError(f"{self.path} is no longer there. Put it back, or make the dataset again.") from None
        if not unchanged:
            raise changed(self.path)


def read_spans(spans: Sequence[tuple[RemoteFile, int, int]]) -> Iterator[bytes]:
    """The bytes of each file, offset and size, all fetched at once. Spans of one file are next to each other."""
    for file, start, size in spans:
        if start + size > file.size:
            raise file.unreadable(OSError(f"it ends before byte {start + size}"))
    cuts = [
        [] if file.cache else [(file, at, min(at + PIECE_BYTES, start + size)) for at in _steps(start, size)]
        for file, start, size in spans
    ]
    pieces: Iterator[bytes] = iter(())
    if calls := [piece for span in cuts for piece in span]:
        for store in {file.store for file, _, _ in calls}:
            store.connect()
        pieces = iter(wait(store.submit(together, RemoteFile.fetch, calls)))
    _fill_caches({file for file, _, _ in spans if file.cache})
    for file, group in groupby(zip(spans, cuts, strict=True), key=lambda pair: pair[0][0]):
        if file.cache:
            with file.open() as copy:
                for (_, start, size), _ in group:
                    copy.seek(start)
                    yield copy.read(size)
        else:
            yield from (b"".join(islice(pieces, len(span))) for _, span in group)


def _steps(start: int, size: int) -> range:
    return range(start, start + size, PIECE_BYTES)


def _fill_caches(files: set[RemoteFile]) -> None:
    missing = [file for file in files if file.cache and not file.cache.holds(file.key, file.path)]
    if len(missing) > 1:
        list(side_by_side(lambda file: file.open().close(), missing))

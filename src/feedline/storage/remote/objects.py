"""S3, GCS, Azure and whatever else fsspec has a file system for."""

import asyncio
import glob
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from feedline.storage.remote.reader import LEAST_BYTES, PIECE_BYTES
from feedline.storage.remote.store import Entry, Store

_VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "last_modified", "modify", "created")


class ObjectStore(Store):
    # A client gives a range whole or not at all, so on a slow link only a smaller one arrives in time.
    _most_bytes = PIECE_BYTES

    async def describe(self, address: str) -> Entry:
        return _entry(await self._info(address))

    async def copy(self, entry: Entry, start: int, end: int, write: Callable[[bytes], object]) -> bool:
        failure, end = None, min(end, start + self._most_bytes)
        try:
            data = await asyncio.wait_for(self._call("cat_file", entry.address, start=start, end=end), self.timeout)
        except TimeoutError:
            self._most_bytes = max((end - start) // 4, LEAST_BYTES)
            raise
        except Exception as error:  # Perhaps the object has become too short for this range.
            failure = error
        # fsspec does not tell which version it read. If the object is still the same, it was that one.
        now = await self.describe(entry.address)
        if (now.size, now.version) != (entry.size, entry.version):
            return False
        if failure:
            raise failure
        if len(data) > end - start:
            raise ValueError("the server sent more than the range that was asked for")
        self._most_bytes = min(self._most_bytes + len(data) // 64, PIECE_BYTES)
        write(data)
        return True

    async def search(self, url: str, recursive: bool) -> tuple[str | None, list[Entry]]:
        """One attempt to find the files that `url` means, sorted, and their folder if it means a folder."""
        address = self.client._strip_protocol(url)
        info = await self._look_for(address)  # A name that exists is no pattern, whatever brackets it has.
        if info and info["type"] != "directory":
            return None, [_entry(info)]
        if info and recursive:
            found = (await self._call("find", address, detail=True)).values()
        elif info:
            found = await self._call("ls", address, detail=True)
        else:
            found = await self._glob(address) if glob.has_magic(address) else []
        entries = [_entry(item) for item in found if item["type"] != "directory" and not item["name"].endswith("/")]
        if info:
            return address.rstrip("/"), sorted(entries, key=lambda entry: entry.address.split("/"))
        # As on a local disk, a wildcard does not match a hidden name.
        visible = [entry for entry in entries if entry.address.count("/.") <= address.count("/.")]
        return None, sorted(visible, key=lambda entry: entry.address)

    async def _glob(self, pattern: str) -> Any:
        # The leading folders that exist are literal too: "run [2]/*.tar" holds no character class.
        folder = pattern.rpartition("/")[0]
        while glob.has_magic(folder) and ("*" in folder or not await self._look_for(folder)):
            folder = folder.rpartition("/")[0]
        return (await self._call("glob", glob.escape(folder) + pattern[len(folder) :], detail=True)).values()

    async def _look_for(self, address: str) -> Any:
        with suppress(FileNotFoundError):
            return await self._info(address)

    async def _info(self, address: str) -> Any:
        self.client.invalidate_cache()
        return await asyncio.wait_for(self._call("info", address), self.timeout)

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self.client.async_impl:  # fsspec's name for the coroutine has an underscore
            return await getattr(self.client, f"_{method}")(*arguments, **options)
        return await asyncio.to_thread(getattr(self.client, method), *arguments, **options)


def _entry(info: Mapping[str, Any]) -> Entry:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(info["name"], int(info["size"]), version.strip('"'))

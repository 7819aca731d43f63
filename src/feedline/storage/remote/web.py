"""HTTP, on the session of fsspec's file system, whose own reads show neither headers nor a body that was cut short."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from feedline.extras import require
from feedline.storage.remote.store import Entry, Store

_SESSION = {"auto_decompress": False, "requote_redirect_url": False, "read_bufsize": 1 << 20}
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")


class WebStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, {**options, "client_kwargs": _SESSION | dict(options.get("client_kwargs") or {})})

    async def describe(self, address: str) -> Entry:
        # Not HEAD: a signed URL is good for GET alone, and only a request for a range shows if ranges are served.
        async with await self._get(address, "bytes=0-0") as response:
            if response.status == 416:
                return Entry(address, 0, _version(response))
            response.raise_for_status()
            serves_ranges, size = response.status == 206, _extent(response)[1]
            if serves_ranges:
                await response.read()  # frees the connection for the next request
        if size is None:
            async with await self._get(address, None) as response:
                response.raise_for_status()
                size = sum([len(data) async for data in response.content.iter_any()])
        return Entry(address, size, _version(response), serves_ranges)

    async def copy(self, entry: Entry, start: int, end: int, write: Callable[[bytes], object]) -> bool:
        async with await self._get(entry.address, f"bytes={start}-{end - 1}") as response:
            if response.status == 416:
                return False
            response.raise_for_status()
            position, size = _extent(response)
            if size not in (None, entry.size) or _version(response) != entry.version:
                return False
            if position > start:
                raise ConnectionError("the server sent another range")
            async for data in response.content.iter_any():
                write(data[max(start - position, 0) : max(end - position, 0)])
                position += len(data)
                if position > end:
                    break
        return position <= entry.size

    async def _get(self, address: str, byte_range: str | None) -> Any:
        options = dict(self.client.kwargs)
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = byte_range
        # What is escaped already stays as it is: a signature covers those very characters.
        url = require("yarl", "remote").URL(quote(address, safe="%/:?=&@[]+,;!$'()*"), encoded=True)
        timeout = require("aiohttp", "remote").ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout)
        session = await self.client.set_session()
        return await session.get(url, headers=headers, timeout=timeout, **options)


def _extent(response: Any) -> tuple[int, int | None]:
    """Where the body starts in the object, and the object's size if the server tells it."""
    if response.status != 206:
        return 0, response.content_length
    if not (match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))):
        raise ConnectionError("the server did not say which range it sent")
    return int(match[1]), None if match[2] == "*" else int(match[2])


def _version(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified", "")).removeprefix("W/")

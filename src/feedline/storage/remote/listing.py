"""From URLs to remote files."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from feedline.extras import require
from feedline.storage.disk_cache import DiskCache, spare_cache
from feedline.storage.remote.file import RemoteFile
from feedline.storage.remote.objects import ObjectStore
from feedline.storage.remote.redaction import is_http, public
from feedline.storage.remote.store import Entry, Store, together, wait
from feedline.storage.remote.web import WebStore

# Parts of a query that differ each time the same object's URL is signed.
_SIGNATURE = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|se|st|sk[a-z]+)=",
    re.IGNORECASE,
)


def list_urls(
    urls: list[str],
    is_data: Callable[[str], bool],
    recursive: bool,
    options: Mapping[str, Any],
    cache: DiskCache | None,
) -> list[tuple[bool, list[RemoteFile]]]:
    """For each URL of one server: whether it is a folder, and its files."""
    if is_http(urls[0]):
        for path in map(public, urls):
            if "*" in path or path.endswith("/"):
                raise ValueError(f"HTTP cannot list {path}. Name the files, or give a range such as {{000..127}}.tar.")
        return [(False, [file]) for file in _on_the_web(list(map(public, urls)), urls, options, cache)]

    store = ObjectStore(urls[0], options)

    async def search(url: str) -> tuple[str | None, list[Entry]]:
        folder, entries = await store.persist(url, partial(store.search, url, recursive))
        if folder is not None:
            inner = (entry.address[len(folder) :] for entry in entries)
            wanted = ["/." not in name and is_data(name.rpartition("/")[2]) for name in inner]
            return folder, [entry for entry, is_wanted in zip(entries, wanted, strict=True) if is_wanted]
        if not entries:
            raise FileNotFoundError(f"No file matches {public(url)!r}. Check the path.")
        return None, entries

    found = wait(store.submit(together, search, zip(urls)))
    entries = [entry for _, group in found for entry in group]
    paths = [_public_path(store, entry) for entry in entries]
    if urls[0].startswith("hf://") and entries:
        files = iter(_on_the_hub(store, paths, cache))
    else:
        files = map(partial(_file, store, cache), paths, entries, strict=True)
    return [(folder is not None, [next(files) for _ in group]) for folder, group in found]


def _public_path(store: Store, entry: Entry) -> str:
    """A file system's own names lack the scheme, and for some the host."""
    url = public(store.url)
    scheme, _, rest = url.partition("://")
    host = rest.partition("/")[0]
    has_host = not store.client._strip_protocol(url).lstrip("/").startswith(host)
    if has_host and entry.address.startswith("/"):
        return f"{scheme}://{host}{entry.address}"
    return f"{scheme}://{entry.address.lstrip('/')}"


def _on_the_web(
    paths: list[str], urls: list[str], options: Mapping[str, Any], cache: DiskCache | None
) -> list[RemoteFile]:
    store = WebStore(urls[0], options)

    async def describe(url: str) -> Entry:
        return await store.persist(url, partial(store.describe, url))

    return list(
        map(partial(_file, store, cache), paths, wait(store.submit(together, describe, zip(urls))), strict=True)
    )


def _on_the_hub(store: Store, paths: list[str], cache: DiskCache | None) -> list[RemoteFile]:
    """Its files are read as HTTP: to check a version with each read would use up the Hub's quota of API calls."""
    hub = require("huggingface_hub", "hf")
    urls = []
    for path in paths:
        place = store.client.resolve_path(path)
        if not hasattr(place, "repo_id"):  # a bucket
            urls.append(store.client.url(path))
            continue
        repository = {"repo_type": place.repo_type, "revision": place.revision, "endpoint": store.client.endpoint}
        urls.append(hub.hf_hub_url(place.repo_id, place.path_in_repo, **repository))
    headers = hub.utils.build_hf_headers(token=store.client.token)
    return _on_the_web(paths, urls, {"headers": headers, "timeout": store.timeout, "retries": store.retries}, cache)


def _file(store: Store, cache: DiskCache | None, path: str, entry: Entry) -> RemoteFile:
    query = entry.address.partition("?")[2].split("&")
    identity = path, [part for part in query if not _SIGNATURE.match(part)], entry.size, entry.version
    key = hashlib.sha256(repr(identity).encode()).digest()[:16]
    # With no version to go by, nothing that an earlier listing left behind can be trusted.
    stamp = key if entry.version else os.urandom(16)
    if cache:
        cache.check(path, entry.size)
    elif not entry.serves_ranges and entry.size:
        cache = spare_cache(entry.size)
    if not (cache and cache.checksums):
        key = stamp
    times = int.from_bytes(stamp[:8]), int.from_bytes(stamp[8:])
    return RemoteFile(path, entry.size, times, entry, store, cache, key.hex())

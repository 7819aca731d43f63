"""Keeps credentials out of paths and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# A password may hold a slash. In "abfs://container@account", what stands before the "@" is no login.
_LOGIN = re.compile(r"(?<=://)[^/:@\[]*:(?!\d+/)(?:[^/]*|[^@]*)@|(?:(?<=http://)|(?<=https://))[^/]*@", re.IGNORECASE)
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_ANY_QUERY = re.compile(r"\?[^\s'\"]+")  # In a path, a "?" with no "=" after it is a wildcard.
_SHORTEST_SECRET = 4


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def public(url: str) -> str:
    """The URL without its login and its query."""
    url = _LOGIN.sub("", url, count=1)
    return url.partition("?")[0] if is_http(url) else _QUERY.sub("", url)


def redact(message: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, without anything that came from `options`, or from a login or a query."""
    private = [*_strings(options), *_LOGIN.findall(url), *_ANY_QUERY.findall(url)]
    words = {word for text in private for word in re.split(r"[\s;:@?&=]", text) if len(word) >= _SHORTEST_SECRET}
    message = _ANY_QUERY.sub("", _LOGIN.sub("", message))
    for word in sorted(words | set(map(unquote, words)), key=len, reverse=True):
        message = message.replace(word, "***")
    return message


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)

"""The interface of the C++ package ptar."""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Self

from feedline.arguments import whole_number
from feedline.formats.tar.groups import Groups, Member
from feedline.loader import Loader
from feedline.sources import stream
from feedline.storage.paths import Paths
from feedline.storage.records import MAX_RECORD_BYTES


class Ptar(Iterator[list[Member]]):
    """Groups of `(content, name)` pairs, one for each extension in `schema`. Other members are skipped.

    It reads `parallel` shards at a time, and takes a group from each in turn.

    >>> Ptar(["a.tar.gz", "b.tar.gz"], [".txt", ".py"]).get_next()
    [('Hello', 'a_0.txt'), ('print()', 'b_0.py')]
    """

    def __init__(
        self,
        shardlist: Paths,
        schema: Iterable[str],
        encoding: str | None = "utf-8",
        *,
        parallel: int = 8,
        max_record_bytes: int = MAX_RECORD_BYTES,
        **storage: Any,
    ) -> None:
        names = [schema] if isinstance(schema, str) else list(schema)
        extensions = tuple("." + name.removeprefix(".") for name in names)
        if not extensions or len({extension.lower() for extension in extensions}) < len(extensions):
            raise ValueError(f"schema must list each extension once, as in ['.txt', '.py'], not {names}.")
        groups = Groups(extensions, encoding and codecs.lookup(encoding).name, max_record_bytes=max_record_bytes)
        self._loader = Loader(stream(shardlist, groups, parallel=parallel, **storage))
        self._start = self._loader.state_dict()
        self._groups: Iterator[list[Member]] = iter(self._loader)

    def get_next(self) -> list[Member]:
        """Raises StopIteration at the end, until `reset`."""
        return next(self._groups)

    __next__ = get_next

    def get_next_n(self, n: int) -> list[list[Member]]:
        """Fewer at the end. A call that raises takes no group."""
        before = self.state_dict() if whole_number("n", n, 0) > 1 else None
        try:
            return list(islice(self._groups, n))
        except BaseException:
            if before:
                self.load_state_dict(before)
            raise

    def reset(self) -> None:
        self.load_state_dict(self._start)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._groups = iter(() if self._loader.epoch else self._loader)

    def close(self) -> None:
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

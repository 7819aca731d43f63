"""Many names at once, as the rows of a byte matrix, each padded with at least one zero."""

import functools

import numpy as np
from numpy.typing import NDArray

from feedline.storage.ranges import Integers

type Rows = NDArray[np.uint8]
type Strings = NDArray[np.bytes_]


def to_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def strings(names: Rows) -> Strings:
    return names.view(f"S{names.shape[1]}")[:, 0]


def heads(names: Rows, lengths: Integers) -> Rows:
    """Keeps the first `lengths[i]` bytes of each name."""
    kept: Rows = _masks(names.shape[1]).take(lengths, axis=0)
    kept *= names
    return kept


@functools.lru_cache(maxsize=8)
def _masks(width: int) -> Rows:
    return np.tri(width, k=-1, dtype=np.uint8)


def tails(names: Rows, starts: Integers) -> Rows:
    """Drops the first `starts[i]` bytes of each name."""
    count, width = names.shape
    spaced = strings(names).astype(f"S{2 * width}")
    from_any_byte = np.ndarray((spaced.nbytes - width + 1,), f"S{width}", spaced, strides=(1,))
    return from_any_byte[np.arange(0, spaced.nbytes, 2 * width) + starts].view(np.uint8).reshape(count, width)


def shared_texts(names: Strings) -> list[str]:
    """Decodes names that mostly repeat, as fields do, to one string object for each."""
    data, width = names.tobytes(), names.itemsize
    period = data.find(data[:width], width)
    if period > 0 and period % width == 0 and data[period:] == data[:-period]:
        return (shared_texts(names[: period // width]) * (len(data) // period + 1))[: len(names)]
    return list(map(_shared_text, names.tolist()))


_shared_text = functools.lru_cache(maxsize=1024)(to_text)

"""Each thread's working memory. It outlives a chunk, because fresh memory costs page faults."""

import threading
from functools import lru_cache

from feedline.vision.canvas import Canvas
from feedline.vision.geometry import Size
from feedline.vision.output import Style, Writer
from feedline.vision.resize import Resizer

_MAX_KEPT_BYTES = 64 << 20


class Scratch(threading.local):
    """Nothing in here carries meaning from one image to the next."""

    def __init__(self) -> None:
        self.canvas = Canvas()
        self.resizer_and_writer = lru_cache(maxsize=4)(_resizer_and_writer)

    def trim(self) -> None:
        """Gives back the memory that a huge image took."""
        if self.canvas.nbytes > _MAX_KEPT_BYTES:
            self.canvas = Canvas()
            self.resizer_and_writer.cache_clear()


def _resizer_and_writer(size: Size, style: Style) -> tuple[Resizer, Writer]:
    resizer = Resizer(size)
    return resizer, Writer(resizer.result, style)


scratch = Scratch()

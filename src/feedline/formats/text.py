"""Text files with a sample on each line."""

from dataclasses import KW_ONLY, dataclass
from itertools import compress

import numpy as np

from feedline.formats.lines import Layout, TextFormat, checked_encoding, not_text
from feedline.formats.spans import Spans
from feedline.storage.paths import File

_LONG_LINE = 256  # From here on, cutting each line out is faster than `split`.


@dataclass(frozen=True)
class Text(TextFormat):
    """Each line is a `str`, without its line ending.

    Blank lines are left out. With `keep_blank` they are samples too, so that aligned files stay aligned.
    """

    _: KW_ONLY
    keep_blank: bool = False
    encoding: str = "utf-8"

    extensions = (".txt",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoding", checked_encoding(self.encoding))

    def layout(self, file: File) -> Layout:
        return Layout(blank=None) if self.keep_blank else Layout()

    def parse(self, spans: Spans, labels: tuple[str, ...]) -> list[str]:
        try:
            if len(spans.whole()) > _LONG_LINE * len(spans):
                return [line.decode(self.encoding) for line in spans.each()]
            text = str(spans.whole(), self.encoding)
        except UnicodeDecodeError as error:
            raise not_text(error) from None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        if len(lines) == len(spans):
            return lines
        kept = np.zeros(len(lines), bool)
        kept[spans.lines - spans.lines[0]] = True
        return list(compress(lines, kept.tobytes()))

"""Text files with a sample on each line."""

from dataclasses import KW_ONLY, dataclass

from feedline.formats.lines import Layout, TextFormat, checked_encoding, not_text
from feedline.formats.spans import WHITESPACE, Spans
from feedline.storage.paths import File

_WHITESPACE = WHITESPACE.decode()
_LONG_LINE = 128  # From here on, cutting each line out is faster than `split`.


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
        data, encoding = spans.data, self.encoding
        try:
            if len(spans.whole()) < _LONG_LINE * len(spans):
                text = str(spans.whole(), encoding)
                if "\r" in text:
                    text = text.replace("\r\n", "\n")
                lines = text.split("\n")
                if len(lines) != len(spans) and not self.keep_blank:
                    lines = [line for line in lines if line.strip(_WHITESPACE)]
                if len(lines) == len(spans) and "\r" not in text:
                    return lines
            bounds = zip(spans.starts.data, spans.stops.data, strict=True)
            return [data[start:stop].decode(encoding) for start, stop in bounds]
        except UnicodeDecodeError as error:
            raise not_text(error) from None

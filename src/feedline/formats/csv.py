"""CSV and TSV."""

import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.lines import Layout, TextFormat, checked_encoding, not_text
from feedline.formats.spans import (
    WHITESPACE,
    Bytes,
    Cut,
    Cuts,
    Spans,
    cut_lines,
    damaged,
    find_records,
    join_lines,
    one_of,
    positions,
)
from feedline.stages.values import Fields
from feedline.storage.compression import split_compression
from feedline.storage.paths import File
from feedline.storage.ranges import Integers

_DELIMITERS = ",;\t|"
_ROWS_THAT_DECIDE = 20
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_TITLES = "If titles stand above the header, give fl.Csv its skip_rows=."


@dataclass(frozen=True)
class Csv(TextFormat):
    """Each row is a dict with the header's names, and each value is the text of its cell.

    `types={"label": int}` reads a column as `int`, `float` or `bool`; its empty cells are None, as is `NA`.
    `names` is for a file with no header, and `skip_rows` passes over titles.
    The delimiter is the one that the header shows, unless it is given. With `quoted=False`, quotes are plain text.
    """

    types: Mapping[str, type] | None = None
    _: KW_ONLY
    delimiter: str | None = None
    names: Sequence[str] | None = None
    skip_rows: int = 0
    quoted: bool = True
    decimal: str = "."
    encoding: str = "utf-8"

    extensions = (".csv", ".tsv")

    def __post_init__(self) -> None:
        if not all(kind in (str, int, float, bool) for kind in (self.types or {}).values()):
            raise ValueError("The types of columns are str, int, float and bool. Use map for any other.")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"The delimiter must be one ASCII character, such as ';', not {self.delimiter!r}.")
        if self.decimal not in (".", ","):
            raise ValueError(f"decimal is '.' or ',', not {self.decimal!r}.")
        if self.skip_rows < 0:
            raise ValueError(f"skip_rows must be 0 or more, not {self.skip_rows}.")
        if isinstance(self.names, str):
            raise TypeError(f"names is a list, such as [{self.names!r}].")
        object.__setattr__(self, "types", dict(sorted(self.types.items())) if self.types else None)
        object.__setattr__(self, "names", tuple(self.names) if self.names else None)
        object.__setattr__(self, "encoding", checked_encoding(self.encoding))

    def layout(self, file: File) -> Layout:
        """Its labels are the delimiter, with a space if the header has one after each, and then the names."""
        choices = self.delimiter or _DELIMITERS
        usual = "\t" if split_compression(file.name)[0].endswith(".tsv") else ","
        with closing(self._rows(file, choices)) as all_rows:
            rows = islice(all_rows, self.skip_rows, None)
            first = next(rows, None)
            if first and (said := re.fullmatch(rb"sep=([,;\t|])", first.text)):  # a hint for Excel
                choices, first = said[1].decode(), next(rows, None)
            if first is None:
                return Layout(header_end=sys.maxsize)
            try:
                delimiter = self._choose(choices, usual, first.text, (row.text for row in rows))
                mark = delimiter.encode()
                if delimiter not in "\t " and first.text.count(mark + b" ") == first.text.count(mark) > 0:
                    delimiter += " " * (self._width(first.text, delimiter + " ") > 1)
                names = self.names or [name.strip() for name in self._split([first.text], delimiter)[0]]
                self._check_names(names)
            except ValueError as error:
                raise damaged(file, f"line {first.line}", error) from None
        header_end = first.offset if self.names else first.end
        cut = self._cut(delimiter[0], spaced=len(delimiter) > 1)
        return Layout(cut, WHITESPACE + mark, header_end, labels=(delimiter, *names))

    def parse(self, spans: Spans, labels: tuple[str, ...]) -> Fields:
        delimiter, *names = labels
        width = len(names)
        flat = self._split_regular(spans, delimiter, width) or self._split_any(spans, delimiter, names)
        columns, types = {}, self.types or {}
        for number, name in enumerate(names):
            cells = flat[number::width]
            if name or number == 0:  # pandas gives its index no name; spreadsheets save empty columns
                columns[name] = _typed(name, cells, types.get(name, str), self.decimal)
            elif any(cells):
                raise ValueError(f"it has a value in column {number + 1}, which has no name. Name it. {_TITLES}")
        return Fields(columns)

    def _split_any(self, spans: Spans, delimiter: str, names: list[str]) -> list[str]:
        rows = self._split(spans.each(), delimiter)
        if widths := set(map(len, rows)) - {len(names)}:
            raise ValueError(
                f"it has {widths.pop()} cells between {delimiter!r}, but the columns are {names}. "
                f"Mend the row, or give delimiter= or quoted=False. {_TITLES}"
            )
        return list(chain.from_iterable(rows))

    def _split_regular(self, spans: Spans, delimiter: str, width: int) -> list[str] | None:
        """The same cells in a third of the time, if each row is written as RFC 4180 says."""
        gaps = spans.gaps()
        if len(delimiter) > 1 or self.encoding != "utf-8" or (gaps > 2).any():
            return None
        # Bytes 0 and 1 come to mean "a cell ends" and "leave this out".
        text = bytearray().join((b"\0", spans.whole(), b"\0"))
        if text.find(0, 1, -1) >= 0 or 1 in text:
            return None
        data, stops = np.frombuffer(text, np.uint8), spans.stops - spans.starts[0] + 1
        data[stops[:-1] + gaps - 1] = 1
        data[stops] = 0
        quotes = positions(data, lambda part: part == ord('"')) if self.quoted else stops[:0]
        marks = positions(data, lambda part: part == ord(delimiter))
        marks = marks[quotes.searchsorted(marks) & 1 == 0]
        data[marks] = 0
        opens, closes, borders = quotes[::2], quotes[1::2], one_of(b'\0\1"')
        if (
            (quotes.searchsorted(stops) & 1).any()
            or (marks.searchsorted(stops) != (width - 1) * np.arange(1, len(stops) + 1)).any()
            or not (borders[data[opens - 1]] & borders[data[closes + 1]]).all()
        ):
            return None
        data[closes[data[closes + 1] != ord('"')]] = 1
        data[opens] = 1
        with suppress(UnicodeDecodeError):
            return text.replace(b"\1", b"").decode().split("\0")[1:-1]
        return None

    def _cut(self, delimiters: str, spaced: bool = False) -> Cut:
        return partial(_cut_rows, delimiters.encode(), spaced) if self.quoted else cut_lines

    def _rows(self, file: File, delimiters: str) -> Generator[_Row]:
        blank = WHITESPACE + delimiters.encode()
        for spans, offsets, ends, lines in find_records(file, 0, self._cut(delimiters), blank, self.max_record_bytes):
            for at in range(len(spans)):
                yield _Row(bytes(spans[at : at + 1].whole()), offsets[at], ends[at], lines[at])

    def _split(self, rows: list[bytes], delimiter: str) -> list[list[str]]:
        csv, texts = _private_csv(), map(bytes.decode, rows, repeat(self.encoding))
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        spaced = len(delimiter) > 1
        try:
            return list(
                csv.reader(texts, delimiter=delimiter[0], skipinitialspace=spaced, quoting=quoting, strict=True)
            )
        except UnicodeDecodeError as error:
            raise not_text(error) from None
        except csv.Error as error:
            raise ValueError(
                f"its quotes do not pair up ({error}). Mend the row or, if quotes are plain text, give quoted=False."
            ) from None

    def _width(self, row: bytes, delimiter: str) -> int:
        with suppress(ValueError):
            return len(self._split([row], delimiter)[0])
        return 0

    def _choose(self, choices: str, usual: str, first: bytes, later: Iterator[bytes]) -> str:
        """The delimiter that splits the first row. If several do, or none, the rows after it decide."""
        if len(choices) == 1:
            return choices
        widths = {d: max(self._width(first, d), self._width(first, d + " ")) for d in choices}
        fitting = [d for d in choices if (widths[d] == len(self.names) if self.names else widths[d] > 1)]
        if len(fitting) == 1:
            return fitting[0]
        if (usual == "\t" and usual in fitting) or (self.names and len(self.names) == 1):
            return usual
        rows = list(islice(later, _ROWS_THAT_DECIDE))
        if not fitting:
            for d in choices:
                if len(rows) > 1 and len(found := {self._width(row, d) for row in rows}) == 1 and found.pop() > 1:
                    raise ValueError(
                        f"it is not split by {d!r} as the rows after it are. {_TITLES} Else give its delimiter=."
                    )
            return usual
        votes = {d: sum(self._width(row, d) == widths[d] for row in rows) for d in fitting}
        best = [d for d in fitting if votes[d] == max(votes.values())]
        if rows and len(best) > 1:
            raise ValueError(f"its delimiter could be {' or '.join(map(repr, best))}. Give fl.Csv its delimiter=.")
        return best[0]

    def _check_names(self, names: Sequence[str]) -> None:
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ValueError(f"two columns are named {twice[0]!r}. Rename one, or give names= and skip_rows=1.")
        if missing := [name for name in self.types or () if name not in names]:
            raise ValueError(f"types has {missing[0]!r}, but the columns are {list(names)}. Use these. {_TITLES}")


class _Row(NamedTuple):
    text: bytes
    offset: int
    end: int
    line: int


@cache
def _private_csv() -> Any:
    """Another instance of the parser behind `csv`. Its limit of 128 kB a cell can be lifted for us alone."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


def _typed(name: str, cells: list[str], kind: type, decimal: str) -> list[Any]:
    if kind is str:
        return cells
    # Python reads "1_0" as 10, but in a table it is a code.
    if kind is not bool and decimal == "." and "_" not in "".join(cells):
        with suppress(ValueError):
            return list(map(kind, cells))
    return [_value(name, cell, kind, decimal) for cell in cells]


def _value(name: str, cell: str, kind: type, decimal: str) -> Any:
    text = cell.strip().lower()
    if "_" not in text and (decimal == "." or "." not in text):
        text = text.replace(decimal, ".")
        if kind is not float:
            text = text.removesuffix(".0")  # as pandas writes whole numbers in a column with gaps
        with suppress(ValueError, KeyError):
            return _BOOLEANS[text] if kind is bool else kind(text)
    if text in _MISSING:
        return None
    raise ValueError(
        f"{cell[:80]!r} in column {name!r} is no {kind.__name__} with decimal={decimal!r}. "
        "Mend it, change decimal=, or take the column out of types."
    )


def _cut_rows(delimiters: bytes, spaced: bool, data: Bytes, is_last: bool) -> Cuts:
    """A row ends with a line that leaves no quote open."""
    lines = cut_lines(data, is_last)
    quotes = _active_quotes(data, delimiters, spaced)
    if len(quotes) % 2:
        opening = b'"'
    elif len(data) - 1 in quotes[-1:]:
        opening = b'""'
    else:
        opening = (data.tobytes().rstrip(b" ")[-1:] if spaced else data[-1:].tobytes()).replace(b'"', b"x")
    return join_lines(lines, quotes.searchsorted(lines.stops) % 2 == 0, is_last, opening)


def _active_quotes(data: Bytes, delimiters: bytes, spaced: bool) -> Integers:
    """The quotes that open or close. In a cell that does not begin with one, such as `5" disk`, they are text."""
    quotes = positions(data, lambda part: part == ord('"'))
    before = quotes - 1
    if spaced:
        others = np.append(-1, positions(data, lambda part: part != ord(" ")))
        before = others[others.searchsorted(quotes) - 1]
    begins_cell = one_of(delimiters + b"\r\n").take(data.take(before)) | (before < 0)
    is_doubled = np.diff(quotes, prepend=-2) == 1
    if (begins_cell | is_doubled)[::2].all():
        return quotes
    active: list[int] = []
    for quote, begins in zip(quotes.tolist(), begins_cell.tolist(), strict=True):
        if len(active) % 2 or begins or active[-1:] == [quote - 1]:
            active.append(quote)
    return np.array(active, np.int64)

"""CSV and TSV."""

import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from itertools import dropwhile, islice, repeat
from operator import not_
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
_READERS: dict[type, Callable[[str], Any]] = {
    str: str,
    int: int,
    float: float,
    bool: lambda cell: _BOOLEANS[cell.strip().lower()],
}


@dataclass(frozen=True)
class Csv(TextFormat):
    """Each row is a dict with the header's names, and each value is the text of its cell.

    `types={"label": int}` reads a column as `int`, `float` or `bool`; its empty cells are None.
    `names` is for a file with no header, and `skip_rows` passes over titles.
    The delimiter is the one that the header shows, unless it is given. With `quoted=False`, quotes are plain text.
    """

    types: Mapping[str, type] | None = None
    _: KW_ONLY
    delimiter: str | None = None
    names: Sequence[str] | None = None
    skip_rows: int = 0
    quoted: bool = True
    encoding: str = "utf-8"

    extensions = (".csv", ".tsv")

    def __post_init__(self) -> None:
        if not all(kind in _READERS for kind in (self.types or {}).values()):
            raise ValueError("The types of columns are str, int, float and bool. Use map for any other.")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"The delimiter must be one ASCII character, such as ';', not {self.delimiter!r}.")
        if isinstance(self.names, str):
            raise TypeError(f"names is a list, such as [{self.names!r}].")
        object.__setattr__(self, "types", dict(sorted(self.types.items())) if self.types else None)
        object.__setattr__(self, "names", tuple(self.names) if self.names else None)
        object.__setattr__(self, "encoding", checked_encoding(self.encoding))

    def layout(self, file: File) -> Layout:
        """Its labels are the delimiter, and then the names."""
        choices = self.delimiter or ("\t" if split_compression(file.name)[0].endswith(".tsv") else _DELIMITERS)
        with closing(self._rows(file, choices)) as all_rows:
            rows = islice(all_rows, self.skip_rows, None)
            first = next(rows, None)
            if first and (said := re.fullmatch(rb"sep=([,;\t|])", first.text)):  # a hint for Excel
                choices, first = said[1].decode(), next(rows, None)
            if first is None:
                return Layout(header_end=sys.maxsize)
            try:
                delimiter = self._choose(choices, first.text, (row.text for row in rows))
                names = self.names or [name.strip() for name in self._split([first.text], delimiter)[0]]
                self._check_names(names)
            except ValueError as error:
                raise damaged(file, f"line {first.line}", error) from None
        header_end = first.offset if self.names else first.end
        return Layout(self._cut(delimiter), WHITESPACE + delimiter.encode(), header_end, labels=(delimiter, *names))

    def parse(self, spans: Spans, labels: tuple[str, ...]) -> Fields:
        delimiter, *names = labels
        rows = self._split(spans.each(), delimiter)
        if widths := set(map(len, rows)) - {len(names)}:
            raise ValueError(
                f"it has {widths.pop()} cells between {delimiter!r}, but the columns are {names}. "
                "Mend the row, or give fl.Csv its delimiter=, skip_rows= or quoted=False."
            )
        columns = list(zip(*rows, strict=True))
        if any(map(any, columns[len(names := _without_spare(names)) :])):
            raise ValueError("it has a value in a last column that has no name. Name that column in the header.")
        types = self.types or {}
        return Fields(
            {name: _typed(name, cells, types.get(name, str)) for name, cells in zip(names, columns, strict=False)}
        )

    def _cut(self, delimiters: str) -> Cut:
        return partial(_cut_rows, delimiters.encode()) if self.quoted else cut_lines

    def _rows(self, file: File, delimiters: str) -> Generator["_Row", None, None]:
        blank = WHITESPACE + delimiters.encode()
        for spans, offsets, ends, lines in find_records(file, 0, self._cut(delimiters), blank, self.max_record_bytes):
            for at in range(len(spans)):
                yield _Row(bytes(spans[at : at + 1].whole()), offsets[at], ends[at], lines[at])

    def _split(self, rows: list[bytes], delimiter: str) -> list[list[str]]:
        csv, texts = _private_csv(), map(bytes.decode, rows, repeat(self.encoding))
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        try:
            return list(csv.reader(texts, delimiter=delimiter, quoting=quoting, strict=True))
        except UnicodeDecodeError as error:
            raise not_text(error) from None
        except csv.Error as error:
            raise ValueError(
                f"its quotes do not pair up ({error}). Mend the row or, if quotes are plain text, give quoted=False."
            ) from None

    def _choose(self, choices: str, first: bytes, later: Iterator[bytes]) -> str:
        """The delimiter that splits the first row. If several do, the rows after it decide."""

        def width(row: bytes, delimiter: str) -> int:
            with suppress(ValueError):
                return len(self._split([row], delimiter)[0])
            return 0

        widths = {delimiter: width(first, delimiter) for delimiter in choices}
        fitting = [d for d in choices if (widths[d] == len(self.names) if self.names else widths[d] > 1)]
        if len(fitting) < 2 or widths[fitting[0]] == 1:
            return fitting[0] if fitting else choices[0]
        rows = list(islice(later, _ROWS_THAT_DECIDE))
        votes = {d: sum(width(row, d) == widths[d] for row in rows) for d in fitting}
        best = [d for d in fitting if votes[d] == max(votes.values())]
        if rows and len(best) > 1:
            raise ValueError(f"its delimiter could be {' or '.join(map(repr, best))}. Give fl.Csv its delimiter=.")
        return best[0]

    def _check_names(self, names: Sequence[str]) -> None:
        if twice := [name for name, count in Counter(_without_spare(names)).items() if count > 1]:
            raise ValueError(f"two columns are named {twice[0]!r}. Rename one, or give names= and skip_rows=1.")
        if missing := [name for name in self.types or () if name not in names]:
            raise ValueError(f"types has {missing[0]!r}, but the columns are {list(names)}. Use one of these.")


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


def _without_spare(names: Sequence[str]) -> list[str]:
    """Spreadsheets save empty columns to the right of the table."""
    return list(dropwhile(not_, reversed(names)))[::-1] or list(names[:1])


def _typed(name: str, cells: Sequence[str], kind: type) -> list[Any]:
    if kind is str:
        return list(cells)
    read = _READERS[kind]
    try:
        return [read(cell) if cell.strip() else None for cell in cells]
    except (ValueError, KeyError):
        # Only the message for a single row is ever shown.
        raise ValueError(
            f"{cells[0][:80]!r} in column {name!r} is no {kind.__name__}. Mend it, or take the column out of types."
        ) from None


def _cut_rows(delimiters: bytes, data: Bytes, is_last: bool) -> Cuts:
    """A row ends with a line that leaves no quote open."""
    lines = cut_lines(data, is_last)
    quotes = _active_quotes(data, delimiters)
    if len(quotes) % 2:
        opening = b'"'
    elif len(data) - 1 in quotes[-1:]:
        opening = b'""'
    else:
        opening = data[-1:].tobytes().replace(b'"', b"x")
    return join_lines(lines, quotes.searchsorted(lines.stops) % 2 == 0, is_last, opening)


def _active_quotes(data: Bytes, delimiters: bytes) -> Integers:
    """The quotes that open or close. In a cell that does not begin with one, such as `5" disk`, they are text."""
    quotes = positions(data, lambda part: part == ord('"'))
    begins_cell = one_of(delimiters + b"\r\n").take(data.take(quotes - 1)) | (quotes == 0)
    is_doubled = np.diff(quotes, prepend=-2) == 1
    if (begins_cell | is_doubled)[::2].all():
        return quotes
    active: list[int] = []
    for quote, begins in zip(quotes.tolist(), begins_cell.tolist(), strict=True):
        if len(active) % 2 or begins or active[-1:] == [quote - 1]:
            active.append(quote)
    return np.array(active, np.int64)

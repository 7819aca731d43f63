"""A JSON file that holds one array, read an element at a time."""

import codecs
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.formats.json_lines import REFUSALS, TOO_DEEP, JsonLines, decoder, load
from feedline.formats.lines import Layout
from feedline.formats.spans import Bytes, Cuts, Spans, cut_lines, join_lines, positions
from feedline.storage.paths import File
from feedline.storage.ranges import Integers
from feedline.storage.window import Window

_HEAD_BYTES = 1 << 19
_DEEPER_THAN_ANY_PARSER = 1 << 16
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_CONTENT = re.compile(rb"\S")
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


@dataclass(frozen=True)
class JsonArray(JsonLines):
    """Each element of the file's array is a sample. In a file of other values, such as JSON Lines, each value is."""

    extensions = (".json",)

    def layout(self, file: File) -> Layout:
        with closing(Window(file)) as window:
            held = window.move(0, _HEAD_BYTES)
            head = window.buffer[:held].removeprefix(codecs.BOM_UTF8).strip()
        if line_end := re.search(rb"[\r\n]", head):
            with suppress(ValueError):
                load(head[: line_end.start()])
                return Layout()  # A whole value on the first line, and more after it.
        return Layout(_cut_elements, counts_lines=False, labels=("array",)) if head[:1] == b"[" else Layout(_cut_values)

    def _decode(self, spans: Spans, labels: tuple[str, ...]) -> list[Any]:
        if not labels:
            return super()._decode(spans, labels)
        array = bytearray().join((b"[", spans.whole(), b"]"))
        np.frombuffer(array, np.uint8)[spans.stops[:-1] - spans.starts[0] + 1] = _COMMA
        with suppress(*REFUSALS):
            rows: list[Any] = decoder().decode(array)
            return rows
        return list(map(load, spans.each()))


def _cut_elements(data: Bytes, is_last: bool) -> Cuts:
    """An element ends at the "," or "]" after it. So `data` begins with one of these, or with the "["."""
    content = _CONTENT.search(data.data)
    first, opening = (content.end(), content[0]) if content else (len(data), b"")
    stops: Integers = np.empty(0, np.int64)
    if opening in (b"[", b","):
        if is_last:
            raise ValueError("the file ends before its array does. Copy or write the file again.")
        marks, kinds, depths, left_open = _outline(data[first:])
        closed = np.flatnonzero(depths < 0)[:1]
        commas = np.flatnonzero((kinds == _COMMA) & (depths == 0))
        stops = first + marks[np.append(commas[commas < closed[0]], closed) if len(closed) else commas]
        opening += left_open
    elif content and (opening != b"]" or _CONTENT.search(data.data, first)):
        raise ValueError("the array must end the file, with a ']'. If each line is a sample, give fl.JsonLines().")
    return Cuts(np.append(first, stops + 1)[:-1], stops, stops, np.zeros_like(stops), 0, opening)


def _cut_values(data: Bytes, is_last: bool) -> Cuts:
    """A value ends with a line that leaves no bracket open."""
    lines, outline = cut_lines(data, is_last), _outline(data)
    is_end = np.append(0, outline.depths)[outline.marks.searchsorted(lines.stops)] <= 0
    return join_lines(lines, is_end, is_last, outline.left_open + lines.opening)


class _Outline(NamedTuple):
    """The brackets and commas that are in no string, and the depth after each."""

    marks: Integers
    kinds: Bytes
    depths: Integers
    left_open: bytes  # brackets, a string, an escape


def _outline(data: Bytes) -> _Outline:
    marks = positions(data, _is_mark)
    kinds = data.take(marks)
    is_quote = kinds == _QUOTE
    quotes = np.flatnonzero(is_quote)
    is_escaped = _is_escaped(data, np.append(marks[quotes], len(data)))
    is_quote[quotes[is_escaped[:-1]]] = False
    outside = np.flatnonzero(~np.logical_xor.accumulate(is_quote))
    marks, kinds = marks[outside], kinds[outside]
    depths = _DEPTH_CHANGE.take(kinds).cumsum()
    depth = int(depths[-1:].sum())
    if depth > _DEEPER_THAN_ANY_PARSER and depths.min() > 0:
        raise ValueError(TOO_DEEP)
    left_open = b"[" * depth + b'"' * int(np.count_nonzero(is_quote) % 2) + b"\\" * int(is_escaped[-1])
    return _Outline(marks, kinds, depths, left_open)


def _is_mark(data: Bytes) -> NDArray[np.bool_]:
    folded = data | 0x20  # makes "[" a "{", and "]" a "}"
    found: NDArray[np.bool_] = folded == ord("{")
    found |= folded == ord("}")
    found |= data == _QUOTE
    found |= data == _COMMA
    return found


def _is_escaped(data: Bytes, places: Integers) -> NDArray[np.bool_]:
    """Whether an odd number of backslashes stands before each place."""
    escaped = np.zeros(len(places), bool)
    left = np.flatnonzero(places)
    for back in range(1, 9):  # A step for each backslash is quickest, but for long runs.
        left = left[places[left] >= back]
        left = left[data.take(places[left] - back) == _BACKSLASH]
        escaped[left] = back % 2
        if not len(left):
            return escaped
    runs = {run.end(): (run.end() - run.start()) % 2 for run in re.finditer(rb"\\{8,}", data.data)}
    escaped[left] = [runs[place] for place in places[left].tolist()]
    return escaped

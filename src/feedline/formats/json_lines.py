"""JSON Lines."""

import gc
import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import numpy as np

from feedline.formats.lines import TextFormat, not_text
from feedline.formats.spans import Spans

# msgspec gives what `json` gives, huge integers too, or else it refuses: NaN, 1e999, half of a surrogate pair.
REFUSALS = (ValueError, RecursionError)
TOO_DEEP = "it is nested too deeply. Flatten it, or raise the format's max_depth."


@dataclass(frozen=True)
class JsonLines(TextFormat):
    """Each line that is not blank is a sample, equal to `json.loads` of it.

    A value inside more than `max_depth` arrays and objects is an error.
    """

    # Well below Python's recursion limit, so that what is read does not depend on which worker reads it.
    max_depth: int = field(default=200, kw_only=True, repr=False)

    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson", ".jsonlines")

    def parse(self, spans: Spans, labels: tuple[str, ...]) -> list[Any]:
        level = rows = self._decode(spans, labels)
        for _ in range(self.max_depth + 1):
            if not (level := gc.get_referents(*level)):  # the members of every list and dict, in one call
                return rows
        raise ValueError(TOO_DEEP)

    def _decode(self, spans: Spans, labels: tuple[str, ...]) -> list[Any]:
        data = np.frombuffer(spans.data, np.uint8)
        # `decode_lines` lets values span lines or share one. None can go on from a "}" to a "{", so a count settles it.
        if (data[spans.starts] == ord("{")).all() and (data[spans.stops - 1] == ord("}")).all():
            with suppress(*REFUSALS):
                rows: list[Any] = decoder().decode_lines(spans.whole())
                if len(rows) == len(spans):
                    return rows
        return list(map(load, spans.each()))


@cache
def decoder() -> Any:
    import msgspec  # noqa: PLC0415 (it would slow down `import feedline`)

    return msgspec.json.Decoder()


def load(record: bytes) -> Any:
    try:
        return decoder().decode(record)
    except REFUSALS:
        pass
    try:
        return json.loads(record.decode("utf-8-sig"))  # Files joined with `cat` keep their byte order marks.
    except UnicodeDecodeError as error:
        raise not_text(error, "Save the file as UTF-8.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        cause = f"{error.msg}: character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(
            f"it is not JSON ({cause}). Mend the record. If values span lines, the format is fl.JsonArray()."
        ) from None

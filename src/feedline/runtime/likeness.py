"""Tells ops that do the same, such as those that one piece of code has built for each of many lanes."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from feedline.stages.chunks import Op


@dataclass(frozen=True)
class _Itself:
    thing: Any  # held, so that its id cannot pass to another

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def likeness(thing: Any, depth: int = 6) -> Any:
    """Equal for ops and functions that are the same code around the same objects."""
    kind: Any = type(thing)
    if thing is None or kind in (str, int, bool):
        return kind, thing
    parts: Any = None
    if kind is tuple:
        parts = thing
    elif kind is MethodType:
        parts = thing.__func__, thing.__self__
    elif kind is partial:
        parts = thing.func, thing.args, *thing.keywords.items()
    elif kind is FunctionType:
        with suppress(ValueError):  # a cell that has no value yet
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            parts = thing.__code__, thing.__globals__, thing.__defaults__, thing.__kwdefaults__, *cells
    elif isinstance(thing, Op) or (kind.__module__.startswith("feedline.stages.") and kind.__eq__ is not object.__eq__):
        parts = vars(thing).values()
    if parts is None or not depth or len(parts) > 64:
        return _Itself(thing)
    return kind, *[likeness(part, depth - 1) for part in parts]

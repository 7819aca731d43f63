"""Visits the arrays of a batch."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from feedline.stages.values import children, is_structure, rebuild

type Path = tuple[Any, ...]  # the keys, indices and field names that lead to a leaf


def map_leaves(function: Callable[[Any, Path], Any], value: Any, path: Path = ()) -> Any:
    """A batch like `value`, of what `function` makes of each leaf. A list of texts is one leaf."""
    is_branch = not (value and isinstance(value[0], (str, bytes))) if isinstance(value, list) else is_structure(value)
    if not is_branch:
        return function(value, path)
    rebuilt = rebuild(value, [map_leaves(function, child, (*path, key)) for key, child in named_children(value)])
    if isinstance(value, MutableMapping) and type(value) is not dict:  # it may have methods of its own
        value = copy.copy(value)
        value.update(rebuilt)
        return value
    return rebuilt


def named_children(structure: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(structure, (dict, Mapping)):
        return structure.items()
    if isinstance(structure, (tuple, list)):
        return enumerate(structure)
    return zip([field.name for field in dataclasses.fields(structure)], children(structure), strict=True)


def describe(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)

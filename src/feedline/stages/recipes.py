"""A digest of what a pipeline computes, so that a cache on disk is not used for another."""

import copyreg
import dataclasses
import functools
import hashlib
import sys
import sysconfig
from operator import methodcaller
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from feedline.stages.values import is_tensor

_DEPTH = 40
_SAMPLED = 1000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def recipe_digest(stages: list[Any]) -> str:
    """Covers functions' code and the values that they refer to. Of long lists and arrays it sees a sample."""
    seen: dict[int, Any] = {}
    digest = hashlib.blake2b(digest_size=12)

    def visit(thing: Any, depth: int) -> None:
        if thing is None or isinstance(thing, (str, bytes, int, float, range, slice)):
            digest.update(repr(thing).encode(errors="replace") + b",")
        elif depth and id(thing) not in seen:
            seen[id(thing)] = thing
            digest.update(type(thing).__qualname__.encode())
            for part in _parts(thing):
                visit(part, depth - 1)

    for stage in stages:
        visit(stage, _DEPTH)
    return digest.hexdigest()


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        code = thing.__code__
        cells = [cell.cell_contents for cell in thing.__closure__ or () if "empty" not in repr(cell)[-8:]]
        own = _is_users(sys.modules.get(thing.__module__))
        used = [thing.__globals__.get(name) for name in _names(code)] if own else []
        return [code, thing.__defaults__, thing.__kwdefaults__, *cells, *used]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, thing.co_consts]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, (ModuleType, type)):
        module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        members = {name: value for name, value in vars(thing).items() if callable(value) or name[:1] != "_"}
        return [thing.__name__, *((members, getattr(thing, "__bases__", ())) if _is_users(module) else ())]
    if isinstance(thing, (staticmethod, classmethod, property)):
        return [getattr(thing, "fget", None) or getattr(thing, "__func__", None)]
    if isinstance(thing, BuiltinMethodType):
        return [thing.__name__, thing.__self__]
    if isinstance(thing, np.ndarray) or is_tensor(thing):
        return [str(thing.dtype), tuple(thing.shape), repr(_sample(thing.reshape(-1)).tolist())]
    if isinstance(thing, (set, frozenset)):
        return [len(thing), *sorted(repr(member) for member in thing if isinstance(member, (str, bytes, int)))]
    if isinstance(thing, (list, tuple)):
        return [len(thing), *_sample(thing)]
    if isinstance(thing, dict):
        return [len(thing), *(part for item in _sample(list(thing.items())) for part in item)]
    methods = [type(thing), type(thing).__call__]
    if dataclasses.is_dataclass(thing):  # its fields only: the rest is what it has worked out since
        return [*methods, *(getattr(thing, field.name) for field in dataclasses.fields(thing) if field.compare)]
    reduced: Any
    try:  # what pickle would save of it
        reduced = copyreg.dispatch_table.get(type(thing), methodcaller("__reduce_ex__", 4))(thing)
    except Exception:
        reduced = ()
    return [*methods, getattr(thing, "__dict__", {}).get("__wrapped__"), *reduced[1:3]]


def _is_users(module: Any) -> bool:
    """Installed code is known by its name, as following it would lead through whole libraries."""
    if module is None or module.__name__ == "__main__":
        return True
    return module.__name__.partition(".")[0] != "feedline" and not (
        getattr(module, "__file__", None) or _INSTALLED[0]
    ).startswith(_INSTALLED)


def _sample(sequence: Any) -> Any:
    return sequence[:: len(sequence) // _SAMPLED + 1]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]

"""What travels between processes. Ops and the user's own classes go once, and by number after that."""

import io
import itertools
import marshal
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from tblib import pickling_support

from feedline.runtime.likeness import likeness
from feedline.runtime.tensors import reduce_tensor
from feedline.stages.chunks import Op
from feedline.stages.values import is_tensor
from feedline.storage.file import File

BufferCallback = Callable[[pickle.PickleBuffer], bool]

_by_number: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_counter = itertools.count()
_lock = threading.Lock()
_CACHED_FUNCTION = type(cache(abs))


def known(number: int) -> Any:
    return _by_number[number]


def remember(number: int, thing: Any) -> None:
    _by_number[number], _numbers[thing] = thing, number


def _number(thing: Any) -> int:
    with _lock:
        if thing not in _numbers:
            remember(next(_counter), thing)
        return _numbers[thing]


def _is_local_class(thing: Any) -> bool:
    """Whether a fresh interpreter cannot import it. Sent back by value, it would overwrite the original."""
    return isinstance(thing, type) and ("<locals>" in thing.__qualname__ or _goes_by_value(thing.__module__))


@cache
def _goes_by_value(name: str | None) -> bool:
    """True of the main script, and of modules that were loaded from a path rather than found by name."""
    module = sys.modules.get(name or "")
    if name is None or not getattr(module, "__file__", None) or name == "__main__":
        return name == "__main__"
    top = name.partition(".")[0]
    if any(finder.find_spec(top, None) for finder in sys.meta_path):
        return False
    cloudpickle.register_pickle_by_value(module)
    return True


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, on_buffer: BufferCallback | None) -> None:
        self.out = io.BytesIO()
        self.mentioned: dict[int, Any] = {}
        super().__init__(self.out, protocol=5, buffer_callback=on_buffer)

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is np.ndarray:
            return NotImplemented
        if kind is FunctionType or kind is ModuleType:
            _goes_by_value(thing.__module__ if kind is FunctionType else thing.__name__)
        if kind is _CACHED_FUNCTION and _goes_by_value(thing.__module__):
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        if kind is CodeType:  # cloudpickle would drop the file's name, and with it the source in tracebacks
            return marshal.loads, (marshal.dumps(thing),)
        if is_tensor(thing):
            return reduce_tensor(thing)
        # `from random import randint` must reach the worker's generator, not a copy of ours.
        if kind is random.Random and thing is _python_generator():
            return _python_generator, ()
        if kind.__name__ == "RandomState" and thing is _numpy_generator():
            return _numpy_generator, ()
        return super().reducer_override(thing)


class _MessagePickler(_Pickler):
    alike: dict[Any, Op] | None = None  # only the loader's side may give out new numbers

    def reducer_override(self, thing: Any) -> Any:
        if (isinstance(thing, Op) or _is_local_class(thing)) and (self.alike is not None or thing in _numbers):
            if self.alike is not None and isinstance(thing, Op):  # or each lane would send its own tokenizer
                thing = self.alike.setdefault(likeness(thing), thing)
            number = _number(thing)
            self.mentioned[number] = thing
            return known, (number,)
        return super().reducer_override(thing)


class _DefinitionPickler(_Pickler):
    checks_files = False  # on another machine, the same path may lead to another file

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Op) or _is_local_class(thing):
            self.mentioned[_number(thing)] = thing
        if type(thing) in (np.ndarray, np.memmap) and (reopening := _as_view_of_file(thing, self.checks_files)):
            return reopening
        return super().reducer_override(thing)


class _ByNamePickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return reduce_tensor(thing) if is_tensor(thing) else NotImplemented


def set_aside(large: list[NDArray[np.uint8]], smallest: int) -> BufferCallback:
    """Leaves buffers of `smallest` bytes or more out of a pickle, and appends them to `large`."""

    def travels_inline(buffer: pickle.PickleBuffer) -> bool:
        if not (inline := buffer.raw().nbytes < smallest):
            large.append(np.frombuffer(buffer.raw(), np.uint8))
        return inline

    return travels_inline


def dump_by_name(reply: Any, on_buffer: BufferCallback | None = None) -> bytes:
    """For a worker that has the program's own modules and classes."""
    _ByNamePickler(out := io.BytesIO(), 5, buffer_callback=on_buffer).dump(reply)
    return out.getvalue()


def dump_request(request: Any, alike: dict[Any, Op]) -> tuple[bytes, dict[int, Any]]:
    """The pickle, and by their numbers the things that a worker must know to load it."""
    pickler = _MessagePickler(None)
    pickler.alike = alike
    pickler.dump(request)
    return pickler.out.getvalue(), pickler.mentioned


def dump_reply(reply: Any, on_buffer: BufferCallback | None = None) -> bytes:
    pickler = _MessagePickler(on_buffer)
    pickler.dump(reply)
    return pickler.out.getvalue()


def dump_definition(
    thing: Any, on_buffer: BufferCallback | None, checks_files: bool = False
) -> tuple[bytes, dict[int, Any]]:
    """The pickle, and by their numbers the ops and classes that it defines."""
    pickler = _DefinitionPickler(on_buffer)
    pickler.checks_files = checks_files
    pickler.dump(thing)
    pickler.dump(dict(pickler.mentioned))  # the same pickler, so these are only references
    return pickler.out.getvalue(), pickler.mentioned


def load_definition(data: bytes, buffers: list[NDArray[Any]]) -> dict[int, Any]:
    """The caller must keep the result: the numbers hold nothing alive."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.load()
    things: dict[int, Any] = unpickler.load()
    things = {number: _by_number.get(number, thing) for number, thing in things.items()}
    for number, thing in things.items():
        remember(number, thing)
    return things


def dump_error(error: BaseException, dump: Callable[[Any], bytes] = dump_reply) -> bytes:
    """With its traceback and causes. If it holds something that cannot travel, its type and text still do."""
    with suppress(Exception):
        pickling_support.install(error)
        pickle.loads(data := dump(error))
        return data
    for kind in type(error).__mro__:
        with suppress(Exception):
            return dump(_Remains(kind, error))
    raise error


class _Remains:
    def __init__(self, kind: type, error: BaseException) -> None:
        self._kind, self._error = kind, error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        return (
            _bare_error,
            (self._kind, str(error), error.__traceback__),
            {"__notes__": getattr(error, "__notes__", [])},
        )


def _bare_error(kind: type[BaseException], text: str, traceback: Any) -> BaseException:
    error = kind.__new__(kind)
    error.args = (text,)
    return error.with_traceback(traceback)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _python_generator() -> Any:
    return random.seed.__self__  # type: ignore[attr-defined]


def _numpy_generator() -> Any:
    return np.random.rand.__self__  # type: ignore[attr-defined]


def _as_view_of_file(array: NDArray[Any], checked: bool) -> tuple[Any, ...] | None:
    """A memory-mapped array is mapped again by the worker, never read whole."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not array.size:
        return None
    if not root.filename or not os.path.exists(root.filename):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    file = File.at(root.filename) if checked else None
    return _view_of_file, (root.filename, file, array.shape, array.dtype, offset, array.strides)


def _view_of_file(path: str, file: File | None, shape: Any, dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    if file:
        file.check_unchanged()
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)

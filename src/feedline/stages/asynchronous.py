"""Maps whose function is `async`: many calls of one task wait at once."""

import importlib
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent import futures
from functools import partial
from typing import Any

import numpy as np

from feedline.stages.chunks import Work
from feedline.stages.map import Call
from feedline.stages.values import Values, rows

_ROUNDS_IN_A_TASK = 8  # so that little time is lost as the last calls of a task end


def _asyncio() -> Any:
    return importlib.import_module("asyncio")  # at first use, as it takes long to import


class CallAsync(Call):
    works_in_strips = False
    awaits = True

    def __init__(self, method: str, function: Callable[..., Any], concurrency: int) -> None:
        super().__init__(method, function)
        self.method, self.concurrency = method, concurrency
        self.needs_indices = method == "map_with_index"
        self.fewest_in_a_task = _ROUNDS_IN_A_TASK * concurrency

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        arguments: Any = zip(rows(values))
        if self.method == "map_with_index":
            arguments = zip(extras[0].tolist(), rows(values), strict=True)
        elif self.method == "random_map":
            generators = (np.random.Generator(np.random.Philox(key=key)) for key in extras[0].tolist())
            arguments = zip(rows(values), generators, strict=True)
        at_once = min(max(1, self.concurrency // work.workers), len(values))
        _run(_call_all(self.function, enumerate(arguments), at_once, done))
        return done


async def _call_all(function: Any, calls: Any, at_once: int, done: list[Any]) -> None:
    """Fills `done` in order. After a failure the earlier calls still end, since one of them may fail too."""
    results: dict[int, Any] = {}
    errors: dict[int, Exception] = {}

    async def caller() -> None:
        for number, arguments in calls:
            try:
                results[number] = await function(*arguments)
            except Exception as error:
                errors[number] = error
            while len(done) in results:
                done.append(results.pop(len(done)))
            if errors:
                return

    await _asyncio().gather(*(caller() for _ in range(at_once)))
    if errors:
        raise errors[min(errors)]


class _Loop:
    """A thread's event loop. It outlives a task, so that a client made in one can be used in the next."""

    def __init__(self) -> None:
        self.loop = _asyncio().new_event_loop()
        weakref.finalize(self, self.loop.close)


_local = threading.local()


def _run(coroutine: Coroutine[Any, Any, None]) -> None:
    if not hasattr(_local, "loop"):
        _local.loop = _Loop()
    run: Callable[[], object] = partial(_local.loop.loop.run_until_complete, coroutine)
    try:
        _asyncio().get_running_loop()
    except RuntimeError:
        pass
    else:  # in a notebook, this thread is running a loop already
        with futures.ThreadPoolExecutor(1) as thread:
            run = thread.submit(run).result
    run()

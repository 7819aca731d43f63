"""What "auto" checks before it moves a user's function to processes, so that the move changes no result."""

import logging
from typing import Any

from feedline.errors import WorkerError
from feedline.runtime.tasks import Attempt, Pool, Task
from feedline.stages.chunks import Chunk, Grouped, Work
from feedline.stages.values import same

_log = logging.getLogger("feedline")


def _alike(one: Any, other: Any) -> bool:
    return same(one, other, tolerance=1e-4)  # floats may be rounded otherwise with another number of threads


class Handover:
    """Has each worker load a chunk's functions and compute one element, which is computed here too.

    A fresh interpreter lacks what the program has changed in imported modules, and may give other values.
    """

    def __init__(self, chunk: Chunk, pool: Pool, workers: int) -> None:
        while grouped := next((node for node in chunk.walk() if isinstance(node, Grouped)), None):
            chunk = grouped.inner
        self._sample = chunk.take(slice(0, 1))
        self.tasks = [Task(self._sample) for _ in range(workers)]
        for task in self.tasks:
            pool.submit(task)

    def is_ready(self) -> bool:
        return all(task.done() for task in self.tasks)

    def agrees(self) -> bool:
        if any(task.cancelled() or task.exception() for task in self.tasks):
            return True  # the real tasks meet the same trouble, and deal with it
        there = [task.result() for task in self.tasks]
        if any(isinstance(outcome.error, WorkerError) for outcome in there):
            return True  # and it must not be tried in this process
        # A function that does not even agree with itself is random, or reports where it runs.
        here, first, last = self._here(), there[0].values, there[-1].values
        if _alike(here, first) or not _alike(first, last) or not _alike(here, self._here()):
            return True
        _log.warning(
            "%s gives other results in a worker process than in this one, so it stays on one thread here. "
            "If it depends on settings in an imported module, make them in worker_init as well.",
            ", ".join(reversed([op.label for op in self._sample.ops()])),
        )
        return False

    def _here(self) -> Any:
        return Attempt(self._sample, Work()).run().values

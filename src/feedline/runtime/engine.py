"""Owns a loader's pools, and decides where each chunk is computed."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from feedline.runtime import host
from feedline.runtime.arena import Arena
from feedline.runtime.pace import Pace
from feedline.runtime.processes import ProcessPool
from feedline.runtime.tasks import Pool, Task
from feedline.runtime.threads import ThreadPool
from feedline.stages.chunks import Op, Ready

Method: TypeAlias = Literal["auto", "thread", "process"]

_LARGEST_TASK = 4 << 20
_SLOWER_THAN_A_START = 0.1  # seconds


@dataclass(frozen=True)
class Settings:
    """Half of `memory_limit` is for tasks under way, a quarter for finished batches, a quarter for spare memory."""

    workers: int = 0
    method: Method = "auto"
    memory_limit: int = 2 * 10**9
    timeout: float | None = None
    worker_init: Callable[[int], object] | None = None

    @property
    def task_bytes(self) -> int:
        return min(_LARGEST_TASK, self.memory_limit // (4 * max(self.workers, 2)))


class Engine:
    """Starts nothing until it is needed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.arena = Arena(settings.memory_limit // 4)
        self.paces: defaultdict[object, Pace] = defaultdict(Pace)
        self._pools: dict[str, Pool] = {}
        self._warming: list[Task] | None = None
        self._closed = False

    def choose(self, ops: list[Op], pace: Pace) -> Pool | None:
        """The pool for a chunk with these ops, or None for the thread that drives the pipeline."""
        settings = self.settings
        seeded = any(op.seeds_globals for op in ops)
        if not settings.workers or (seeded and settings.method == "thread"):
            return None
        if settings.method != "auto":
            return self._pool(settings.method)
        foreign = any(op.runs_user_code for op in ops)
        if seeded or (foreign and settings.worker_init and host.has_gil()):
            return self._pool("process")
        if not foreign or not host.has_gil():
            return self._pool("thread") if pace.worth_threads or settings.worker_init else None
        # A user's function may not be thread-safe, so it stays on one thread until processes are ready.
        if pace.must_stay or not pace.worth_processes:
            return None
        return self._pool("process") if self._warm(ops) or pace.seconds_each > _SLOWER_THAN_A_START else None

    def may_fall_back(self, ops: list[Op]) -> bool:
        """Whether work that cannot pass between processes may be done on the driving thread instead."""
        free = self.settings.method == "auto" and not self.settings.worker_init
        return free and not any(op.seeds_globals for op in ops)

    def readers(self) -> ThreadPool:
        """Threads that read files ahead. An open file cannot move, so they are threads under every method."""
        pool = self._pool("reader")
        assert isinstance(pool, ThreadPool)
        return pool

    def close(self) -> None:
        self._closed = True
        while self._pools:
            self._pools.popitem()[1].close()
        self.arena.close()

    def _warm(self, ops: list[Op]) -> bool:
        """Has every worker start and load `ops`, and says whether they all have."""
        if self._warming is None:
            self._warming = [Task(Ready(ops)) for _ in range(self.settings.workers)]
            for task in self._warming:
                self._pool("process").submit(task)
        return all(task.done() for task in self._warming)

    def _pool(self, kind: str) -> Pool:
        if kind not in self._pools:
            self._pools[kind] = self._start(kind)
        pool = self._pools[kind]
        if self._closed:  # from another thread, while the driver was busy
            self.close()
        return pool

    def _start(self, kind: str) -> Pool:
        settings = self.settings
        if kind == "process":
            heartbeat = settings.timeout and settings.timeout / 4
            return ProcessPool(settings.workers, settings.worker_init, heartbeat, settings.memory_limit // 4)
        return ThreadPool(settings.workers, self.arena, settings.worker_init if kind == "thread" else None)

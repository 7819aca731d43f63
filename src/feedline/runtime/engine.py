"""Owns a loader's pools, and decides where each chunk is computed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from feedline.extras import require
from feedline.runtime import host
from feedline.runtime.arena import Arena, widen_heap
from feedline.runtime.cluster import Cluster, ClusterPool
from feedline.runtime.handover import Handover
from feedline.runtime.pace import SECONDS_AWAY, Pace
from feedline.runtime.processes import ProcessPool
from feedline.runtime.tasks import Pool, Task
from feedline.runtime.threads import ThreadPool
from feedline.stages.chunks import Chunk, Op
from feedline.stages.map import Call

type Method = Literal["auto", "thread", "process", "ray"]

_LARGEST_TASK = 8 << 20
_SLOWER_THAN_A_START = 0.1  # seconds
_LONG_JOB = 1.0
_MOST_WAITING = 64
_AS_THE_CLUSTER = -1  # workers, to be counted once it is joined


def default_workers(method: Method) -> int:
    return _AS_THE_CLUSTER if method == "ray" else host.default_workers()


@dataclass(frozen=True)
class Settings:
    """Half of `memory_limit` is for tasks under way, a quarter for finished batches, a quarter for spare memory."""

    workers: int = 0
    method: Method = "auto"
    memory_limit: int = 2 * 10**9
    timeout: float | None = None
    worker_init: Callable[[int], object] | None = None

    def __post_init__(self) -> None:
        if self.method == "ray":
            require("ray", "ray")

    @property
    def task_seconds(self) -> float:
        """A task on Ray costs the loader a millisecond or two, and one loader serves all the workers."""
        return max(0.1, 0.004 * self.workers) if self.method == "ray" else SECONDS_AWAY

    @property
    def unmeasured_tasks(self) -> int:
        """How many may be under way before their size is known. A cluster could fill any memory with one each."""
        return 1 if self.method == "ray" else self.workers

    @property
    def task_bytes(self) -> int:
        return min(_LARGEST_TASK, self.memory_limit // (4 * max(self.workers, 2)))


class _Init(Call):
    """Travels with all the pipeline's ops, so that they see the globals that it sets."""

    def __init__(self, function: Callable[[int], object], ops: Sequence[Op]) -> None:
        super().__init__("worker_init", function)
        self.ops = ops


class Engine:
    """Starts no worker until it is needed."""

    def __init__(self, settings: Settings, ops: Sequence[Op] = ()) -> None:
        widen_heap()
        self._cluster = Cluster() if settings.method == "ray" and settings.workers else None
        if self._cluster and settings.workers == _AS_THE_CLUSTER:
            settings = replace(settings, workers=self._cluster.share())
        self.settings, self._ops = settings, ops
        self.arena = Arena(settings.memory_limit // 4)
        self.paces: defaultdict[object, Pace] = defaultdict(partial(Pace, settings.task_seconds))
        self._pools: dict[str, Pool] = {}
        self._closed = False

    def choose(self, chunk: Chunk, pace: Pace, wait: Callable[[Task], object]) -> Pool | None:
        """The pool for a chunk, or None for the thread that drives the pipeline."""
        settings, ops = self.settings, chunk.ops() if self.settings.workers else []
        seeded = any(op.seeds_globals for op in ops)
        if not ops or (seeded and settings.method == "thread"):
            return None
        if settings.method != "auto":
            return self._pool(settings.method)
        foreign = any(op.runs_user_code for op in ops)
        if seeded or (foreign and settings.worker_init and host.has_gil()):
            return self._pool("process")
        if pace.draws_globally and not pace.must_stay:
            return self._pool("process")
        if foreign and host.has_gil():  # it may not be thread-safe, so until it moves it stays on one thread
            return self._pool("process") if pace.worth_processes and self._has_moved(chunk, pace, wait) else None
        if not (pace.worth_threads or settings.worker_init):
            return None
        # Threads start at once, but a loop in Python over elements loses a tenth of its time to the GIL.
        lasts = pace.spent > _LONG_JOB and host.has_gil() and any(op.works_in_strips for op in ops)
        return self._pool("process" if lasts and self._has_moved(chunk, pace, lambda task: None) else "thread")

    def may_fall_back(self, ops: list[Op]) -> bool:
        """Whether work that cannot pass between processes may be done on the driving thread instead."""
        free = self.settings.method == "auto" and not self.settings.worker_init
        return free and not any(op.seeds_globals for op in ops)

    def readers(self, mostly_waiting: bool) -> ThreadPool:
        """Threads that read ahead. An open file or iterator cannot move, so they are threads under every method."""
        pool = self._pool("waiter" if mostly_waiting else "reader")
        assert isinstance(pool, ThreadPool)
        return pool

    def close(self) -> None:
        self._closed = True
        while self._pools:
            self._pools.popitem()[1].close()
        if self._cluster:
            self._cluster.release()
        self.paces.clear()
        self.arena.close()

    def _has_moved(self, chunk: Chunk, pace: Pace, wait: Callable[[Task], object]) -> bool:
        """Starts the move to processes. Work goes on where it is until they are ready."""
        if not pace.handed_over:
            handover = pace.handover = pace.handover or Handover(chunk, self._pool("process"), self.settings.workers)
            for task in handover.tasks if pace.seconds_each > _SLOWER_THAN_A_START else ():
                wait(task)
            if handover.is_ready():
                pace.handed_over, pace.must_stay, pace.handover = True, not handover.agrees(), None
        self.arena.age()
        return pace.handed_over and not pace.must_stay

    def _pool(self, kind: str) -> Pool:
        if kind not in self._pools:
            self._pools[kind] = self._start(kind)
        pool = self._pools[kind]
        if self._closed:  # from another thread, while the driver was busy
            self.close()
        return pool

    def _start(self, kind: str) -> Pool:
        settings = self.settings
        if kind in ("process", "ray"):
            heartbeat = settings.timeout and settings.timeout / 4
            init = _Init(settings.worker_init, self._ops) if settings.worker_init else None
            arguments = settings.workers, init, heartbeat, settings.memory_limit // 4
            return ClusterPool(self._cluster, self.arena, *arguments) if self._cluster else ProcessPool(*arguments)
        size = _MOST_WAITING if kind == "waiter" else settings.workers
        return ThreadPool(size, self.arena, settings.worker_init if kind == "thread" else None)

"""The pool on a Ray cluster. Each worker is an actor that runs the same program as a worker process."""

import atexit
import logging
import os
import pickle
import signal
import sys
import threading
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from queue import SimpleQueue
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from feedline.errors import WorkerError
from feedline.extras import require
from feedline.runtime.arena import SMALLEST, Arena
from feedline.runtime.minding import Definition, MindedPool, Minder
from feedline.runtime.pickling import dump_definition, dump_reply, set_aside
from feedline.runtime.threads import start_thread
from feedline.runtime.worker import Message, serve
from feedline.stages.chunks import Op
from feedline.stages.generators import GlobalGenerators

_SECONDS_BETWEEN_CHECKS = 5.0
_WORTH_SHARING = 64 << 20  # Ray shares only read-only memory, so each worker gets its own copy of smaller arrays


class Cluster:
    """A hold on this process's connection to Ray. One that loaders have made ends with the last of their holds."""

    _holds: ClassVar[set[Cluster]] = set()
    _lock = threading.RLock()
    _is_ours = False

    def __init__(self) -> None:
        self._ray, self._pid = require("ray", "ray"), os.getpid()
        if any(hold._pid != self._pid for hold in list(self._holds)):
            raise RuntimeError('Ray does not survive a fork. Start this process with "spawn".')
        with self._lock:
            self._holds.add(self)
            try:
                if not self._ray.is_initialized():
                    Cluster._is_ours = True
                    _connect(self._ray)
            except BaseException:
                self.release()
                raise

    def check(self) -> None:
        """Before each use, since a call to a Ray that was shut down would start a new one."""
        if self not in self._holds or not self._ray.is_initialized():
            raise WorkerError("Ray was shut down while the loader used it. Close the loader first.")

    @property
    def ray(self) -> Any:
        self.check()
        return self._ray

    def seats(self) -> list[str]:
        """A node for each CPU of the cluster, in an order that spreads any number of workers in proportion."""
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in self.ray.nodes() if node["Alive"]}
        seats = sorted(((seat + 0.5) / number, node) for node, number in cpus.items() for seat in range(number))
        return [node for _, node in seats] or list(cpus)

    def share(self) -> int:
        """This rank's share of the CPUs."""
        return max(1, len(self.seats()) // int(os.environ.get("WORLD_SIZE", 1)))

    def release(self) -> None:
        with self._lock:
            self._holds.discard(self)
            if Cluster._is_ours and not self._holds:
                Cluster._is_ours = False
                self._ray.shutdown(wait_for_processes=True)


def _connect(ray: Any) -> None:
    """Leaves the program its random draws, and its own handling of SIGTERM, which often saves a checkpoint."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    generators, on_sigterm = GlobalGenerators.save(), signal.getsignal(signal.SIGTERM)
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "local", include_dashboard=False, logging_level=logging.WARNING)
    finally:
        generators.restore()
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


class ClusterPool(MindedPool):
    def __init__(
        self, cluster: Cluster, arena: Arena, size: int, worker_init: Op | None, heartbeat: float | None, spare: int
    ) -> None:
        settings = [size, heartbeat, spare // size, list(map(str, sys.path))]
        super().__init__(size, worker_init, partial(_define, cluster), partial(_Minder, cluster, arena, settings))
        self._pid = os.getpid()
        atexit.register(self.close)  # before Ray's own handler takes the connection from under our threads

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            super().close()


@dataclass(frozen=True)
class _Stored(Definition):
    """In the object store, from which each node fetches it once."""

    data: Any
    large: Any


def _define(cluster: Cluster, thing: Any) -> _Stored:
    large: list[NDArray[np.uint8]] = []
    data, things = dump_definition(thing, set_aside(large, _WORTH_SHARING), checks_files=True)
    return _Stored(things, cluster.ray.put(data), cluster.ray.put(large))


class _Link:
    def __init__(self, cluster: Cluster, actor: Any, arena: Arena) -> None:
        self._cluster, self._actor, self._arena = cluster, actor, arena
        self._numbers = count()
        self._posts: deque[Any] = deque()

    def send(self, *header: Any, body: Any = b"") -> None:
        with suppress(WorkerError):  # Ray was shut down, which `receive` reports
            self._cluster.check()
            self._posts.append(self._actor.post.remote(next(self._numbers), body, *header))

    def define(self, numbers: list[int], definition: _Stored) -> None:
        self.send("define", numbers, definition.large, body=definition.data)

    def receive(self) -> Message:
        self._cluster.check()
        coming: Future[Message] = self._actor.collect.remote().future()  # `ray.get` would outlast a shutdown
        while True:
            wait([coming], _SECONDS_BETWEEN_CHECKS)
            ray = self._cluster.ray
            # A call that the network lost would leave a live worker waiting for ever. This raises its error.
            while self._posts and ray.wait([self._posts[0]], timeout=0)[0]:
                ray.get(self._posts.popleft())
            if coming.done():
                return coming.result()

    def load(self, data: bytes, large: list[NDArray[np.uint8]]) -> Any:
        """Copies: a view would be read-only, and would hold its place in the object store for as long as it is kept."""
        copies = [self._arena.empty(array.shape, np.uint8) for array in large]
        for copy, array in zip(copies, large, strict=True):
            copy[:] = array
        return pickle.loads(data, buffers=copies)


class _Minder(Minder):
    spare_lives = 1  # nodes come and go, and going element by element costs a round trip for each
    advice = (
        "Each node needs the same modules, and the same files on shared storage. Open connections inside the function."
    )

    def __init__(
        self, cluster: Cluster, arena: Arena, settings: list[Any], index: int, init: dict[int, Definition]
    ) -> None:
        self._cluster, self._arena, self._arguments = cluster, arena, [index, *settings]
        self._seat = int(os.environ.get("RANK", 0)) * settings[0] + index
        self._actor: Any = None
        super().__init__(index, init, starts_at_once=True)

    def _one_life(self) -> str:
        ray, seats = self._cluster.ray, self._cluster.seats()
        # No CPU is reserved, or a second loader, or the workers of a lost node, would wait for one for ever.
        node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(seats[self._seat % len(seats)], soft=True)
        self._actor = _actor_class(ray).options(scheduling_strategy=node).remote(*self._arguments)
        try:
            if self._stopped:
                return ""
            self._serve(_Link(self._cluster, self._actor, self._arena))
        except ray.exceptions.RayError as error:
            return f"on the cluster. To see why, run with no workers. Ray says: {error}"
        finally:
            self._kill()
            with self._changed:
                self._link = self._actor = None

    def _kill(self) -> None:
        if (actor := self._actor) is not None:
            with suppress(WorkerError):  # Ray was shut down, and the actor with it
                self._cluster.ray.kill(actor)


@cache
def _actor_class(ray: Any) -> Any:
    # Ray puts an actor that asks for nothing on a random node, whichever is named. Hence the token of memory.
    return ray.remote(num_cpus=0, memory=1 << 20, max_concurrency=2)(FeedlineWorker)


class FeedlineWorker:
    """The actor. The loader calls `post` and `collect`; the rest is the port of the worker that runs inside."""

    def __init__(self, index: int, peers: int, heartbeat: float | None, spare_bytes: int, path: list[str]) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]
        self.arena = Arena(spare_bytes)
        self._changed = threading.Condition()
        self._posted: dict[int, Message] = {}  # by number, as Ray keeps no order among concurrent calls
        self._outbox: SimpleQueue[Message] = SimpleQueue()
        self._received = self._sent = self._asked = 0
        start_thread(lambda: serve(self, index, peers, heartbeat), "worker")

    def post(self, number: int, body: bytes, *header: Any) -> None:
        with self._changed:
            self._posted[number] = header, body
            self._changed.notify_all()

    def collect(self) -> Message:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
        return self._outbox.get()

    def receive(self) -> Message:
        with self._changed:
            self._changed.wait_for(lambda: self._received in self._posted)
            self._received += 1
            return self._posted.pop(self._received - 1)

    def send(self, *header: Any, body: bytes = b"") -> None:
        with self._changed:
            self._outbox.put((header, body))
            self._sent = number = self._sent + 1
            if header[0] == "at":  # the next step may be fatal, so wait until the loader has this and asks for more
                self._changed.wait_for(lambda: self._asked > number)

    def pack(self, values: Any) -> tuple[bytes, list[NDArray[np.uint8]]]:
        large: list[NDArray[np.uint8]] = []
        return dump_reply(values, set_aside(large, SMALLEST // 4)), large

    def large_arrays(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        return arrays

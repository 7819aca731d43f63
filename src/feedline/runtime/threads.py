"""The pool of threads."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from feedline.runtime.arena import Arena
from feedline.runtime.tasks import Attempt, Task, settle
from feedline.stages.chunks import Work

_GRACE_SECONDS = 1.0


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    """A daemon, so that a user's function that never returns cannot keep the program from ending."""
    thread = threading.Thread(target=target, name=f"feedline-{name}", daemon=True)
    thread.start()
    return thread


def join_threads(threads: Iterable[threading.Thread], seconds: float = _GRACE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():  # the collector may close a loader on any thread
            thread.join(max(deadline - time.monotonic(), 0))


class ThreadPool:
    def __init__(self, size: int, arena: Arena, worker_init: Callable[[int], object] | None = None) -> None:
        self._arena, self._worker_init = arena, worker_init
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._size, self._idle = size, threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, task: Task) -> None:
        attempt = Attempt(task.chunk, Work(self._arena.empty, self._size))
        task.place = attempt.place
        self.call(task, attempt.run)

    def call(self, future: Future[Any], function: Callable[[], Any]) -> None:
        self._jobs.put((future, function))
        if len(self._threads) < self._size and not self._idle.acquire(blocking=False):
            index = len(self._threads)
            self._threads.append(start_thread(lambda: self._serve(index), f"worker-{index}"))

    def close(self) -> None:
        for _ in range(self._size):  # also for a thread that is just being started
            self._jobs.put(None)
        join_threads(self._threads)

    def _serve(self, index: int) -> None:
        broken = None
        try:
            if self._worker_init:
                self._worker_init(index)
        except BaseException as error:
            error.add_note("In worker_init.")
            broken = error
        while job := self._jobs.get():
            try:
                if not job[0].cancelled():
                    settle(job[0], broken or job[1](), broken)
            except BaseException as error:
                settle(job[0], None, error)
            del job  # or an idle thread would keep its last batch alive
            self._idle.release()

"""The pool of processes. Each is a fresh interpreter, minded by a thread that replaces it if it dies."""

import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from feedline.errors import CannotTravel, WorkerError
from feedline.runtime import host
from feedline.runtime.channel import HELLO, Channel
from feedline.runtime.lending import Borrower
from feedline.runtime.pickling import dump_definition, dump_request
from feedline.runtime.shared import new_memory
from feedline.runtime.tasks import Outcome, Place, Task, settle
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.chunks import Op

# The pipes are moved off descriptors 0 and 1 before anything can read or print.
_BOOTSTRAP = """
import json, os, sys
sys.path[:], sys.argv[:], stdout, *arguments = json.loads(os.environ.pop("FEEDLINE_WORKER"))
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(stdout, 1)
from feedline.runtime.worker import main
main(*pipes, *arguments)
"""
_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_PIPE_BYTES = 1 << 20
_WORTH_SHARING = 1 << 20


@dataclass(frozen=True)
class _Definition:
    """Ops and classes, pickled once for all workers. Their large arrays lie in memory that each of them maps."""

    things: dict[int, Any]
    data: bytes
    spans: list[slice]
    descriptor: int | None


@dataclass
class _Job:
    task: Task
    data: bytes
    needs: dict[int, _Definition]
    deaths: int = 0
    place: Place | None = None


class ProcessPool:
    def __init__(self, size: int, worker_init: Op | None, heartbeat: float | None, spare_bytes: int) -> None:
        self._definitions: dict[int, _Definition] = {}
        self._alike: dict[Any, Op] = {}
        self._workers: list[_Minder] = []
        try:
            init = self._pickle(worker_init)[1] if worker_init else {}
        except Exception as error:
            raise TypeError(f"worker_init cannot be sent to a worker process: {error}") from error
        self._workers = [_Minder(index, init, [size, heartbeat, spare_bytes // size]) for index in range(size)]

    def submit(self, task: Task) -> None:
        try:
            job = _Job(task, *self._pickle(task.chunk))
        except Exception as error:
            settle(task, None, _cannot_travel(task, f"{type(error).__name__}: {error}"))
        else:
            min(self._workers, key=lambda worker: len(worker.jobs)).submit(job)

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        join_threads([worker.thread for worker in self._workers], seconds=10)

    def _pickle(self, request: Any) -> tuple[bytes, dict[int, _Definition]]:
        data, mentioned = dump_request(request, self._alike)
        needs = {}
        for number, thing in mentioned.items():
            needs[number] = self._definitions.get(number) or _define(thing)
            for covered in needs[number].things:
                self._definitions.setdefault(covered, needs[number])
        return data, needs


def _define(thing: Any) -> _Definition:
    large: list[memoryview] = []

    def travels_inline(buffer: pickle.PickleBuffer) -> bool:
        if inline := buffer.raw().nbytes < _WORTH_SHARING:
            return inline
        large.append(buffer.raw())
        return False

    data, things = dump_definition(thing, travels_inline if host.is_tuned() else None)
    if not large:
        return _Definition(things, data, [], None)
    descriptor = new_memory(0)
    definition = _Definition(things, data, [], descriptor)
    weakref.finalize(definition, os.close, descriptor)
    with open(descriptor, "wb", closefd=False) as memory:
        for buffer in large:
            start = memory.seek(-memory.tell() % 64, os.SEEK_CUR)
            definition.spans.append(slice(start, start + memory.write(buffer)))
    return definition


def _cannot_travel(task: Task, reason: str) -> CannotTravel:
    stages = ", ".join(reversed([op.label for op in task.chunk.ops()]))
    return CannotTravel(
        f"A function, its input or its result cannot pass between processes ({reason}). The stages: {stages}. "
        'Open files and connections inside the function, or use method="thread" or workers=0.'
    )


class _Link(Borrower):
    """One life of a worker process."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.defined: set[int] = set()

    def define(self, needs: dict[int, _Definition]) -> None:
        for number, known in needs.items():
            if number in self.defined:
                continue
            numbers = list(known.things.keys() - self.defined)
            self.defined.update(numbers)
            size = known.spans[-1].stop if known.spans else 0
            self.channel.send("define", numbers, size, known.spans, body=known.data, descriptor=known.descriptor)

    def send(self, job: _Job) -> None:
        with suppress(OSError):  # the worker has died; its minder is about to see that
            self.define(job.needs)
            self.channel.send("task", self.released(), list(job.needs), job.deaths > 0, body=job.data)


class _Minder:
    def __init__(self, index: int, init: dict[int, _Definition], settings: list[Any]) -> None:
        self.jobs: deque[_Job] = deque()  # in the order in which the worker will answer them
        self._arguments, self._init = [index, *settings], init
        self._changed = threading.Condition()
        self._stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        self._link: _Link | None = None
        self.thread = start_thread(self._mind, f"minder-{index}")

    def submit(self, job: _Job) -> None:
        with self._changed:
            self.jobs.append(job)
            if self._link:
                self._link.send(job)
            self._changed.notify()

    def stop(self) -> None:
        self._stopped = True
        if process := self._process:
            _kill(process)  # first, as a sender that waits for this worker holds the lock
        with self._changed:
            self._changed.notify()

    def _mind(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.jobs or self._stopped)
            if self._stopped:
                return
            try:
                self._blame(self._one_life())
            except Exception as error:  # out of memory, processes or descriptors
                with self._changed:
                    while self.jobs:
                        settle(self.jobs.popleft().task, None, error)

    def _one_life(self) -> int:
        process, channel = _spawn(self._arguments)
        self._process = process
        try:
            if not self._stopped and HELLO in iter(process.stdout.readline, b""):  # type: ignore[union-attr]
                link = self._introduce(_Link(channel))
                while True:
                    self._handle(link, *link.receive())
        except (EOFError, BrokenPipeError):
            pass
        finally:
            _kill(process)
            with self._changed:
                self._link = None
                channel.close()
            process.wait()
        return process.returncode

    def _introduce(self, link: _Link) -> _Link:
        link.define(self._init)
        for number in self._init:
            link.channel.send("init", number)
        with self._changed:
            self._link = link
            for job in list(self.jobs):
                link.send(job)
        return link

    def _handle(self, link: _Link, header: tuple[Any, ...], body: bytes) -> None:
        match header:
            case "at", place if self.jobs:
                self.jobs[0].place = place
                self.jobs[0].task.place = lambda: place
            case "unfit", reason:
                task = self.jobs.popleft().task
                settle(task, None, _cannot_travel(task, reason))
            case "done", seconds, error, place, lent:
                task = self.jobs.popleft().task
                try:
                    values, kept = link.load(body, lent)
                    settle(task, Outcome(values, seconds, error and pickle.loads(error), place, kept))
                except Exception as trouble:
                    settle(task, None, _cannot_travel(task, f"{type(trouble).__name__}: {trouble}"))

    def _blame(self, status: int) -> None:
        """The job that was running is done once more, element by element; the others are simply sent again."""
        if self._stopped or not self.jobs:
            return
        job = self.jobs[0]
        job.deaths += 1
        if job.deaths == 1:
            job.place = None
            return
        self.jobs.popleft()
        when = "on one element" if job.place else "before it came to an element"
        error = WorkerError(f"A worker died twice {when} {cause_of_death(status)}")
        settle(job.task, Outcome(error=error, place=job.place))


def cause_of_death(status: int) -> str:
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    return f"({how}). " + ("The system may be out of memory." if status == -9 else "To see why, run with no workers.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With the programs that it has started, such as ffmpeg."""
    if host.is_tuned() and process.returncode is None:  # not yet reaped, so the number is still its own
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _spawn(arguments: list[Any]) -> tuple[subprocess.Popen[bytes], Channel]:
    with ExitStack() as childs_ends:
        options: dict[str, Any] = {"creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
        courier, stdout, far_courier = None, 2, None
        if host.is_tuned():
            courier, far = socket.socketpair()
            far_courier, stdout = childs_ends.enter_context(far).fileno(), os.dup(1)
            childs_ends.callback(os.close, stdout)
            options = {"pass_fds": (far_courier, stdout)}
        setup = json.dumps([list(map(str, sys.path)), sys.argv, stdout, far_courier, *arguments])
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_ENVIRONMENT, **os.environ, "FEEDLINE_WORKER": setup},
            start_new_session=True,  # Ctrl-C is for the training loop, which then closes the loader
            **options,
        )
    assert process.stdout and process.stdin
    if courier:
        for pipe in (process.stdin, process.stdout):
            with suppress(PermissionError):  # many ranks can use up a user's quota; small pipes work too
                fcntl = importlib.import_module("fcntl")  # Windows has none
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process, Channel(process.stdout, process.stdin, courier)

"""The program that a worker runs, in a process of ours or in a Ray actor."""

import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.runtime import host
from feedline.runtime.arena import Arena, Lease
from feedline.runtime.channel import HELLO, Channel
from feedline.runtime.lending import Lender
from feedline.runtime.pickling import dump_error, dump_reply, load_definition
from feedline.runtime.shared import die_with_parent, keep_freed_memory
from feedline.runtime.tasks import Attempt, Outcome
from feedline.runtime.threads import start_thread
from feedline.stages.chunks import Chunk, Work
from feedline.stages.generators import seed_globals

type Message = tuple[tuple[Any, ...], bytes]


class Port(Protocol):
    """The worker's end of its connection to the loader."""

    arena: Arena  # for results

    def send(self, *header: Any, body: bytes = b"") -> None: ...

    def receive(self) -> Message: ...

    def pack(self, values: Any) -> tuple[bytes, Any]:
        """A pickle without the large arrays, and what the loader needs to find those."""

    def large_arrays(self, where: Any, /) -> list[NDArray[Any]]:
        """Those of a definition."""


class _Pipes:
    def __init__(self, channel: Channel, spare_bytes: int) -> None:
        self._channel, self._lender = channel, Lender(channel, spare_bytes)
        self.arena = self._lender.arena

    def send(self, *header: Any, body: bytes = b"") -> None:
        self._channel.send(*header, body=body)

    def receive(self) -> Message:
        (released, *header), body = self._channel.receive()
        self._lender.take_back(released)
        return tuple(header), body

    def pack(self, values: Any) -> tuple[bytes, Any]:
        return self._lender.pack(values, dump_reply)

    def large_arrays(self, spans: list[slice]) -> list[NDArray[Any]]:
        if not spans:
            return []
        memory = np.asarray(Lease(self._channel.receive_memory(spans[-1].stop, copy_on_write=True), lambda: None))
        return [memory[span] for span in spans]


def main(
    incoming: int, outgoing: int, courier: int | None, index: int, peers: int, heartbeat: float | None, spare: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if courier is not None:
        die_with_parent()
    carrier = None if courier is None else socket.socket(fileno=courier)
    replies = os.fdopen(outgoing, "wb")
    try:
        replies.write(b"\n" + HELLO)
        replies.flush()
    except BrokenPipeError:
        os._exit(0)
    serve(_Pipes(Channel(os.fdopen(incoming, "rb"), replies, carrier), spare), index, peers, heartbeat)


def serve(port: Port, index: int, peers: int, heartbeat: float | None) -> None:
    """Ends only with the process."""
    sys.setswitchinterval(0.0005)  # the loader waits while it writes a task, so take it in soon
    if host.is_tuned():
        keep_freed_memory()
    try:
        _Worker(port, index, peers).serve(heartbeat)
    except BrokenPipeError:
        os._exit(0)
    except SystemExit as request:  # at once, or the pipes would close before there is an exit status
        os._exit(request.code if isinstance(request.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Announcing(list[Any]):
    """Results that tell the loader of each step, so that it knows the element if the process dies."""

    announce: Callable[[], None]

    def append(self, value: Any) -> None:
        super().append(value)
        self.announce()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class _AnnouncingWork(Work):
    announce: Callable[[], None]

    def begin(self, chunk: Chunk, first: int = 0) -> list[Any]:
        done = _Announcing()
        done.announce, self.current = self.announce, (chunk, first, done)
        self.announce()
        return done


class _Worker:
    def __init__(self, port: Port, index: int, peers: int) -> None:
        self._port, self._index, self._peers = port, index, peers
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._definitions: dict[int, Any] = {}
        self._failed_definitions: dict[int, str] = {}
        self._initialised = False  # worker_init may have seeded the generators on purpose
        self._failed_init: BaseException | None = None
        self._attempt: Attempt | None = None

    def serve(self, heartbeat: float | None) -> None:
        start_thread(self._listen, "listener")
        if heartbeat:
            start_thread(lambda: self._beat(heartbeat), "heartbeat")
        while True:
            (kind, *details), body = self._inbox.get()
            {"define": self._define, "init": self._init, "task": self._task}[kind](body, *details)  # type: ignore[operator]

    def _listen(self) -> None:
        """Takes messages in even during a task, so that the two sides never both wait to write."""
        try:
            while True:
                self._inbox.put(self._port.receive())
        finally:
            os._exit(0)  # the loader is gone

    def _beat(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            self._announce()

    def _announce(self) -> None:
        if (attempt := self._attempt) and (place := attempt.place()):
            self._port.send("at", place)

    def _define(self, body: bytes, numbers: list[int], large: Any) -> None:
        try:
            self._definitions.update(load_definition(body, self._port.large_arrays(large)))
        except Exception as error:
            self._failed_definitions.update(dict.fromkeys(numbers, f"{type(error).__name__}: {error}"))
        # A module that seeds the global generators as it is imported would have all workers draw alike.
        if not self._initialised:
            seed_globals(None)

    def _init(self, body: bytes, number: int) -> None:
        self._initialised = True
        try:
            if number in self._failed_definitions:
                raise TypeError(f"A worker process cannot load it: {self._failed_definitions[number]}")
            self._definitions[number].function(self._index)
        except Exception as error:
            error.add_note("In worker_init.")
            self._failed_init = error

    def _task(self, body: bytes, needs: list[int], one_by_one: bool) -> None:
        try:
            for number in self._failed_definitions.keys() & needs:
                raise pickle.UnpicklingError(self._failed_definitions[number])
            outcome = self._compute(pickle.loads(body), one_by_one)
            error = outcome.error and dump_error(outcome.error)
            data, large = self._port.pack((outcome.values, outcome.kept))
        except Exception as trouble:
            self._port.send("unfit", f"{type(trouble).__name__}: {trouble}")
            return
        for stream in (sys.stdout, sys.stderr):  # workers end by a signal, which flushes nothing
            stream.flush()
        self._port.send("done", outcome.seconds, error, outcome.place, large, body=data)
        if one_by_one:  # this is sure to arrive, so the task cannot be blamed for a death in the next
            self._port.send("at", None)

    def _compute(self, chunk: Chunk, one_by_one: bool) -> Outcome:
        if self._failed_init:
            return Outcome(error=self._failed_init)
        work = Work(self._port.arena.empty, self._peers)
        if one_by_one:
            work = _AnnouncingWork(self._port.arena.empty, self._peers, one_by_one=True)
            work.announce = self._announce
        self._attempt = Attempt(chunk, work)
        try:
            return self._attempt.run()
        finally:
            self._attempt = None

"""The program that a worker process runs."""

import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from feedline.runtime.arena import Lease
from feedline.runtime.channel import HELLO, Channel
from feedline.runtime.lending import Lender
from feedline.runtime.pickling import dump_error, dump_reply, load_definition
from feedline.runtime.shared import die_with_parent, keep_freed_memory
from feedline.runtime.tasks import Attempt, Outcome
from feedline.runtime.threads import start_thread
from feedline.stages.chunks import Chunk, Work
from feedline.stages.generators import seed_globals


def main(
    incoming: int, outgoing: int, courier: int | None, index: int, peers: int, heartbeat: float | None, spare: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.setswitchinterval(0.0005)  # the loader waits while it writes a task, so take it in soon
    if courier is not None:
        die_with_parent()
        keep_freed_memory()
    carrier = None if courier is None else socket.socket(fileno=courier)
    replies = os.fdopen(outgoing, "wb")
    try:
        replies.write(b"\n" + HELLO)
        replies.flush()
        _Worker(Channel(os.fdopen(incoming, "rb"), replies, carrier), index, peers, spare).serve(heartbeat)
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
    def __init__(self, channel: Channel, index: int, peers: int, spare_bytes: int) -> None:
        self._channel, self._index, self._peers = channel, index, peers
        self._inbox: SimpleQueue[tuple[tuple[Any, ...], bytes]] = SimpleQueue()
        self._definitions: dict[int, Any] = {}
        self._failed_definitions: dict[int, str] = {}
        self._initialised = False  # worker_init may have seeded the generators on purpose
        self._failed_init: BaseException | None = None
        self._attempt: Attempt | None = None
        self._lender = Lender(channel, spare_bytes)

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
                header, body = self._channel.receive()
                if header[0] == "task":
                    self._lender.take_back(header[1])
                self._inbox.put((header, body))
        finally:
            os._exit(0)  # the loader is gone

    def _beat(self, seconds: float) -> None:
        while True:
            time.sleep(seconds)
            self._announce()

    def _announce(self) -> None:
        if (attempt := self._attempt) and (place := attempt.place()):
            self._channel.send("at", place)

    def _define(self, body: bytes, numbers: list[int], size: int, spans: list[slice]) -> None:
        try:
            memory = np.empty(0)
            if size:
                memory = np.asarray(Lease(self._channel.receive_memory(size, copy_on_write=True), lambda: None))
            self._definitions.update(load_definition(body, [memory[span] for span in spans]))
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

    def _task(self, body: bytes, released: list[int], needs: list[int], one_by_one: bool) -> None:
        try:
            for number in self._failed_definitions.keys() & needs:
                raise pickle.UnpicklingError(self._failed_definitions[number])
            outcome = self._compute(pickle.loads(body), one_by_one)
            error = outcome.error and dump_error(outcome.error)
            data, lent = self._lender.pack((outcome.values, outcome.kept), dump_reply)
        except Exception as trouble:
            self._channel.send("unfit", f"{type(trouble).__name__}: {trouble}")
            return
        for stream in (sys.stdout, sys.stderr):  # workers end by a signal, which flushes nothing
            stream.flush()
        self._channel.send("done", outcome.seconds, error, outcome.place, lent, body=data)

    def _compute(self, chunk: Chunk, one_by_one: bool) -> Outcome:
        if self._failed_init:
            return Outcome(error=self._failed_init)
        work = Work(self._lender.arena.empty, self._peers)
        if one_by_one:
            work = _AnnouncingWork(self._lender.arena.empty, self._peers, one_by_one=True)
            work.announce = self._announce
        self._attempt = Attempt(chunk, work)
        try:
            return self._attempt.run()
        finally:
            self._attempt = None

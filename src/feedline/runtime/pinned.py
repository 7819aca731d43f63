"""Workers that keep something between requests, such as an open iterator or seeded generators.

They are started through `multiprocessing`, from the caller's thread, so a forked one sees what the program holds.
"""

import gc
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol
from weakref import WeakSet

from feedline.errors import CannotTravel
from feedline.runtime import host
from feedline.runtime.arena import Arena
from feedline.runtime.channel import Channel
from feedline.runtime.lending import Borrower, Lender, Loan
from feedline.runtime.pickling import dump_by_name, dump_error
from feedline.runtime.shared import die_with_parent, keep_freed_memory
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.chunks import Allocate

# Runs in the worker, and gives the function that answers each request with any number of replies.
# It gets memory for batches, and a function that sends a reply at once.
type Server = Callable[[Allocate, Callable[[Any], None]], Callable[[Any], Iterator[Any]]]
# Gets replies on a background thread, with the seconds and bytes that they took together.
type Deliver = Callable[[list[Any], float, int], None]

SPARE_BYTES = 1 << 28
_GRACE_SECONDS = 2.0  # to finish a batch: killed half-way, a worker might hold one of the user's locks
_GATHER_SECONDS = 0.008
_GATHER_BYTES = 1 << 21

_ends: WeakSet[socket.socket] = WeakSet()
_starting = threading.Lock()  # a worker forked beside another would hold its end open


def _close_inherited_ends() -> None:
    """Or a dead process's end would stay open in its relatives, and nobody would notice the death."""
    for end in _ends:
        if end.fileno() >= 0:
            os.close(end.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_ends)


@dataclass(frozen=True)
class Raised:
    """An error that can travel. As a reply by itself, it means that the worker cannot go on."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_raised, (dump_error(self.error, dump_by_name),)


def _load_raised(data: bytes) -> Raised:
    return Raised(pickle.loads(data))


class Died:
    """A worker's last reply."""


class Pinned(Protocol):
    def send(self, request: Any, eager: bool = False) -> None:
        """Unless `eager`, replies that come within a few milliseconds are gathered into one message."""

    def stop(self) -> None: ...

    def join(self, deadline: float) -> int | None:
        """Its exit status."""


def close_all(workers: Iterable[Pinned]) -> list[int | None]:
    workers, deadline = list(workers), time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.stop()
    return [worker.join(deadline) for worker in workers]


def _replies(
    server: Server, allocate: Allocate, tell: Callable[[Any], None], inbox: Iterable[Callable[[], Any]]
) -> Iterator[Any]:
    """All replies, with None after those to each request."""
    try:
        answer = server(allocate, tell)
        for request in inbox:
            yield from answer(request())
            yield None
    except Exception as error:
        yield Raised(error)
        yield None


class PinnedThread:
    def __init__(self, server: Server, deliver: Deliver) -> None:
        self._inbox: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._stopped = False
        self._thread = start_thread(lambda: self._serve(server, deliver), "pinned")

    def send(self, request: Any, eager: bool = False) -> None:
        self._inbox.put(lambda: request)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(None)

    def join(self, deadline: float) -> None:
        join_threads([self._thread], deadline - time.monotonic())

    def _serve(self, server: Server, deliver: Deliver) -> None:
        arena = Arena(SPARE_BYTES)
        try:
            for reply in _replies(
                server, arena.empty, lambda reply: deliver([reply], 0, 0), iter(self._inbox.get, None)
            ):
                if self._stopped:
                    return
                if reply is not None:
                    deliver([reply], _GATHER_SECONDS, 0)  # there are no messages to save by reading further ahead
                del reply
        except BaseException as error:  # such as SystemExit
            deliver([Raised(error)], 0, 0)
        finally:
            arena.close()


class PinnedProcess:
    def __init__(self, server: Server, deliver: Deliver, context: Any) -> None:
        # The kernel's signal is tied to the thread that forks, and only the main one is sure to last.
        tied = host.is_tuned() and threading.current_thread() is threading.main_thread()
        with _starting:
            pairs = [socket.socketpair() for _ in range(2 if host.is_tuned() else 1)]
            self._ends, far = zip(*pairs, strict=True)
            _ends.update(self._ends)
            try:
                self._process = context.Process(target=_main, args=([server], far, tied), daemon=True)
                self._process.start()
            except BaseException:
                far += self._ends
                raise
            finally:
                for end in far:
                    end.close()
        self._borrower, self._deliver = Borrower(_channel(self._ends)), deliver
        self._threads: list[threading.Thread] = []

    def send(self, request: Any, eager: bool = False) -> None:
        if not self._threads:  # only now, so that its siblings are not forked from a process with threads
            self._threads.append(start_thread(self._mind, "minder"))
        body = dump_by_name(request)
        with suppress(OSError):  # it has died, and the minder is about to say so
            self._borrower.channel.send(self._borrower.released(), eager, body=body)

    def stop(self) -> None:
        for end in self._ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def join(self, deadline: float) -> int | None:
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()
        join_threads(self._threads)
        self._borrower.channel.close()
        self._ends[0].close()
        status: int | None = self._process.exitcode
        return status

    def _mind(self) -> None:
        try:
            while True:
                (_, seconds, size, packed), _ = self._borrower.receive()
                self._deliver([self._borrower.load(*reply) for reply in packed], seconds, size)
        except EOFError, ConnectionError:
            self._deliver([Died()], 0, 0)
        except Exception as error:
            error.add_note("While receiving a batch from a worker.")
            self._deliver([Raised(error)], 0, 0)


def _channel(ends: tuple[Any, ...]) -> Channel:
    for end in ends:
        end.settimeout(None)  # whatever socket.setdefaulttimeout says
    return Channel(ends[0].makefile("rb", 1 << 17), ends[0].makefile("wb", 1 << 17), ends[1] if ends[1:] else None)


def _main(servers: list[Server], ends: tuple[socket.socket, ...], tied: bool) -> None:
    gc.freeze()  # a collection would touch, and so copy, all that was inherited
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the training loop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and so is any handler that saves a checkpoint
    if tied:
        die_with_parent()
    if ends[1:]:
        keep_freed_memory()
    _ends.update(ends)
    with suppress(ConnectionError):
        _Resident(_channel(ends)).serve(servers.pop())


class _Resident:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._lender = channel, Lender(channel, SPARE_BYTES)
        self._inbox: SimpleQueue[tuple[bool, bytes] | None] = SimpleQueue()
        self._stopped = self._eager = False
        self._gathered: list[tuple[bytes, list[Loan]]] = []
        self._size, self._began, self._ended = 0, 0.0, 0.0
        self._sending, self._is_gathering = threading.Lock(), threading.Event()

    def serve(self, server: Server) -> None:
        start_thread(self._listen, "listener")
        start_thread(self._send_overdue, "timer")
        try:
            for reply in _replies(server, self._lender.arena.empty, self._tell, self._requests()):
                if self._stopped:
                    return
                if more := reply is not None:
                    self._gather(reply)
                del reply
                if not more or self._eager or self._size > _GATHER_BYTES or self._ended - self._began > _GATHER_SECONDS:
                    self._send()
                elif not self._is_gathering.is_set():
                    self._is_gathering.set()
        finally:
            self._channel.abandon()

    def _requests(self) -> Iterator[Callable[[], Any]]:
        while (entry := self._inbox.get()) and not self._stopped:
            self._eager, self._began = entry[0], time.perf_counter()
            yield partial(pickle.loads, entry[1])

    def _tell(self, reply: Any) -> None:
        self._gather(reply)
        self._send()

    def _gather(self, reply: Any) -> None:
        data, loans = self._pack(reply)
        with self._sending:
            self._gathered.append((data, loans))
            self._size, self._ended = self._size + len(data) + sum(loan[3] for loan in loans), time.perf_counter()

    def _send(self) -> None:
        with self._sending:
            if self._gathered:
                self._channel.send("replies", self._ended - self._began, self._size, self._gathered)
                self._gathered, self._size, self._began = [], 0, self._ended

    def _send_overdue(self) -> None:
        """The next batch may wait for something that the training loop does only once it has these."""
        with suppress(OSError, ValueError):
            while self._is_gathering.wait():
                time.sleep(2 * _GATHER_SECONDS)
                self._is_gathering.clear()
                self._send()

    def _pack(self, reply: Any) -> tuple[bytes, list[Loan]]:
        try:
            return self._lender.pack(reply, dump_by_name)
        except Exception as error:
            message = f"A batch cannot pass between processes ({type(error).__name__}: {error}). It must be picklable."
            return dump_by_name(Raised(CannotTravel(message))), []

    def _listen(self) -> None:
        """Takes requests in even during a batch, so that the two sides never both wait to write."""
        with suppress(EOFError, OSError):
            while True:
                (released, eager), body = self._channel.receive()
                self._lender.take_back(released)
                self._inbox.put((eager, body))
        self._stopped = True
        self._inbox.put(None)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

"""Reads a node on a thread of its own, and knows which of its elements were handed out."""

import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from feedline.errors import StateError, without_our_frames
from feedline.nodes.base import BaseNode, State
from feedline.runtime.pickling import dump_error, dump_reply
from feedline.runtime.threads import join_threads, start_thread

type Entry = tuple[int, Any]  # an element and its number


@dataclass
class Failure:
    """Stands in for an element, and is raised in its turn. Those around it are not disturbed."""

    error: BaseException
    dump: Callable[[Any], bytes] = dump_reply

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_failure, (dump_error(self.error, self.dump),)


def _load_failure(data: bytes) -> Failure:
    return Failure(pickle.loads(data))


def when_dropped(owner: object, action: Callable[[], object]) -> weakref.finalize[Any, Any]:
    """Only in this process: a forked one has a copy of the owner, but not its threads and workers."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == pid and action())


class ReadAhead:
    """One epoch. Elements are numbered from where it began, and a state says which of them were handed out."""

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, state: State | None) -> None:
        source.reset(state and state["source"])
        self._source, self._every = source, snapshot_frequency
        self._snapshots = deque([(0, state["source"] if state else source.state_dict())])
        self._first_owed: int = state.get("count", 0) if state else 0
        self._given_later = set(state.get("later", ()) if state else ())
        self._skip = (self._first_owed, frozenset(self._given_later))
        self._trouble: BaseException | None = None  # after which the source cannot be read any further
        self._stopped = False

    def start(self) -> None:
        self._thread = start_thread(self._work, "nodes")

    def next(self) -> Any:
        raise NotImplementedError

    def state(self) -> State:
        self._forget_snapshots()
        number, snapshot = self._snapshots[0]
        later = sorted([other - number for other in self._given_later])
        return {"source": snapshot, "count": self._first_owed - number, "later": later}

    def stop(self, seconds: float) -> bool:
        """Whether the thread has left the source."""
        self._stopped = True
        self._wake()
        join_threads([self._thread], seconds)
        return not self._thread.is_alive()

    def _work(self) -> None:
        raise NotImplementedError

    def _wake(self) -> None:
        raise NotImplementedError

    def _settle(self, number: int) -> None:
        later = self._given_later
        later.add(number)
        while self._first_owed in later:
            later.remove(self._first_owed)
            self._first_owed += 1

    def _forget_snapshots(self) -> None:
        snapshots = self._snapshots
        while len(snapshots) > 1 and snapshots[1][0] <= self._first_owed:
            snapshots.popleft()

    def _entries(self) -> Iterator[Entry]:
        (first, later), source, every, number = self._skip, self._source, self._every, 0
        try:
            while not self._stopped:
                try:
                    element = next(source)
                except StopIteration:
                    if number < first:
                        raise StateError(f"The state is {first} elements into a source that has {number}.") from None
                    return
                except Exception as error:
                    if number < first:
                        raise
                    element = Failure(error)
                # A failure may not come again, so no replay is to pass through one.
                if (every and (number + 1) % every == 0) or type(element) is Failure:
                    self._snapshots.append((number + 1, source.state_dict()))
                if number >= first and number not in later:
                    yield number, element
                number += 1
        except GeneratorExit:
            raise
        except BaseException as error:
            self._trouble = error


class Prefetch(ReadAhead):
    """Passes on each element as soon as it is read."""

    def __init__(self, source: BaseNode[Any], snapshot_frequency: int, state: State | None, most: int) -> None:
        super().__init__(source, snapshot_frequency, state)
        self._most = most
        self._ready: SimpleQueue[Entry | None] = SimpleQueue()
        self._freed: SimpleQueue[None] = SimpleQueue()  # a semaphore, several times faster than threading's

    def next(self) -> Any:
        if (entry := self._ready.get()) is None:
            self._ready.put(None)
            raise self._trouble or StopIteration
        self._freed.put(None)
        number, element = entry
        self._settle(number)
        self._forget_snapshots()
        if type(element) is Failure:
            raise without_our_frames(element.error)
        return element

    def _wake(self) -> None:
        self._freed.put(None)

    def _work(self) -> None:
        for count, entry in enumerate(self._entries(), 1):
            self._ready.put(entry)
            if count >= self._most:
                self._freed.get()
        self._ready.put(None)

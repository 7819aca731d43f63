"""Drives a pipeline, on the caller's thread or ahead of it on another."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Protocol

from feedline.runtime.engine import Engine
from feedline.runtime.epochs import Delivery, deliveries
from feedline.runtime.plan import Plan, Point
from feedline.runtime.run import Run
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.values import estimate_bytes

_FEWEST_WAITING = 3
# Small deliveries may pile up, so that the two threads take turns less often.
_MOST_WAITING = 32
_TRIFLING_BYTES = 1 << 20


class Feed(Protocol):
    def start(self) -> None: ...

    def get(self) -> Delivery: ...

    def cancel(self) -> None:
        """Drops what was prefetched, and returns at once."""

    def join(self, seconds: float) -> bool:
        """Whether it has stopped."""


def make_feed(plan: Plan, engine: Engine, start: Point, convert: Callable[[Any], Any] | None) -> Feed:
    # Seeding the global generators is safe only on the caller's own thread, or in another process.
    settings = engine.settings
    run = Run(engine, settings.workers > 0 and not (plan.seeds_globals and settings.method == "thread"))
    source = deliveries(plan, run, start, convert)
    if not run.in_background:
        return _Foreground(run, source)
    return _Background(run, source, max(settings.workers, _FEWEST_WAITING), settings.memory_limit // 4)


class _Foreground:
    def __init__(self, run: Run, source: Generator[Delivery, None, None]) -> None:
        self.get, self.cancel, self._source = source.__next__, run.stop, source

    def start(self) -> None:
        pass

    def join(self, seconds: float) -> bool:
        with suppress(ValueError):  # it is running on another thread, and stops at its next step
            self._source.close()
        return True


class _Background:
    def __init__(self, run: Run, source: Generator[Delivery, None, None], most: int, most_bytes: int) -> None:
        self._run, self._most, self._most_bytes = run, most, most_bytes
        self._waiting: deque[tuple[Delivery | BaseException, int]] = deque()
        self._changed = threading.Condition()
        self._cancelled = False
        self._source: Generator[Delivery, None, None] | None = source
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        if source := self._source:
            self._source = None
            self._threads.append(start_thread(lambda: self._drive(source), "driver"))

    def get(self) -> Delivery:
        if self._source:
            self._run.caller_waits = True
            self.start()
        with self._changed:
            if not self._waiting:
                self._run.watch(lambda seconds: self._changed.wait_for(self._has_news, seconds))
            if self._cancelled:
                raise RuntimeError("The loader was closed or moved while this thread waited for a batch.")
            item, _ = self._waiting.popleft()
            self._changed.notify()
        if isinstance(item, BaseException):
            raise item
        return item

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._waiting.clear()
            self._changed.notify_all()
        self._run.stop()

    def join(self, seconds: float) -> bool:
        join_threads(self._threads, seconds)
        return not any(thread.is_alive() for thread in self._threads) and self._run.readers_rest(seconds)

    def _has_news(self) -> bool:
        return bool(self._waiting) or self._cancelled

    def _has_room(self) -> bool:
        """Whether one more delivery like the last would fit."""
        sizes = [size for _, size in self._waiting]
        after = sum(sizes) + sum(sizes[-1:])
        few = len(sizes) < self._most or (len(sizes) < _MOST_WAITING and after < _TRIFLING_BYTES)
        fits = few and after <= self._most_bytes
        return fits or self._cancelled

    def _drive(self, source: Generator[Delivery, None, None]) -> None:
        try:
            for delivery in source:
                self._put(delivery, estimate_bytes(delivery.batches))
                del delivery
                with self._changed:
                    self._changed.wait_for(self._has_room)
                if self._cancelled:
                    source.close()
        except BaseException as error:
            self._put(error, 0)

    def _put(self, item: Delivery | BaseException, size: int) -> None:
        self._run.caller_waits = False
        with self._changed:
            if not self._cancelled:
                self._waiting.append((item, size))
                self._changed.notify()

"""Drives a pipeline, on the caller's thread or ahead of it on another."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from feedline.runtime.engine import Engine
from feedline.runtime.epochs import Delivery, deliveries
from feedline.runtime.output import Route
from feedline.runtime.plan import Plan, Point
from feedline.runtime.run import Run
from feedline.runtime.threads import join_threads, start_thread
from feedline.stages.values import estimate_bytes

_ON_DEVICE = 2  # batches, besides those that were handed out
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


def make_feed(plan: Plan, engine: Engine, start: Point, route: Route) -> Feed:
    # Seeding the global generators is safe only on the caller's own thread, or in another process.
    settings = engine.settings
    run = Run(engine, settings.workers > 0 and not (plan.seeds_globals and settings.method == "thread"))
    source = deliveries(plan, run, start, route.convert)
    if not run.in_background:
        feed: Feed = _Foreground(run, _sent(source, route) if route.send else source)
        return _Claiming(route.claim, feed) if route.send else feed
    room = partial(_has_room, max(settings.workers, _FEWEST_WAITING), settings.memory_limit // 4)
    host = _Background(run, source, room, "driver")
    if not route.send:
        return host
    # A second thread, so that the host still prefetches as deeply and copying holds up no stage.
    sender = _Background(run, _sent(host.drain(), route), lambda sizes: len(sizes) < _ON_DEVICE, "sender")
    return _Claiming(route.claim, sender, host)


def _has_room(most: int, most_bytes: int, sizes: list[int]) -> bool:
    """Whether one more delivery like the last would fit."""
    after = sum(sizes) + sum(sizes[-1:])
    few = len(sizes) < most or (len(sizes) < _MOST_WAITING and after < _TRIFLING_BYTES)
    return few and after <= most_bytes


def _sent(source: Generator[Delivery], route: Route) -> Generator[Delivery]:
    """One batch to a delivery, each sent to the device only when it is asked for."""
    assert route.send
    try:
        for delivery in source:
            if not delivery.batches:
                yield delivery
            rest = deque(delivery.batches)
            delivery.batches.clear()  # a batch that was sent needs no host memory
            for index in range(len(rest)):
                yield Delivery([route.send(rest.popleft())], partial(_point_after, delivery.point_after, index))
    finally:
        source.close()
        if route.finish:
            route.finish()


def _point_after(point_after: Callable[[int], Point], before: int, count: int) -> Point:
    return point_after(before + count)


class _Claiming:
    """Feeds that each draw on the next, with a last step on the caller's thread."""

    def __init__(self, claim: Callable[[Any], Any] | None, *feeds: Feed) -> None:
        self._claim, self._feeds = claim, feeds

    def start(self) -> None:
        self._feeds[0].start()

    def get(self) -> Delivery:
        delivery = self._feeds[0].get()
        return replace(delivery, batches=list(map(self._claim, delivery.batches))) if self._claim else delivery

    def cancel(self) -> None:
        for feed in self._feeds:
            feed.cancel()

    def join(self, seconds: float) -> bool:
        return all(feed.join(seconds) for feed in self._feeds)


class _Foreground:
    def __init__(self, run: Run, source: Generator[Delivery]) -> None:
        self.get, self.cancel, self._source = source.__next__, run.stop, source

    def start(self) -> None:
        pass

    def join(self, seconds: float) -> bool:
        with suppress(ValueError):  # it is running on another thread, and stops at its next step
            self._source.close()
        return True


class _Background:
    def __init__(self, run: Run, source: Generator[Delivery], has_room: Callable[[list[int]], bool], name: str) -> None:
        self._run, self._has_room, self._name = run, has_room, name
        self._waiting: deque[tuple[Delivery | BaseException, int]] = deque()
        self._changed = threading.Condition()
        self._cancelled = False
        self._source: Generator[Delivery] | None = source
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        if source := self._source:
            self._source = None
            self._threads.append(start_thread(lambda: self._drive(source), self._name))

    def get(self) -> Delivery:
        if self._source:
            self._run.caller_waits = True
            self.start()
        return self._take(self._run.watch)

    def drain(self) -> Generator[Delivery]:
        """For another feed. There is no timeout here: time counts only while the user waits."""
        self.start()
        while True:
            yield self._take(lambda wait: wait(None))

    def _take(self, watch: Callable[[Callable[[float | None], object]], object]) -> Delivery:
        with self._changed:
            if not self._waiting:
                watch(lambda seconds: self._changed.wait_for(self._has_news, seconds))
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

    def _may_go_on(self) -> bool:
        return self._has_room([size for _, size in self._waiting]) or self._cancelled

    def _drive(self, source: Generator[Delivery]) -> None:
        try:
            for delivery in source:
                self._put(delivery, estimate_bytes(delivery.batches))
                del delivery
                with self._changed:
                    self._changed.wait_for(self._may_go_on)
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

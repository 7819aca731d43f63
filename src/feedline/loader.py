"""Runs a dataset in the background, epoch after epoch, and saves and restores its place."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any, Literal, Self, get_args

from feedline.arguments import byte_count, one_of, whole_number
from feedline.dataset import Dataset, require_dataset
from feedline.errors import without_our_frames
from feedline.order.seeds import Scope
from feedline.runtime.engine import Engine, Method, Settings, default_workers
from feedline.runtime.feed import Feed, make_feed
from feedline.runtime.output import Output, check_output, route_for
from feedline.runtime.plan import Point, plan_for

_GRACE_SECONDS = 1.0


@dataclass
class _Running:
    """Threads and processes. None of them refers to the loader, so dropping the loader ends them."""

    engine: Engine
    feed: Feed | None = None
    pid: int = field(default_factory=os.getpid)

    def close(self) -> None:
        if self.pid != os.getpid():  # a forked child must leave its parent's workers alone
            return
        if self.feed:
            self.feed.cancel()
        self.engine.close()
        if self.feed:
            self.feed.join(_GRACE_SECONDS)


@dataclass
class _Hand:
    """The batches being handed out. The iterator's place gives the position, so a batch costs no bookkeeping."""

    batches: list[Any]
    point_after: Callable[[int], Point]
    before: Point

    def __post_init__(self) -> None:
        self.rest, self.size = iter(self.batches), len(self.batches)

    def point(self) -> Point:
        given = self.size - length_hint(self.rest)
        return self.point_after(given) if given else self.before


def _empty_hand(point: Point) -> _Hand:
    return _Hand([], lambda k: point, point)


class Loader[T]:
    """Each pass is the next epoch. What it yields never depends on `workers` or `method`.

    >>> loader = Loader(fl.range(4).batch(2))
    >>> next(iter(loader))
    array([0, 1])
    >>> resumed = Loader(fl.range(4).batch(2), workers=0)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [array([2, 3])]

    Args:
        workers: How many threads or processes. 0 runs everything in the calling thread.
        method: "thread", "process", or "ray" for a Ray cluster; "auto" measures each run of stages and chooses
            between the first two.
        memory_limit: For batches under way and waiting. Those that you hold do not count.
        output: "torch" turns arrays into tensors over the same memory; "jax" turns them into JAX arrays.
        device: Where they go, two batches ahead. For JAX a device, a sharding, or a tree of those like the batch.
        timeout: Seconds without progress before a TimeoutError; None waits for ever.
        worker_init: Called in each worker, with its number, before its first task.
    """

    def __init__(
        self,
        dataset: Dataset[T],
        workers: int | Literal["auto"] = "auto",
        method: Method = "auto",
        memory_limit: int | str = "2GB",
        output: Output = "numpy",
        device: Any = None,
        timeout: float | None = 600,
        worker_init: Callable[[int], object] | None = None,
    ) -> None:
        one_of("method", method, get_args(Method.__value__))
        one_of("output", output, get_args(Output.__value__))
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout!r}.")
        if worker_init is not None and not callable(worker_init):
            raise TypeError(f"worker_init must be a function of the worker's number, not {worker_init!r}.")
        self.dataset = require_dataset(dataset)
        check_output(output, device, dataset.stage)
        self._plan = plan_for(dataset.stage)
        self._settings = Settings(
            default_workers(method) if workers == "auto" else whole_number("workers", workers, 0),
            method,
            byte_count("memory_limit", memory_limit),
            timeout and min(timeout, 1e8),  # the most that locks will wait, even on Windows
            worker_init,
        )
        self._output, self._device = output, device
        self._hand = _empty_hand(Point(0))
        self._running: _Running | None = None
        self._pass: Callable[[], _Pass[T] | None] = _no_pass
        self._restored_epoch = 0
        self._goes_on = False  # the next pass continues from the position
        self._epoch_is_chosen = False

    def __iter__(self) -> Iterator[T]:
        return _Pass(self)

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        return self.dataset.known_length()

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the position is in."""
        return self._hand.point().epoch

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass `epoch`. A restored position in it is kept; epochs below that are ignored."""
        if whole_number("epoch", epoch, 0) < self._restored_epoch:
            return
        if epoch != self.epoch:
            self._move(Point(int(epoch)))
        self._epoch_is_chosen = True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as a small dict that JSON can hold."""
        return self._plan.dump(self._hand.point())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next batch the one that followed `state`. Raises StateError if it is another pipeline's."""
        point = self._plan.load(state)
        self._go_on_from(point)
        self._restored_epoch = point.epoch

    @property
    def next_index(self) -> int:
        """How many batches of this epoch come before the position."""
        point = self._hand.point()
        return self._plan.stage.count(point.position) if point.begun else 0

    def seek(self, index: int) -> None:
        """Makes the next batch number `index` of this epoch, and reads nothing before it."""
        stage, epoch = self._plan.stage, self.epoch
        if not stage.indexed:
            raise TypeError("A stream has no indices to seek to. Use state_dict and load_state_dict.")
        if (index := whole_number("index", index, 0)) > (index if stage.length is None else stage.length):
            raise IndexError(f"Cannot seek to {index} in an epoch of {stage.length}.")
        if index and index == stage.length:
            self._go_on_from(Point(epoch + 1))
        else:
            self._go_on_from(Point(epoch, stage.locate(index, Scope(epoch)) if index else None))

    def start_prefetch(self) -> None:
        """Starts on the next batches now, say while the model is being built."""
        self._feed().start()

    def close(self) -> None:
        """Ends all threads and processes. The position stays, and another pass would start new ones."""
        self._put_down(self._hand.point())
        if self._running:
            self._running = None
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        idle = {"_hand": self._hand.point(), "_running": None, "_finalizer": None, "_pass": _no_pass}
        return {**vars(self), **idle}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _hand=_empty_hand(state["_hand"]))

    def _feed(self) -> Feed:
        if self._running is None or self._running.pid != os.getpid():
            running = _Running(Engine(self._settings, self._plan.ops))
            self._finalizer, self._running = weakref.finalize(self, running.close), running
        if self._running.feed is None:
            self._put_down(point := self._hand.point())
            route = route_for(self._output, self._device)
            self._running.feed = make_feed(self._plan, self._running.engine, point, route)
        return self._running.feed

    def _put_down(self, point: Point) -> None:
        old, self._hand = self._hand, _empty_hand(point)
        old.batches.clear()  # passes that hold its iterator come back for more

    def _move(self, point: Point) -> None:
        self._put_down(point)
        self._goes_on = self._epoch_is_chosen = False
        self._stop_feed()

    def _go_on_from(self, point: Point) -> None:
        self._move(point)
        self._goes_on = True
        if current := self._pass():
            current.epoch = point.epoch

    def _stop_feed(self) -> None:
        running = self._running
        if running and running.pid == os.getpid() and (feed := running.feed):
            running.feed = None
            feed.cancel()
            # Never two drivers at once: a user's source or function may not be thread-safe.
            if not feed.join(self._settings.timeout or 1e8):
                raise TimeoutError("The pipeline is stuck in a source or a function, and cannot be started again.")

    def _begin(self, new: _Pass[T]) -> None:
        point = self._hand.point()
        if not self._plan.stage.endless:
            if old := self._pass():
                old.over, old.superseded = old.over or old.epoch != point.epoch, True
            if point.begun and not self._goes_on:
                self._move(Point(point.epoch) if self._epoch_is_chosen else self._plan.next_epoch(point))
        new.epoch, self._pass = self.epoch, weakref.ref(new)

    def _next(self, current: _Pass[T]) -> Iterator[T] | None:
        """The iterator with this pass's next batch, or None at the end of its epoch."""
        if current.epoch is None:
            self._begin(current)
        elif current.superseded and not current.over:
            raise RuntimeError("A newer pass over this loader has begun. For two at once, make two loaders.")
        while not current.over and not length_hint(self._hand.rest):
            point = self._hand.point()
            if point.epoch != current.epoch and not self._plan.stage.endless:
                current.over = True
                break
            restored = self._goes_on and point.begun
            self._receive(point)
            if restored and self._plan.iterates and not self._hand.size:  # it was saved at the very end
                current.epoch = self.epoch
        return None if current.over else self._hand.rest

    def _receive(self, point: Point) -> None:
        try:
            delivery = self._feed().get()
            after = point if delivery.batches else delivery.point_after(0)
            self._hand = _Hand(delivery.batches, delivery.point_after, after)
        except BaseException:
            self.close()
            raise
        self._goes_on = self._epoch_is_chosen = False
        if self._plan.iterates and not delivery.batches:
            self._stop_feed()


def _no_pass() -> None:
    return None


class _Pass[T]:
    def __init__(self, loader: Loader[T]) -> None:
        self._loader = loader
        self._rest: Iterator[T] = iter(())
        self.epoch: int | None = None  # fixed at the first `next`
        self.over = self.superseded = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        for batch in self._rest:
            return batch
        try:
            rest = self._loader._next(self)
        except BaseException as error:
            without_our_frames(error)
            raise
        if rest is None:
            raise StopIteration
        self._rest = rest
        return next(rest)

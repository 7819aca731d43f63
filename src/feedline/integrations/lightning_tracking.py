"""A loader as Lightning's fit loop sees it, which knows which of its batches have been trained on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.integrations.loaders import is_endless
from feedline.loader import Loader

_END: Any = object()


class Place(NamedTuple):
    state: dict[str, Any]
    is_pass_over: bool  # then the state is the next epoch's start, which this pass must not run into


class _Fetched(NamedTuple):
    before: Place
    batch: Any


class Tracked:
    """Lightning reads ahead, and calls `iter` more often than it begins an epoch. Here neither loses a batch."""

    def __init__(self, loader: Any, loop: Any) -> None:
        self.loader, self._loop = loader, loop
        self._is_endless = is_endless(loader)
        self._is_restored = self._is_used = self._is_pass_over = self._has_stopped = False
        self._handed: list[_Fetched] = []
        self._returned: list[_Fetched] = []
        self._pass: Iterator[Any] | None = None
        self._steps: int = loop.epoch_loop.batch_progress.total.processed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        untrained = self._untrained()
        if self._has_stopped:  # among several loaders this can be mid-epoch, with a batch still to be trained on
            self._forget_pass()
        elif self._is_used and not self._is_endless:
            self._start_over()
        else:
            self._returned, self._handed = untrained + self._returned, []
        return self

    def place(self, is_epoch_over: bool = False) -> Place:
        """Where the first batch lies that has not been trained on."""
        waiting = self._untrained() + self._returned
        is_dropped = is_epoch_over and self._is_used and not self._is_endless
        return waiting[0].before if waiting and not is_dropped else self._now()

    def restore(self, place: Place, is_epoch_over: bool) -> None:
        self._start_over()
        self._is_restored = True
        self.loader.load_state_dict(place.state)
        if not is_epoch_over:
            self._is_pass_over = place.is_pass_over
        elif isinstance(self.loader, Loader):
            self.loader._goes_on = False  # the next pass is a whole epoch, as if nothing had been loaded
        else:
            self.loader.abandon_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self.place().state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning's own copy, which is rank 0's. It serves for checkpoints that were saved without the callback."""
        if not self._is_restored:
            self.loader.load_state_dict(state)

    def release(self) -> None:
        """Ends the workers. The place stays, for a checkpoint after `fit`."""
        self._is_used |= self._pass is not None
        self._pass = None
        if isinstance(self.loader, Loader):
            self.loader.close()
        else:
            self.loader._iterator = None

    def _start_over(self) -> None:
        self._handed, self._returned = [], []
        self._steps = self._loop.epoch_loop.batch_progress.total.processed
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._pass = None
        self._is_used = self._is_pass_over = self._has_stopped = False

    def _now(self) -> Place:
        return Place(self.loader.state_dict(), self._is_pass_over)

    def _untrained(self) -> list[_Fetched]:
        steps = self._loop.epoch_loop.batch_progress.total.processed
        if steps > self._steps and self._handed:
            # A training_step that takes the iterator has used all that it fetched, however many.
            one_each = hasattr(self._loop._data_fetcher, "batches") or self._loop._data_fetcher is None
            del self._handed[: steps - self._steps if one_each else None]
            self._is_used = True
        self._steps = steps
        return self._handed

    def __next__(self) -> Any:
        self._untrained()
        fetched = self._returned.pop(0) if self._returned else self._fetch()
        if fetched.batch is _END:
            self._is_pass_over = self._has_stopped = True
            raise StopIteration
        self._handed.append(fetched)
        return fetched.batch

    def _fetch(self) -> _Fetched:
        before = self._now()
        if self._is_pass_over and self._pass is None:
            return _Fetched(before, _END)
        if self._pass is None:
            self._pass = iter(self.loader)
        batch = next(self._pass, _END)
        epoch = getattr(self._pass, "epoch", None)
        self._is_pass_over = not self._is_endless and epoch is not None and self.loader.epoch > epoch
        return _Fetched(before, batch)

"""Either loader under accelerate: on its device, in its gradient accumulation, and in its checkpoints."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from feedline.errors import StateError
from feedline.extras import require
from feedline.integrations.loaders import is_endless, is_loader, length_of
from feedline.loader import Loader
from feedline.runtime.merging import merge_states
from feedline.stages.iterate import Iterate
from feedline.stages.shard import Shard

accelerate = require("accelerate", "accelerate")
torch = require("torch", "torch")

from feedline.integrations.distributed import cpu_group, data_parallel  # noqa: E402

_log = logging.getLogger("feedline")
_END: Any = object()


def prepare(accelerator: Any, *objects: Any, check_sharding: bool = True) -> Any:
    """As `accelerator.prepare`, but feedline's loaders are kept, and `save_state` and `load_state` include them.

    >>> model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    """
    others = [thing for thing in objects if not is_loader(thing)]
    prepared = accelerator.prepare(*others) if others else ()
    rest = iter([prepared] if len(others) == 1 else prepared)
    results = [_register(accelerator, thing, check_sharding) if is_loader(thing) else next(rest) for thing in objects]
    return results[0] if len(results) == 1 else tuple(results)


def _register(accelerator: Any, loader: Any, check_sharding: bool) -> PreparedLoader:
    if check_sharding and accelerator.num_processes > 1:
        require_sharding(loader)
    prepared = PreparedLoader(loader, accelerator)
    number = accelerator._feedline_loaders = getattr(accelerator, "_feedline_loaders", -1) + 1
    # Not register_for_checkpointing, which keeps rank 0's state alone.
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: prepared.save(folder, number))
    accelerator.register_load_state_pre_hook(lambda models, folder: prepared.load(folder, number))
    return prepared


def require_sharding(loader: Any) -> None:
    """accelerate shards the loaders that it builds, so its users may not expect to."""
    dataset, samplers = loader.dataset, (torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler)
    if isinstance(loader, Loader):
        is_whole = not any(isinstance(s, Shard) or (isinstance(s, Iterate) and s.share) for s in dataset.stage.walk())
        remedy = "Add .shard(rank, world_size, remainder=...) before batch"
    elif isinstance(dataset, torch.utils.data.IterableDataset):
        is_whole = getattr(dataset, "_distributed", True) is None
        remedy = "Use datasets.distributed.split_dataset_by_node"
    else:
        is_whole = isinstance(getattr(loader.batch_sampler or loader, "sampler", None), samplers)
        remedy = "Give the loader a DistributedSampler"
    if is_whole:
        raise ValueError(f"Every rank would read the same samples. {remedy}, or pass check_sharding=False.")


class PreparedLoader:
    """Each pass is the next epoch, ends on all ranks at the same step, and syncs gradients on its last batch."""

    remainder = -1  # so `gather_for_metrics` cuts nothing off

    def __init__(self, loader: Any, accelerator: Any) -> None:
        self.loader, self.end_of_dataloader = loader, False
        self._gradients = accelerator.gradient_state
        send = partial(
            accelerate.utils.send_to_device, device=accelerator.device, non_blocking=accelerator.non_blocking
        )
        self._place: Callable[[Any], Any] = send if accelerator.device_placement else lambda batch: batch
        self._length = length_of(loader)
        # A loader that knows its length, or has no end, tells by its epoch whether a batch was the last.
        if isinstance(loader, Loader):
            self._looks_ahead = self._length is None and not loader.dataset.stage.endless
        else:
            self._looks_ahead = self._length is None or isinstance(loader.dataset, torch.utils.data.IterableDataset)
        if self._length is not None:
            self._length = _least(self._length)
        self._before_look: tuple[int, dict[str, Any]] | None = None  # the epoch and state, while a batch is held
        self._is_begun = False

    def __len__(self) -> int:
        """Batches in a whole epoch, on the rank that has fewest."""
        return len(self.loader) if self._length is None else self._length

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        return self._before_look[0] if self._before_look else int(self.loader.epoch)

    def __iter__(self) -> Iterator[Any]:
        batches = self._begin()
        self._gradients._add_dataloader(self)
        try:
            batch = next(batches, _END)
            epoch = batches.epoch
            left = _least(batch is not _END)
            while left:
                self._is_begun, ahead = True, _END
                if self._looks_ahead:
                    self._before_look = epoch, self.loader.state_dict()
                    has_more = (ahead := next(batches, _END)) is not _END
                else:
                    has_more = self.loader.epoch == epoch or is_endless(self.loader)
                if not (left := _least(has_more)):
                    self._finish(epoch, has_more)
                yield self._place(batch)
                if left and (batch := ahead if self._looks_ahead else next(batches, _END)) is _END:
                    raise RuntimeError("The loader ended before its length. Correct the sampler's __len__, or drop it.")
            if not self.end_of_dataloader:
                self._finish(epoch, batch is not _END)
        finally:
            self._gradients._remove_dataloader(self)

    def _begin(self) -> Any:
        loader = self.loader
        if not isinstance(loader, Loader):
            if self._is_begun:  # the last pass was left early
                loader.abandon_epoch()
            batch_sampler = loader.batch_sampler
            for part in loader.dataset, loader.sampler, batch_sampler, getattr(batch_sampler, "sampler", None):
                if set_epoch := getattr(part, "set_epoch", None):
                    set_epoch(loader.epoch)
        self.end_of_dataloader, self._before_look, self._is_begun = False, None, False
        return iter(loader)

    def _finish(self, epoch: int, has_more: bool) -> None:
        """Moves to the next epoch's start, so that a state taken on the last batch is there on every rank."""
        self.end_of_dataloader, self._before_look, self._is_begun = True, None, False
        if has_more:
            _log.warning("Another rank has run out, so rank %d drops the rest of its epoch.", data_parallel()[0])
            if isinstance(self.loader, Loader):
                self.loader.set_epoch(epoch + 1)
            else:
                self.loader.abandon_epoch()

    def state_dict(self) -> dict[str, Any]:
        """This rank's place after the last batch that was handed out."""
        return dict(self._before_look[1] if self._before_look else self.loader.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._before_look, self._is_begun = None, False

    def save(self, folder: str | os.PathLike[str], number: int = 0) -> None:
        """A file for each rank. It needs no collective, since many programs save on the main process alone."""
        rank, size = data_parallel()
        for path in Path(folder).glob(f"feedline_{number}_rank_*.pt"):
            if not path.stem.endswith(f"_of_{size}"):  # from another run into this folder
                path.unlink(missing_ok=True)
        torch.save(self.state_dict(), Path(folder, f"feedline_{number}_rank_{rank}_of_{size}.pt"))

    def load(self, folder: str | os.PathLike[str], number: int = 0) -> None:
        """From this rank's file, or under another world size from all."""
        rank, size = data_parallel()
        own = Path(folder, f"feedline_{number}_rank_{rank}_of_{size}.pt")
        paths = [own] if own.exists() else sorted(Path(folder).glob(f"feedline_{number}_rank_*.pt"))
        if not paths:
            raise StateError(
                f"{folder} holds no state of this loader. To start the data anew, call prepare after load_state, "
                "or give the Trainer ignore_data_skip=True."
            )
        # Safe by default; a state with objects of your own needs torch.serialization.add_safe_globals.
        states = [torch.load(path, weights_only=True) for path in paths]
        self.load_state_dict(states[0] if len(states) == 1 else merge_states(states))


def _least(number: int) -> int:
    """Over all ranks."""
    if data_parallel()[1] == 1:
        return number
    least = torch.tensor(int(number))
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, cpu_group())
    return int(least)

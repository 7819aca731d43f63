"""Stops all ranks together when the first one runs out of batches."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from feedline.integrations.distributed import cpu_group, data_parallel
from feedline.loader import Loader
from feedline.torch.loader import DataLoader
from feedline.torch.reader import END

_log = logging.getLogger("feedline")


def full_sync[T](loader: Iterable[T], group: Any = None) -> Iterator[T]:
    """One pass over `loader` that ends on all ranks at the same step. Each then stands at its next epoch's start.

    Every step is one small collective in the calling thread: on `group`, which must take CPU tensors, or else
    on a gloo group of all ranks.

    >>> for batch in full_sync(loader):
    ...     train_step(batch)
    """
    if data_parallel()[1] == 1:
        yield from loader
        return
    group = group or cpu_group()
    batches, steps = iter(loader), 0
    while True:
        batch = next(batches, END)
        epoch = getattr(batches, "epoch", 0)
        news = torch.tensor([batch is END, epoch, -epoch])
        dist.all_reduce(news, dist.ReduceOp.MAX, group)
        one_has_ended, latest, minus_earliest = news.tolist()
        # Saved after the last common batch, the rank that ran out resumes in the next epoch. The others follow it.
        if steps == 0 and latest + minus_earliest == 1:
            if epoch < latest:
                _drop_tail(loader, batches, batch)
                batch = next(batches := iter(loader), END)
            news = torch.tensor([batch is END])
            dist.all_reduce(news, dist.ReduceOp.MAX, group)
            one_has_ended = news.item()
        if one_has_ended:
            return _drop_tail(loader, batches, batch)
        steps += 1
        yield batch


def _drop_tail(loader: Any, batches: Any, batch: Any) -> None:
    if batch is END:
        return
    _log.warning("full_sync: another rank has run out, so rank %d drops the rest of its epoch.", dist.get_rank())
    if isinstance(loader, Loader):
        loader.set_epoch(batches.epoch + 1)
    elif isinstance(loader, DataLoader):
        loader.abandon_epoch()

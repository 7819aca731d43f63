"""Begins and resumes a DataLoader's passes, drawing their seeds just as torch does."""

import logging
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.errors import StateError
from feedline.integrations.distributed import cpu_group, data_parallel
from feedline.order.seeds import digest
from feedline.runtime import host
from feedline.runtime.arena import Arena
from feedline.runtime.pinned import SPARE_BYTES
from feedline.torch.collate import quicker
from feedline.torch.crew import Crew
from feedline.torch.fetching import Copies, Job, Mark, Snapshot, seed_pipes, with_own
from feedline.torch.inline import InlinePass
from feedline.torch.order import History, Order, for_another_rank, order_for
from feedline.torch.passes import GatheringPass, WorkersPass
from feedline.torch.reader import parts_of
from feedline.torch.sampler import draw_seed
from feedline.torch.state import Position, Saved
from feedline.torch.worker import Setup

_log = logging.getLogger("feedline")


@dataclass
class Epoch:
    """The loader keeps its last one, for the state. It refers to neither the loader nor its iterator."""

    number: int
    history: History
    base_seed: int
    pipe_seed: int | None
    batches: InlinePass | WorkersPass
    is_abandoned: bool = False

    @property
    def crew(self) -> Crew | None:
        return self.batches.crew if isinstance(self.batches, WorkersPass) else None

    @property
    def is_over(self) -> bool:
        return self.is_abandoned or self.batches.is_spent()

    def position(self) -> Position:
        order, workers = self.batches.order, len(self.crew.lanes) if self.crew else 0
        seeds, bookmark = (self.base_seed, self.pipe_seed), order.bookmark() if order else None
        return Position(self.number, self.history, *seeds, workers, self.is_abandoned, bookmark, self.batches.copies())


def begin(loader: Any, last: Epoch | None, crew: Crew | None) -> Epoch:
    """`crew` holds persistent workers, which keep their seeds."""
    order = _order(loader)
    if crew:
        crew.drain()
    pipe_seed = _pipe_seed(loader)
    if order:
        order.reader.may_be_spent = bool(last and last.batches.order and last.batches.order.reader.may_be_spent)
        order.open()
    if crew:
        base_seed = crew.setup.base_seed
        crew.renew(pipe_seed)
    else:
        base_seed = draw_seed(loader.generator)
        if loader.num_workers:  # torch takes these two steps twice
            order.open() if order else _pipe_seed(loader)
    batches = _pass(loader, order, base_seed, pipe_seed, crew, [Mark()] * loader.num_workers)
    batches.begin(bool(last and last.batches.may_be_spent))
    if last is None:
        return Epoch(0, History(), base_seed, pipe_seed, batches)
    drawn = last.batches.order.drawn if last.batches.order else 0
    history = History(last.history.passes + 1, max(last.history.longest, drawn))
    return Epoch(last.number + bool(last.batches.delivered or last.is_over), history, base_seed, pipe_seed, batches)


def resume(loader: Any, saved: Saved) -> Epoch:
    position, order = saved.position, _order(loader)
    assert position
    copies, base_seed, bookmark = position.copies, position.base_seed, position.bookmark
    if order and bookmark:
        is_foreign = saved.rank != data_parallel()[0]
        order.resume(for_another_rank(bookmark) if is_foreign else bookmark, position.history)
        if is_foreign or position.workers != loader.num_workers:  # new draws, not those of the epoch's start again
            base_seed = digest(base_seed, bookmark.drawn, data_parallel()[0]) >> 2
            copies = _spread(copies, max(loader.num_workers, 1))
    if position.is_abandoned:
        copies = replace(copies, marks=[replace(mark, ended=True) for mark in copies.marks])
    elif not order and any(not (mark.snapshot.own or mark.ended) and mark.count for mark in copies.marks):
        _warn_of_replay(loader)
    seed_pipes(loader.dataset, position.pipe_seed)
    marks = [with_own(mark, pickle.dumps) for mark in copies.marks] if loader.num_workers else []
    batches = _pass(loader, order, base_seed, position.pipe_seed, None, marks)
    if isinstance(batches, InlinePass) or not position.is_abandoned:
        batches.resume(copies)
    return Epoch(position.epoch, position.history, base_seed, position.pipe_seed, batches, position.is_abandoned)


def check_rank(loader: Any, saved: Saved) -> None:
    """Trainers often save rank 0's state alone. That serves the others if a sampler deals out the indices."""
    (rank, size), position = data_parallel(), saved.position
    if position and not position.bookmark and position.epoch == saved.epoch and saved.world_size != size:
        raise StateError(
            f"The state is from within an epoch at a world size of {saved.world_size}, which is now {size}. "
            "An iterable dataset would lose or repeat samples. Keep the world size, or resume from an epoch's end."
        )
    if rank == saved.rank or position is None:
        return
    is_dealt = position.bookmark and any(hasattr(part, "set_epoch") for part in parts_of(loader._index_sampler))
    if not is_dealt or any(mark.snapshot.own for mark in position.copies.marks):
        raise StateError(
            f"The state is rank {saved.rank}'s, and this is rank {rank}. Each rank must load its own: "
            "save what feedline.torch.gather_state(loader) gives. Under Fabric, save EveryRank(loader)."
        )


def _spread(copies: Copies, count: int) -> Copies:
    owns = [mark.snapshot.own for mark in copies.marks]
    return Copies([Mark(snapshot=Snapshot(own=owns[number % len(owns)])) for number in range(count)])


def _warn_of_replay(loader: Any) -> None:
    if not vars(loader).get("_has_warned"):
        loader._has_warned = True
        _log.warning(
            "Resuming a DataLoader by replaying its dataset, which must give the same samples as before. "
            "To resume at once, give the dataset state_dict() and load_state_dict()."
        )


def _order(loader: Any) -> Order | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    return order_for(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def _pipe_seed(loader: Any) -> int | None:
    """DataPipes shuffle alike on all ranks, and then each takes its share."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    seed = torch.tensor(draw_seed(loader.generator))
    if data_parallel()[1] > 1:
        dist.broadcast(seed, 0, group=cpu_group())
    seed_pipes(loader.dataset, int(seed))
    return int(seed)


def _unchanged(samples: Any) -> Any:
    return samples


def _pass(
    loader: Any, order: Order | None, base_seed: int, pipe_seed: int | None, crew: Crew | None, marks: list[Mark]
) -> InlinePass | WorkersPass:
    is_batched, is_planned = loader.batch_sampler is not None, bool(order and order.is_planned)
    job = Job(loader.dataset, loader.collate_fn, is_batched, loader.batch_size, loader.drop_last, is_planned)
    rank, world_size = data_parallel()
    arena, pin = Arena(SPARE_BYTES), _pinner(loader)
    if not loader.num_workers:
        if isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(loader.dataset, world_size, rank)
        return InlinePass(job, order, arena, pin)
    gathers = loader.batch_outside_worker and is_batched
    if crew is None:
        their_job = replace(job, collate_fn=_unchanged, batch_size=None, drop_last=False) if gathers else job
        options = loader.worker_init_fn, loader.snapshot_every_n_steps, loader.parallelism_mode == "thread"
        setup = Setup(their_job, loader.num_workers, base_seed, *options, world_size, rank)
        context = loader.multiprocessing_context or torch.multiprocessing.get_context(host.start_method())
        crew = Crew(setup, marks, context, loader.timeout, None if gathers else pin)
        crew.pipe_seed, crew.is_persistent = pipe_seed, loader.persistent_workers
    # Persistent workers carry what they have read ahead into the next epoch, so there it must be torch's amount.
    may_deepen = (
        loader.prefetch_factor == loader._default_prefetch
        and not loader.persistent_workers
        and (is_planned or not order)
    )
    depth = loader.prefetch_factor or 2
    if not gathers:
        return WorkersPass(crew, order, depth, may_deepen, loader.in_order)
    job = replace(job, collate_fn=quicker(job.collate_fn, arena.empty))
    return GatheringPass(crew, order, depth, may_deepen, loader.in_order, job, pin)


def _pinner(loader: Any) -> Callable[[Any], Any] | None:
    if not loader.pin_memory:
        return None
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        warnings.warn("pin_memory=True has no effect, since there is no accelerator that uses it.", stacklevel=6)
        return None
    return partial(_pinned, torch.accelerator.current_device_index())


def _pinned(device: int, batch: Any) -> Any:
    torch.accelerator.set_device_index(device)  # a new thread would use the first
    return pin_memory(batch)  # type: ignore[no-untyped-call]

"""Where a stage may stand, and what its place means for its seed."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from feedline.arguments import one_of, whole_number
from feedline.order.permutation import LONGEST
from feedline.order.seeds import Seed, digest
from feedline.stages.batch import Batch
from feedline.stages.bucket import Bucket
from feedline.stages.cache import Cache, DiskStore, MemoryStore
from feedline.stages.custom import WindowStage
from feedline.stages.lanes import Lanes
from feedline.stages.map import Call, Map
from feedline.stages.recipes import recipe_digest
from feedline.stages.shard import Remainder, Shard
from feedline.stages.stage import Stage, chain
from feedline.storage.blobs import Blobs


def seed_for(parent: Stage, name: str, kind: Any, seed: int, *salt: int) -> Seed:
    """Salted with the stage's kind and how many of that kind precede it, so that no two share draws."""
    seed = whole_number("seed", seed)
    before = sum(isinstance(step, kind) and step.seed is not None for step in chain(parent))
    return Seed(seed, digest(name, before, seed, *salt))


def before_shard(stage: Stage, add: Callable[[Stage], Stage]) -> Stage:
    """Chunks are lazy, so a stage that follows a shard can stand before it, and see every rank's indices."""
    return replace(stage, parent=before_shard(stage.parent, add)) if isinstance(stage, Shard) else add(stage)


def mapped(stage: Stage, op: Call, seed: int | None) -> Stage:
    def add(parent: Stage) -> Stage:
        # After a shard and a batch, ranks hold different elements at one place, and must not draw alike.
        ranks = [step.rank for step in parent.walk() if isinstance(step, Shard) and step.world_size > 1]
        return Map(parent, op, None if seed is None else seed_for(parent, "map", Map, seed, *ranks[:1]))

    return before_shard(stage, add)


def sharded(stage: Stage, rank: int, world_size: int, remainder: Remainder | None) -> Stage:
    world_size = whole_number("world_size", world_size, 1)
    if (rank := whole_number("rank", rank, 0)) >= world_size:
        raise ValueError(f"rank must be below world_size, and {rank} is not below {world_size}.")
    if remainder is not None or (world_size > 1 and not stage.endless):
        one_of("On finite data, remainder", remainder, get_args(Remainder.__value__))
    base = next(step for step in chain(stage) if not isinstance(step, Map))
    if remainder == "pad" and isinstance(base, (Batch, Bucket)):
        raise ValueError('remainder="pad" would repeat whole batches unmarked. Put shard before batch, or say "drop".')
    if (stage.length or 0) > LONGEST:
        raise ValueError(f"shard takes at most 2**62 elements, not {stage.length}. Use take first.")
    if not isinstance(base, Lanes):
        return Shard(unpadded(stage, "shard"), rank, world_size, remainder)
    if base.lanes % world_size:
        raise ValueError(
            f"{base.lanes} lanes cannot be dealt evenly to {world_size} ranks. "
            "Choose a number of lanes that every world size you will use divides."
        )
    if not base.endless and world_size > 1 and remainder != "uneven":
        raise ValueError(
            'A rank cannot know when other ranks\' lanes end. repeat() the data, or say remainder="uneven".'
        )
    return Shard(_on_rank(stage, rank, world_size), rank, world_size, "uneven" if remainder else None, dealt=True)


def _on_rank(stage: Any, rank: int, world_size: int) -> Stage:
    if isinstance(stage, Lanes):
        return replace(stage, rank=rank, world_size=world_size)
    moved: Stage = replace(stage, parent=_on_rank(stage.parent, rank, world_size))
    return moved


def cached(stage: Stage, folder: str | os.PathLike[str] | None) -> Stage:
    steps = list(unpadded(stage, "cache").walk())
    if stage.reshuffles or any(
        isinstance(step, WindowStage) or (isinstance(step, Map) and step.seed) for step in steps
    ):
        raise ValueError("cache would freeze the first epoch's order and draws. Put it before every random stage.")
    if stage.endless:
        raise ValueError("A cache of endless data would grow for ever. Put cache before repeat.")
    if folder is None:
        return Cache(stage, MemoryStore())
    path = os.path.join(os.path.abspath(os.path.expanduser(folder)), f"{recipe_digest(steps[::-1])}.sqlite")
    return Cache(stage, DiskStore(Blobs(path)))


def unpadded(stage: Stage, method: str) -> Stage:
    if isinstance(stage, Shard) and stage.remainder == "pad" and not stage.endless:
        raise ValueError(
            f'{method} would hide what shard(remainder="pad") added. Put it before shard, or after shard and batch.'
        )
    return stage


def stable(stage: Stage, what: str) -> Stage:
    """For taking a part, which must have the same members in every epoch."""
    if stage.reshuffles and not stage.endless:
        raise ValueError(
            f"{what} on a shuffled dataset would pick other members in each epoch, and leak between parts. "
            "Use split for training and validation parts, shard for ranks, or do it before the shuffle."
        )
    return unpadded(stage, what)


def free_to_vary(stage: Stage, method: str) -> Stage:
    """For a stage after which nobody knows the length."""
    for step in chain(stage):
        if step.endless:
            break
        if isinstance(step, Shard) and step.world_size > 1 and step.remainder != "uneven":
            raise ValueError(
                f"With {method} after shard, ranks end at different steps whatever the remainder. "
                f'Put {method} before shard, repeat() the data, or say remainder="uneven".'
            )
    return unpadded(stage, method)

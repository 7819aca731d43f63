"""The form of a DataLoader's state."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from feedline.errors import StateError
from feedline.runtime.merging import DROP_IN
from feedline.stages.generators import GlobalGenerators
from feedline.stages.snapshots import freeze, thaw
from feedline.torch.fetching import Copies, Mark, Snapshot
from feedline.torch.order import Bookmark, History
from feedline.torch.reader import Moment

VERSION = 1


@dataclass(frozen=True)
class Position:
    """A place in one pass."""

    epoch: int
    history: History
    base_seed: int
    pipe_seed: int | None
    workers: int
    is_abandoned: bool
    bookmark: Bookmark | None
    copies: Copies


@dataclass(frozen=True)
class Saved:
    epoch: int  # of the next batch, as far as is known
    rank: int
    facts: dict[str, Any]  # which must hold for the state to mean the same
    generators: list[bytes]
    position: Position | None
    initial: list[Any]  # before the first pass, the own states of the dataset and the samplers
    world_size: int


_RECORDS = {
    kind.__name__: kind for kind in (Position, History, Bookmark, Copies, Mark, Snapshot, Moment, GlobalGenerators)
}


def dump(saved: Saved) -> dict[str, Any]:
    """What JSON cannot hold of the users' own states is left in "objects", a tuple so that it is one leaf too."""
    objects: list[Any] = []

    def special(value: Any) -> Any:
        if _RECORDS.get(name := type(value).__name__) is type(value):
            return [name, *(freeze(getattr(value, field.name), special=special) for field in fields(value))]
        if _comes_back_alike(value):
            return None
        objects.append(value)
        return ["object", len(objects) - 1]

    members = [saved.facts, saved.generators, saved.position, saved.initial, saved.world_size]
    place = json.dumps(freeze(members, special=special))
    # Under the rank's name, since checkpoint libraries keep one copy of a key that ranks share.
    own = {"epoch": saved.epoch, "place": place, "objects": tuple(objects)}
    return {DROP_IN: VERSION, "ranks": {str(saved.rank): own}}


def _comes_back_alike(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return bool(value.is_cpu and value.layout is torch.strided and value.dtype is not torch.bfloat16)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind not in "OV"
    return type(value) in (dict, list, tuple, set, bytes)


def load(state: Mapping[str, Any], facts: dict[str, Any], rank: int) -> Saved:
    """This rank's part, or else the first."""
    if not isinstance(state, Mapping):
        raise StateError(f"A DataLoader's state is a dict, not a {type(state).__name__}.")
    if "_num_yielded" in state or "_snapshot" in state:
        raise StateError("This state was saved by torchdata, whose format feedline cannot read. Start without it.")
    if state.get(DROP_IN) != VERSION:
        raise StateError(f"This is not a state of format {VERSION} from feedline.torch.DataLoader.state_dict().")
    kinds: dict[str, Any] = {name: lambda members, kind=kind: kind(*members) for name, kind in _RECORDS.items()}
    try:
        name = str(rank) if str(rank) in state["ranks"] else min(state["ranks"])
        own = state["ranks"][name]
        kinds["object"] = lambda members: own["objects"][members[0]]
        saved = Saved(own["epoch"], int(name), *thaw(json.loads(own["place"]), kinds=kinds))
        changes = [
            f"{name} was {was} and is now {facts[name]}" for name, was in saved.facts.items() if was != facts[name]
        ]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise StateError(f"The state is damaged ({type(error).__name__}: {error}). Use an earlier one.") from error
    if changes:
        raise StateError(f"The state is from another loader: {'; '.join(changes)}. Build it as it was, or start anew.")
    return saved

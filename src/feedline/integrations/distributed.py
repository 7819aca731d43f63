"""Ranks and states under torch.distributed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from feedline.extras import require
from feedline.runtime.merging import merge_states

dist = require("torch.distributed", "torch")


def data_parallel(group_or_mesh: Any = None, *dimensions: str) -> tuple[int, int]:
    """The arguments for `shard`: this process's rank, and how many there are. `(0, 1)` outside a distributed job.

    Give a process group, or a device mesh and the names of those of its dimensions that split the data.

    >>> dataset.shard(*data_parallel(mesh, "dp_replicate", "dp_shard"))
    """
    if hasattr(mesh := group_or_mesh, "mesh_dim_names"):
        if not dimensions and mesh.ndim > 1:
            raise ValueError(f"Name the dimensions that split the data, out of {mesh.mesh_dim_names}.")
        rank, size = 0, 1
        for dimension in dimensions or (0,):
            length = mesh.get_group(dimension).size()
            rank, size = rank * length + mesh.get_local_rank(dimension), size * length
        return rank, size
    if dimensions:
        raise TypeError("Only a device mesh has named dimensions.")
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if (rank := dist.get_rank(group_or_mesh)) < 0:
        raise ValueError("This process is not in that group. Give each process the group that it belongs to.")
    return rank, dist.get_world_size(group_or_mesh)


def cpu_group() -> Any:
    """All ranks, for small messages that should not wait behind the GPU's. The first call may be a collective."""
    return _cpu_group(dist.group.WORLD)


@cache
def _cpu_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")


def gather_state(loader: Any, group: Any = None) -> dict[str, Any]:
    """One state that every rank can load, from each rank's loader or state. All ranks call it at the same step."""
    state = dict(loader if isinstance(loader, Mapping) else loader.state_dict())
    if (size := data_parallel(group)[1]) == 1:
        return state
    states: list[Any] = [None] * size
    dist.all_gather_object(states, state, group or cpu_group())
    return merge_states(states)


@dataclass(frozen=True)
class Gathered:
    """Stands for a loader in `torch.distributed.checkpoint`, so that per-rank states load on another world size.

    >>> dcp.save({"data": Gathered(loader)}, checkpoint_id=folder)
    """

    loader: Any
    group: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"gathered": (gather_state(self.loader, self.group),)}  # A tuple is stored whole, under one key.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state["gathered"][0])

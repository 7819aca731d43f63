"""Nodes that take from several sources."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.arguments import one_of, whole_number
from feedline.errors import StateError
from feedline.extras import require
from feedline.nodes.base import BaseNode, State

_DRAWS_AT_ONCE = 1000  # as torchdata, whose choices these are under the same seed


class StopCriteria:
    CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED = "CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED"
    ALL_DATASETS_EXHAUSTED = "ALL_DATASETS_EXHAUSTED"
    FIRST_DATASET_EXHAUSTED = "FIRST_DATASET_EXHAUSTED"
    CYCLE_FOREVER = "CYCLE_FOREVER"


class _Sampler[T](BaseNode[T]):
    """Subclasses say whose turn it is; this decides what happens when a source ends."""

    def __init__(self, source_nodes: Mapping[str, BaseNode[Any]], stop_criteria: str) -> None:
        one_of("stop_criteria", stop_criteria, [name for name in vars(StopCriteria) if name.isupper()])
        if not source_nodes:
            raise ValueError("source_nodes is empty. Give at least one node.")
        self.source_nodes, self.stop_criteria = source_nodes, stop_criteria
        self.dataset_names, self._turns = list(source_nodes), 0

    def _choose(self, turn: int) -> str:
        raise NotImplementedError

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state and initial_state["sources"].keys() != self.source_nodes.keys():
            raise StateError(f"The state is of the sources {list(initial_state['sources'])}, not {self.dataset_names}.")
        self._turns = initial_state["turns"] if initial_state else 0
        self._ended = set(initial_state["ended"] if initial_state else ())
        for name, node in self.source_nodes.items():
            node.reset(initial_state and initial_state["sources"][name])

    def get_state(self) -> State:
        sources = {name: node.state_dict() for name, node in self.source_nodes.items()}
        return {"turns": self._turns, "ended": [name for name in sources if name in self._ended], "sources": sources}

    def _take(self) -> tuple[str, Any]:
        cycles = self.stop_criteria != StopCriteria.ALL_DATASETS_EXHAUSTED
        while not (self._ended and self._is_over()):
            name = self._choose(self._turns)
            self._turns += 1
            for element in self.source_nodes[name] if cycles or name not in self._ended else ():
                return name, element
            self._ended.add(name)
            if cycles and not self._is_over():
                self.source_nodes[name].reset(None)
                for element in self.source_nodes[name]:
                    return name, element
                raise ValueError(f"The source {name!r} is empty, so it cannot be cycled. Leave it out.")
        raise StopIteration

    def _is_over(self) -> bool:
        if self.stop_criteria == StopCriteria.FIRST_DATASET_EXHAUSTED:
            return bool(self._ended)
        return self.stop_criteria != StopCriteria.CYCLE_FOREVER and len(self._ended) == len(self.source_nodes)


class MultiNodeRoundRobinSampler(_Sampler[Any]):
    """An element from each source in turn. With `tag_output`, as `{"dataset_key": name, "data": element}`."""

    def __init__(
        self,
        source_nodes: Mapping[str, BaseNode[Any]] | Iterable[BaseNode[Any]],
        stop_criteria: str = StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED,
        tag_output: bool = False,
    ) -> None:
        if not isinstance(source_nodes, Mapping):
            source_nodes = {f"ds_{number}": node for number, node in enumerate(source_nodes)}
        super().__init__(source_nodes, stop_criteria)
        self.tag_output = tag_output

    def _choose(self, turn: int) -> str:
        return self.dataset_names[turn % len(self.dataset_names)]

    def next(self) -> Any:
        name, element = self._take()
        return {"dataset_key": name, "data": element} if self.tag_output else element


class MultiNodeWeightedSampler[T](_Sampler[T]):
    """Draws a source for each element. The draws differ by rank and by epoch."""

    def __init__(
        self,
        source_nodes: Mapping[str, BaseNode[T]],
        weights: Mapping[str, float],
        stop_criteria: str = StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(source_nodes, stop_criteria)
        if weights.keys() != source_nodes.keys():
            raise ValueError(f"The weights are for {list(weights)}, and the sources are {list(source_nodes)}.")
        if not all(isinstance(weight, (int, float)) and weight > 0 for weight in weights.values()):
            raise ValueError(f"Every weight must be a number above 0, not {dict(weights)}.")
        if rank is None or world_size is None:
            rank, world_size = _rank_and_world_size()
            if not 0 <= rank < world_size:
                raise ValueError(f"RANK is {rank} and WORLD_SIZE is {world_size}. Set both, or pass them.")
        self.weights, self.rank, self.world_size, self.seed = weights, rank, world_size, whole_number("seed", seed)
        self._torch, self._epoch = require("torch", "torch"), 0

    def reset(self, initial_state: State | None = None) -> None:
        self._epoch = initial_state["epoch"] if initial_state else self._epoch + bool(self._turns)
        super().reset(initial_state)
        torch = self._torch
        seeds = torch.Generator().manual_seed(self.seed * self.world_size + self.rank)
        seed = torch.randint(2**32 - 1, (self._epoch + 1,), generator=seeds)[-1]
        self._generator = torch.Generator().manual_seed(int(seed))
        if initial_state:
            self._generator.set_state(initial_state["generator"])
        self._draw()

    def _draw(self) -> None:
        self._generator_before, names = self._generator.get_state(), list(self.weights)
        weights = self._torch.tensor(list(self.weights.values()), dtype=self._torch.float64)
        drawn = self._torch.multinomial(weights, _DRAWS_AT_ONCE, replacement=True, generator=self._generator)
        self._choices = [names[number] for number in drawn.tolist()]

    def _choose(self, turn: int) -> str:
        name: str = self._choices[turn % _DRAWS_AT_ONCE]
        if (turn + 1) % _DRAWS_AT_ONCE == 0:
            self._draw()
        return name

    def next(self) -> T:
        element: T = self._take()[1]
        return element

    def get_state(self) -> State:
        return {**super().get_state(), "epoch": self._epoch, "generator": self._generator_before}


def _rank_and_world_size() -> tuple[int, int]:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

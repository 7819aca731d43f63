"""torchdata.nodes under its own names, on feedline's workers."""

from feedline.nodes.base import BaseNode, Loader, Stateful, T
from feedline.nodes.parallel import ParallelMapper, PinMemory, Prefetcher
from feedline.nodes.samplers import MultiNodeRoundRobinSampler, MultiNodeWeightedSampler, StopCriteria
from feedline.nodes.transforms import Batcher, Collator, Compose, Cycler, Filter, Header, Mapper, Shuffler, Unbatcher
from feedline.nodes.wrappers import IterableWrapper, MapStyleWrapper, SamplerWrapper

__all__ = [
    "BaseNode",
    "Batcher",
    "Collator",
    "Compose",
    "Cycler",
    "Filter",
    "Header",
    "IterableWrapper",
    "Loader",
    "MapStyleWrapper",
    "Mapper",
    "MultiNodeRoundRobinSampler",
    "MultiNodeWeightedSampler",
    "ParallelMapper",
    "PinMemory",
    "Prefetcher",
    "SamplerWrapper",
    "Shuffler",
    "Stateful",
    "StopCriteria",
    "T",
    "Unbatcher",
]

"""torch's DataLoader and torchdata's StatefulDataLoader and DataLoader2, by changing one import."""

from feedline.extras import require

require("torch", "torch")

from feedline.integrations.distributed import Gathered, data_parallel, gather_state  # noqa: E402
from feedline.nodes import Stateful  # noqa: E402
from feedline.torch.loader import DataLoader  # noqa: E402
from feedline.torch.sampler import BatchSampler, RandomSampler, StatefulDistributedSampler  # noqa: E402
from feedline.torch.sync import full_sync  # noqa: E402

StatefulDataLoader = DataLoader2 = DataLoader

__all__ = [
    "BatchSampler",
    "DataLoader",
    "DataLoader2",
    "Gathered",
    "RandomSampler",
    "Stateful",
    "StatefulDataLoader",
    "StatefulDistributedSampler",
    "data_parallel",
    "full_sync",
    "gather_state",
]

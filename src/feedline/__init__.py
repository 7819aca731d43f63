"""Feeds training loops: the same samples in the same order whatever the workers, and an exact resume."""

from feedline import vision
from feedline.dataset import Dataset, IterDataset, MapDataset
from feedline.errors import StateError, StorageError, WorkerError
from feedline.formats import Tar, decode
from feedline.loader import Loader
from feedline.sources import iterate, range, read, source, stream

__all__ = [
    "Dataset",
    "IterDataset",
    "Loader",
    "MapDataset",
    "StateError",
    "StorageError",
    "Tar",
    "WorkerError",
    "decode",
    "iterate",
    "range",
    "read",
    "source",
    "stream",
    "vision",
]

"""Feeds training loops: the same samples in the same order whatever the workers, and an exact resume."""

import importlib
from typing import Any

from feedline import testing, vision
from feedline.building.packing import pad
from feedline.combinations import concatenate, interleave, join, lanes, mix, zip
from feedline.dataset import Dataset, IterDataset, MapDataset
from feedline.errors import StateError, StorageError, WorkerError
from feedline.formats import (
    ArrayRecord,
    Arrow,
    Cifar,
    Csv,
    Files,
    Idx,
    ImageFolder,
    JsonArray,
    JsonLines,
    Npy,
    Parquet,
    Tar,
    Text,
    TFRecord,
    Tokens,
    Zip,
    decode,
    decoder,
)
from feedline.loader import Loader
from feedline.runtime.merging import merge_states
from feedline.sources import iterate, range, read, source, stream
from feedline.stages.custom import IndexedStage, WindowStage
from feedline.stages.pack_rows import cumulative_lengths
from feedline.storage.disk_cache import DiskCache
from feedline.writing import write

__all__ = [
    "ArrayRecord",
    "Arrow",
    "Cifar",
    "Csv",
    "Dataset",
    "DiskCache",
    "Files",
    "Idx",
    "ImageFolder",
    "IndexedStage",
    "IterDataset",
    "JsonArray",
    "JsonLines",
    "Loader",
    "MapDataset",
    "Npy",
    "Parquet",
    "StateError",
    "StorageError",
    "TFRecord",
    "Tar",
    "Text",
    "Tokens",
    "WindowStage",
    "WorkerError",
    "Zip",
    "concatenate",
    "cumulative_lengths",
    "decode",
    "decoder",
    "interleave",
    "iterate",
    "join",
    "lanes",
    "merge_states",
    "mix",
    "pad",
    "range",
    "read",
    "source",
    "stream",
    "testing",
    "vision",
    "write",
    "zip",
]


def __getattr__(name: str) -> Any:
    """Other libraries' interfaces are imported when they are first used."""
    if name in ("nodes", "ptar", "torch"):
        return importlib.import_module(f"feedline.{name}")
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")

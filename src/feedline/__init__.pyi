# The public names. Type checkers read this file, and so does __init__.py.

from . import nodes as nodes, ptar as ptar, testing as testing, torch as torch, vision as vision
from .building.packing import pad as pad
from .combinations import (
    concatenate as concatenate,
    interleave as interleave,
    join as join,
    lanes as lanes,
    mix as mix,
    zip as zip,
)
from .dataset import Dataset as Dataset, IterDataset as IterDataset, MapDataset as MapDataset
from .errors import StateError as StateError, StorageError as StorageError, WorkerError as WorkerError
from .formats import (
    ArrayRecord as ArrayRecord,
    Arrow as Arrow,
    Cifar as Cifar,
    Csv as Csv,
    Files as Files,
    Idx as Idx,
    ImageFolder as ImageFolder,
    JsonArray as JsonArray,
    JsonLines as JsonLines,
    Npy as Npy,
    Parquet as Parquet,
    Tar as Tar,
    Text as Text,
    TFRecord as TFRecord,
    Tokens as Tokens,
    Zip as Zip,
    decode as decode,
    decoder as decoder,
)
from .loader import Loader as Loader
from .runtime.merging import merge_states as merge_states
from .sources import iterate as iterate, range as range, read as read, source as source, stream as stream
from .stages.custom import IndexedStage as IndexedStage, WindowStage as WindowStage
from .stages.pack_rows import cumulative_lengths as cumulative_lengths
from .storage.disk_cache import DiskCache as DiskCache
from .writing import write as write

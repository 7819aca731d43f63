"""IDX, the format of MNIST and its relatives."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.formats.arrays import Arrays, Layout
from feedline.storage import File

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class Idx(Arrays):
    """Each row is a sample: an image, or a label. `fl.zip` pairs the two files."""

    extensions = ("-ubyte",)

    def for_files(self, files: Sequence[File]) -> Self:
        images, labels = ([file for file in files if f"-{word}" in file.name] for word in ("images", "labels"))
        if images and labels:
            raise ValueError(
                f"{images[0].path} and {labels[0].name} would be read one after the other. "
                "Read images and labels apart, and pair them with fl.zip."
            )
        return super().for_files(files)

    def layout(self, file: File, head: bytes) -> Layout:
        if len(head) < 4 or head[:2] != b"\0\0" or head[2] not in _DTYPES or not 0 < head[3] < len(head) // 4:
            raise ValueError(f"it begins with {head[:4]!r}, not an IDX header. If it is compressed, name it so: .gz.")
        dtype, shape = np.dtype(_DTYPES[head[2]]), struct.unpack_from(f">{head[3]}I", head, 4)
        return Layout(4 + 4 * len(shape), math.prod(shape) * dtype.itemsize, dtype, shape[1:])

"""NumPy's .npy files."""

import io
import math
from dataclasses import dataclass
from tokenize import TokenError

import numpy as np

from feedline.formats.arrays import Arrays, Layout
from feedline.storage import File

MAGIC = np.lib.format.MAGIC_PREFIX


@dataclass(frozen=True)
class Npy(Arrays):
    """Each row of the array is a sample. Those of a structured array are dicts."""

    extensions = (".npy",)

    def layout(self, file: File, head: bytes) -> Layout:
        return npy_layout(head)


def npy_layout(head: bytes) -> Layout:
    source, npy = io.BytesIO(head), np.lib.format
    try:
        version = npy.read_magic(source)
        if version > (2, 0):
            raise ValueError("its version is above 2, as it is for field names outside Latin-1")
        shape, by_column, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(
            source
        )
    except (ValueError, SyntaxError, TokenError) as error:
        raise ValueError(f"its header is not understood: {error}. Write it again with np.save.") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded. Save arrays of numbers, or use Parquet.")
    if not shape or min(shape) < 0:
        raise ValueError(f"an array of shape {shape} has no rows. Use fl.Files() to read whole files.")
    size = math.prod(shape) * dtype.itemsize
    return Layout(source.tell(), size, dtype, shape[1:], by_column=by_column and len(shape) > 1)

"""Token files, raw or .npy, cut into windows of one length."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from feedline.arguments import whole_number
from feedline.formats.arrays import Arrays, Layout
from feedline.formats.npy import MAGIC, npy_layout
from feedline.storage import File


@dataclass(frozen=True)
class Tokens(Arrays):
    """A window of `length` tokens begins at every `stride` tokens of each file, for as long as a whole one fits.

    A raw file needs `dtype`, and its first `header_bytes` are skipped. A .npy file is read flat, whatever its shape.
    """

    length: int
    dtype: DTypeLike | None = None
    stride: int | None = field(default=None, kw_only=True)
    header_bytes: int = field(default=0, kw_only=True)

    extensions = (".bin", ".npy")

    def __post_init__(self) -> None:
        length = whole_number("length", self.length, 1)
        stride = length if self.stride is None else whole_number("stride", self.stride, 1)
        if stride > length:
            raise ValueError(f"A stride of {stride} would skip tokens between windows of {length}. Make it no longer.")
        object.__setattr__(self, "length", length)
        object.__setattr__(self, "stride", stride)
        object.__setattr__(self, "header_bytes", whole_number("header_bytes", self.header_bytes, 0))
        if self.dtype is not None:
            if (dtype := np.dtype(self.dtype)).kind not in "iuf":
                raise TypeError(f'dtype must be a type of number, such as "uint16", not {self.dtype!r}.')
            object.__setattr__(self, "dtype", str(dtype))

    def layout(self, file: File, head: bytes) -> Layout:
        # Some tools give the name .npy to raw files, so only the contents count.
        if head.startswith(MAGIC):
            array = npy_layout(head)
            start, size, dtype = array.start, array.size, array.dtype
            if array.by_column or dtype.kind not in "iuf":
                raise ValueError("it does not hold numbers in C's order. Save array.ravel() instead.")
            if self.dtype is not None and np.dtype(self.dtype).name != dtype.name:
                raise ValueError(f"it holds {dtype.name}. Leave dtype out.")
        elif self.dtype is None:
            raise ValueError('it has no .npy header to say what a token is. Give dtype, such as "uint16".')
        else:
            start, size, dtype = self.header_bytes, None, np.dtype(self.dtype)
        return Layout(start, size, dtype, (self.length,), step=(self.stride or self.length) * dtype.itemsize)

"""Reusable memory for one decoded image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.vision.geometry import Region, Size
from feedline.vision.libraries import libraries

Pixels = NDArray[np.uint8]

# Into rows aligned to 32 bytes libjpeg-turbo writes past the CPU's cache, and we read them next.
_MISALIGNMENT = 4


class Canvas:
    """Holds an image with four bytes a pixel (RGB and one unused), which suits SIMD code."""

    def __init__(self) -> None:
        self._memory: Pixels = np.empty(0, np.uint8)
        self._height = self._stride = 0

    @property
    def nbytes(self) -> int:
        return self._memory.size

    def reserve(self, size: Size) -> Pixels:
        """Replaces the image with an uninitialised one, and returns it as height x width x 4."""
        height, width = size
        self._height, self._stride = height, width * 4
        # The spare row is for `view` and `words`, which reach past the last pixel.
        needed = (height + 1) * self._stride
        if needed > self.nbytes:
            self._memory = np.empty(_MISALIGNMENT + needed, np.uint8)[_MISALIGNMENT:]
        return np.ndarray((height, width, 4), np.uint8, self._memory)

    def view(self, region: Region) -> Any:
        """A Pillow image that shares the region's memory."""
        memory = self._memory[region.top * self._stride + region.left * 4 :]
        # "CMYK" is the mode in which both resizers take four channels as they are, with no alpha.
        size = (region.width, region.height)
        return libraries().pillow.frombuffer("CMYK", size, memory, "raw", "CMYK", self._stride, 1)

    def words(self) -> NDArray[np.uint32]:
        """A 3 x height x width view of overlapping words, each with that channel as its low byte.

        Narrowing these to uint8 splits the channels with SIMD code, which a strided copy does not get.
        Plane 0 holds whole pixels.
        """
        shape = (3, self._height, self._stride // 4)
        return np.ndarray(shape, "<u4", self._memory, strides=(1, self._stride, 4))

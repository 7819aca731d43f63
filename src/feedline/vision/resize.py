"""Antialiased bilinear resizing: Pillow's filter, in SIMD code where that is installed."""

import numpy as np

from feedline.vision.canvas import Canvas
from feedline.vision.geometry import Region, Size
from feedline.vision.libraries import libraries


class Resizer:
    """Resizes to one size. Each call overwrites `result`."""

    def __init__(self, size: Size) -> None:
        self.result = Canvas()
        self._pixels = self.result.reserve(size)
        self._target = self.result.view(Region(0, 0, *size))
        self._target.readonly = 0  # or the first write would go to a copy
        self._simd = libraries().simd_resize
        if self._simd:
            self._resizer = self._simd.Resizer()
            self._filter = self._simd.ResizeAlg.convolution(self._simd.FilterType.bilinear)
            self._whole = self._simd.ResizeOptions(self._filter)

    def __call__(self, canvas: Canvas, region: Region) -> None:
        source = canvas.view(region)
        if self._simd:
            options = self._whole
            if region.window:
                options = self._simd.ResizeOptions(self._filter, crop_box=self._simd.CropBox(*region.window))
            self._resizer.resize_pil(source, self._target, options)
        else:
            left, top, width, height = region.window or (0, 0, region.width, region.height)
            box = (left, top, left + width, top + height)
            resized = source.resize(self._target.size, libraries().pillow.Resampling.BILINEAR, box)
            self._pixels[...] = np.asarray(resized)

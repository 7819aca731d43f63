"""The last step: flip, reorder, convert and normalise pixels into the caller's array."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.vision.canvas import Canvas
from feedline.vision.geometry import Size


class Style(NamedTuple):
    """How pixels are laid out, and how they are normalised if the output holds floats."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool

    def shape(self, size: Size) -> tuple[int, ...]:
        return (*size, 3) if self.channels_last else (3, *size)


class Writer:
    """Writes out whatever is on one canvas, whose size must not change."""

    def __init__(self, source: Canvas, style: Style) -> None:
        mean, std, channels_last = style
        self._words = source.words()
        _, height, width = self._words.shape
        mirror = Canvas()
        mirror.reserve((height, width))
        self._mirrored_words = mirror.words()
        self._planes = np.empty((3, height, width), np.uint8)
        self._channels_last = channels_last
        gain, offset = 1 / (255 * np.array(std)), -np.array(mean) / std
        self._half_floats = (np.arange(256) * gain[:, None] + offset[:, None]).astype(np.float16)
        # Shaped so that NumPy's innermost loop is a row or a plane, and not three channels.
        self._gain, self._offset = (
            np.tile(values, (width, 1)) if channels_last else values.reshape(3, 1, 1)
            for values in (gain.astype(np.float32), offset.astype(np.float32))
        )

    def __call__(self, out: NDArray[Any], flip: bool) -> None:
        words = self._words
        if flip:
            self._mirrored_words[0] = words[0, :, ::-1]
            words = self._mirrored_words
        np.copyto(self._planes, words, casting="unsafe")
        if out.dtype == np.float16:  # a table beats NumPy's conversion to half floats
            out_planes = out.transpose(2, 0, 1) if self._channels_last else out
            for table, plane, out_plane in zip(self._half_floats, self._planes, out_planes, strict=True):
                table.take(plane, out=out_plane, mode="wrap")
            return
        if self._channels_last:
            for channel, plane in enumerate(self._planes):
                out[..., channel] = plane
        else:
            out[...] = self._planes
        if out.dtype == np.float32:
            out *= self._gain
            out += self._offset

"""Which part of an image becomes the output. Arithmetic only; sizes are (height, width)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Size = tuple[int, int]

_TRIES = 10
CROP_DRAWS = 2 * _TRIES + 2


class Region(NamedTuple):
    """A rectangle of whole pixels. The resize sees nothing outside it."""

    top: int
    left: int
    height: int
    width: int
    # The part that fills the output, as (left, top, width, height) in fractional pixels from the
    # rectangle's corner. None is all of it.
    window: tuple[float, float, float, float] | None = None


def random_crop(image: Size, scale: Sequence[float], ratio: Sequence[float], draws: Sequence[float]) -> Region:
    """A crop with RandomResizedCrop's distribution, from `CROP_DRAWS` uniform numbers in [0, 1)."""
    height, width = image
    for attempt in range(1, _TRIES + 1):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[2 * attempt])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[2 * attempt + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
            return Region(top, left, rows, columns)
    # Nothing fitted: take the largest central crop that has an allowed shape.
    rows = max(1, min(height, round(width / ratio[0])))
    columns = max(1, min(width, round(height * ratio[1])))
    return Region((height - rows) // 2, (width - columns) // 2, rows, columns)


def center_crop(image: Size, size: Size, shorter_side: int | None) -> Region:
    """What is left of the image after a resize that keeps its shape and a central crop to `size`.

    Without `shorter_side`, the resize is the smallest that covers `size`.
    """
    height, width = image
    if shorter_side is not None:
        new, old = shorter_side, min(image)
    elif size[0] * width >= size[1] * height:
        new, old = size[0], height
    else:
        new, old = size[1], width
    top, rows, window_top, window_height = _central_span(height, height * new // old, size[0])
    left, columns, window_left, window_width = _central_span(width, width * new // old, size[1])
    return Region(top, left, rows, columns, (window_left, window_top, window_width, window_height))


def _central_span(length: int, resized: int, kept: int) -> tuple[int, int, float, float]:
    """Along one axis: the first pixel and the count that the filter reads, and the window in them."""
    start = round((resized - kept) / 2) * length / resized
    extent = kept * length / resized
    reach = max(1, length / resized) / 2
    first, end = max(0, math.floor(start - reach)), min(length, math.ceil(start + extent + reach))
    return first, end - first, start - first, extent

"""The fast path for JPEG: libjpeg-turbo, stopped at the last row that is needed."""

import struct
from typing import NamedTuple

from feedline.vision.canvas import Canvas, Pixels
from feedline.vision.geometry import Size
from feedline.vision.libraries import libraries

_START_OF_IMAGE = b"\xff\xd8\xff"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_LENGTH = frozenset([0x00, 0x01, 0xFF, *range(0xD0, 0xDA)])
_TRUNCATED = "The JPEG is truncated: it ends before its end-of-image marker."


class Frame(NamedTuple):
    """What a JPEG's frame header says."""

    size: Size
    components: int
    height_offset: int


def read_frame(data: bytes) -> Frame | None:
    """Finds the frame header and checks that the file is whole. None if `data` is not a JPEG."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    # Follow the segments' lengths, since an Exif thumbnail holds every marker too.
    frame, position = None, 2
    try:
        while (marker := data[(position := data.index(0xFF, position)) + 1]) != _START_OF_SCAN:
            if marker in _MARKERS_WITHOUT_LENGTH:
                position += 1
                continue
            if marker in _FRAME_MARKERS:
                height, width, components = struct.unpack_from(">HHB", data, position + 5)
                if frame is not None:
                    break
                frame = Frame((height, width), components, position + 5)
            position += 2 + (data[position + 2] << 8 | data[position + 3])
    except IndexError, ValueError, struct.error:
        raise ValueError(_TRUNCATED) from None
    if frame is None or marker != _START_OF_SCAN or 0 in frame.size:
        raise ValueError("The JPEG is damaged: it must have one frame header, with a height and a width.")
    if data.rfind(_END_OF_IMAGE, position) < 0:
        raise ValueError(_TRUNCATED)
    return frame


def decode_top(data: bytes, frame: Frame, rows: int, canvas: Canvas) -> Pixels | None:
    """Decodes at least the first `rows` rows, or returns None to leave this file to Pillow."""
    if frame.components not in (1, 3):
        return None
    height, width = frame.size
    rows = min(height, rows + 2)  # subsampled colour is interpolated from the row below
    if rows < height:
        # Told that the image is shorter, the decoder skips the rest of each scan, with a warning.
        view, offset = memoryview(data), frame.height_offset
        data = b"".join((view[:offset], rows.to_bytes(2, "big"), view[offset + 2 :]))
    pixels = canvas.reserve((rows, width))
    # A warning can hide a later fatal error, so see that the last fourth byte does get its 255.
    pixels[-1, -1, 3] = 0
    try:
        libraries().simplejpeg.decode_jpeg(data, "RGBA", buffer=pixels, strict=False)
    except ValueError:
        return None
    return pixels if pixels[-1, -1, 3] else None

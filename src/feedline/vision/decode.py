"""Encoded bytes to RGB pixels, with the format told from the content."""

import io
import struct
from typing import Any

import numpy as np

from feedline.vision import jpeg
from feedline.vision.canvas import Canvas, Pixels
from feedline.vision.geometry import Size
from feedline.vision.libraries import libraries

MAX_PIXELS = 200_000_000

# Listed by name because Pillow hands EPS, and formats that can wrap it, to an outside program.
# HEIF and JXL need a plugin that the user has registered. TGA has no signature, so it comes last.
_FORMATS = (
    *("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JXL", "JPEG2000"),
    *("PPM", "QOI", "ICO", "PCX", "PSD", "DDS", "SGI", "SUN", "TGA"),
)


def decode_image(data: bytes) -> Pixels:
    """Decodes an image of any common format into a new height x width x 3 array of uint8 RGB."""
    pixels = EncodedImage(data).decode(Canvas())
    rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
    for channel in range(3):  # NumPy is slow when its innermost loop has three steps
        rgb[..., channel] = pixels[..., channel]
    return rgb


class EncodedImage:
    """An image whose header has been read and checked. `size` is its (height, width)."""

    def __init__(self, data: bytes) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"Expected the bytes of an image file, not {type(data).__name__}. "
                "Pass the file's content, before any other decoding."
            )
        self._data = bytes(data)
        self._frame = jpeg.read_frame(self._data)
        self._opened: Any = None
        if self._frame:
            self.size: Size = self._frame.size
        else:
            self._opened = _open_with_pillow(self._data)
            self.size = self._opened.size[::-1]
        height, width = self.size
        if height * width > MAX_PIXELS:
            raise ValueError(f"The image is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels.")

    def decode(self, canvas: Canvas, rows: int | None = None) -> Pixels:
        """Puts the image on the canvas, or at least its first `rows` rows, and returns those pixels."""
        if self._frame:
            pixels = jpeg.decode_top(self._data, self._frame, rows or self.size[0], canvas)
            if pixels is not None:
                return pixels
        image = self._opened or _open_with_pillow(self._data)
        _load(image)
        if image.size[::-1] != self.size:
            raise ValueError("The image is damaged: its header and its pixels differ in size.")
        image.info.pop("transparency", None)  # RGB has no use for it, and Pillow would warn
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        pixels = canvas.reserve(self.size)
        pixels.reshape(-1)[:] = np.frombuffer(rgb.tobytes("raw", "RGBX"), np.uint8)
        return pixels


class _File(io.BytesIO):
    """A file that can refuse to be read past its end."""

    end: int | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        if self.end is not None and self.tell() >= self.end:
            raise ValueError("The image is truncated.")
        return super().read(size)


def _open_with_pillow(data: bytes) -> Any:
    """Reads the header. Not `Image.open`, whose own pixel limit is a global and lower than ours."""
    pillow = libraries().pillow
    pillow.init()
    for name in _FORMATS:
        if name not in pillow.OPEN:
            continue
        open_format, has_signature = pillow.OPEN[name]
        try:
            verdict = has_signature is None or has_signature(data[:16])
            if verdict and not isinstance(verdict, str):  # a str says that the codec is missing
                return open_format(_File(data), "")
        except SyntaxError, IndexError, TypeError, struct.error:
            continue  # how a Pillow plugin says that the file is not its kind
        except pillow.DecompressionBombError as error:
            raise ValueError(f"{error} This format obeys PIL.Image.MAX_IMAGE_PIXELS too.") from error
    raise ValueError(
        f"Not an image in a supported format, or its header is damaged: {len(data)} bytes, starting with {data[:12]!r}."
    )


def _load(image: Any) -> None:
    # Other code in this process may have told Pillow to fill in truncated images. Running out of
    # bytes gives them away, except in JPEG 2000, whose decoder always reads on.
    fills_in = libraries().pillow_files.LOAD_TRUNCATED_IMAGES
    if fills_in and isinstance(image.fp, _File) and image.format != "JPEG2000":
        image.fp.end = len(image.fp.getvalue())
    try:
        image.load()
    except (SyntaxError, IndexError, EOFError, libraries().pillow.DecompressionBombError) as error:
        raise ValueError(f"The image cannot be decoded: {error}") from error

"""Test images, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image, ImageDraw


def encode(image, format="JPEG", **options):
    out = io.BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def pillow_rgb(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 2, (height, width, 3), np.uint8) * 255)


def text(height, width):
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    for top in range(0, height, 11):
        draw.text((-top % 7, top), "Sphinx of black quartz, judge my vow. " * (width // 150 + 1), "black")
    return image


def colour_bars(height, width):
    rows, columns = np.ogrid[:height, :width]
    colours = np.array([(255, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 255)], np.uint8)
    return Image.fromarray(colours[(rows // 3 + columns // 5) % 4])


def fine_stripes(height, width):
    """A period of just over two pixels, which any shortcut in the filtering turns into broad bands."""
    row = np.rint(127.5 + 127.5 * np.sin(2 * np.pi * 0.46 * np.arange(width))).astype(np.uint8)
    return Image.fromarray(np.tile(row, (height, 1))).convert("RGB")


def dither(height, width):
    """Single red and black pixels. A decoder that averages before it clips to 0..255 gets another colour."""
    rows, columns = np.ogrid[:height, :width]
    return Image.fromarray(np.array([(255, 0, 0), (0, 0, 0)], np.uint8)[(rows + columns) % 2])


def photo(height, width):
    from skimage.data import astronaut

    return Image.fromarray(astronaut()).resize((width, height))

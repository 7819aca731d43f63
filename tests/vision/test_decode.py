import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from vision.pictures import colour_bars, encode, noise, pillow_rgb

from feedline.vision import LoadImage, decode_image, jpeg
from feedline.vision.canvas import Canvas
from feedline.vision.decode import EncodedImage

IMAGE = noise(45, 67)
JPEG = encode(IMAGE)


def with_thumbnail(data):
    thumbnail = encode(noise(8, 8))
    return data[:2] + b"\xff\xe5" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]


FILES = {
    "jpeg": JPEG,
    "grey": encode(IMAGE.convert("L")),
    "cmyk": encode(IMAGE.convert("CMYK")),
    "rgb jpeg": encode(IMAGE, keep_rgb=True),
    "progressive": encode(IMAGE, progressive=True),
    "thumbnail": with_thumbnail(JPEG),
    "png": encode(IMAGE, "PNG"),
    "palette": encode(IMAGE.convert("P"), "PNG"),
    "alpha": encode(Image.merge("RGBA", [*IMAGE.split(), IMAGE.convert("L")]), "PNG"),
    "grey alpha": encode(IMAGE.convert("LA"), "PNG"),
    "one bit": encode(IMAGE.convert("1"), "PNG"),
    "16 bits": encode(Image.fromarray(np.asarray(IMAGE.convert("L")).astype(np.uint16) * 3), "PNG"),
    **{name: encode(IMAGE, name) for name in ["WEBP", "GIF", "BMP", "TIFF", "PPM", "TGA", "JPEG2000"]},
}
ODD_JPEGS = {
    "one pixel": encode(noise(1, 1)),
    "trailing bytes": JPEG + b"\0\xff\xd8 trailing" * 50,
    "bytes before the end": JPEG[:-2] + b"\1" * 30 + JPEG[-2:],
    "bytes between segments": JPEG.replace(b"\xff\xdb", b"junk\xff\xff\xdb", 1),
    "unknown version": JPEG.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "two pictures": encode(IMAGE, "MPO", save_all=True, append_images=[noise(9, 9)]),
}


@pytest.mark.parametrize("name", FILES | ODD_JPEGS)
@pytest.mark.parametrize("fill_in", [False, True])
def test_rgb_as_pillow_gives_it(name, fill_in, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", fill_in)
    data = (FILES | ODD_JPEGS)[name]
    pixels = decode_image(data)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable and pixels.flags.c_contiguous
    np.testing.assert_array_equal(pixels, pillow_rgb(data))
    np.testing.assert_array_equal(LoadImage(layout="HWC")(memoryview(data)), pixels)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": "4:4:4"}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str
)
def test_stopping_early_changes_no_pixel(options):
    data = encode(colour_bars(50, 40), **options)
    whole, canvas = decode_image(data), Canvas()
    for rows in range(1, 51):
        pixels = jpeg.decode_top(data, jpeg.read_frame(data), rows, canvas)
        assert len(pixels) <= rows + 2
        np.testing.assert_array_equal(pixels[:rows, :, :3], whole[:rows])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name, fill_in",
    [(name, False) for name in FILES] + [(name, True) for name in FILES if name != "JPEG2000"],
)
def test_truncated_is_an_error_even_below_the_crop(name, fill_in, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", fill_in)
    data = FILES[name]
    for length in range(0, len(data) - 40, len(data) // 37):
        with pytest.raises((ValueError, OSError)):
            EncodedImage(data[:length]).decode(Canvas(), rows=1)


def test_a_thumbnails_end_is_not_the_files():
    data = FILES["thumbnail"]
    with pytest.raises(ValueError, match="truncated"):
        decode_image(data[: data.index(b"\xff\xd9") + 2])


@pytest.mark.parametrize("name", ["jpeg", "progressive", "bytes between segments"])
def test_damage_never_shows_the_previous_image(name):
    rng, canvas = np.random.default_rng(0), Canvas()
    for _ in range(300):
        data = bytearray((FILES | ODD_JPEGS)[name])
        data[rng.integers(2, 700)] = rng.integers(256)
        results = []
        try:
            for previous in (1, 200):
                image = EncodedImage(data)
                canvas.reserve((20, image.size[1]))[...] = previous
                results.append(image.decode(canvas, rows=10)[:10, :, :3].copy())
        except ValueError, OSError:
            continue
        np.testing.assert_array_equal(*results)


def png_that_claims(height, width):
    data = bytearray(FILES["png"])
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def jpeg_that_claims(height, width):
    offset = jpeg.read_frame(JPEG).height_offset
    return JPEG[:offset] + struct.pack(">HH", height, width) + JPEG[offset + 4 :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("claim", [png_that_claims, jpeg_that_claims])
def test_the_limit_is_200_megapixels(claim):
    assert EncodedImage(claim(10_000, 20_000)).size == (10_000, 20_000)
    with pytest.raises(ValueError, match="200 megapixels"):
        decode_image(claim(10_001, 20_000))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in FILES if name not in ("cmyk", "WEBP", "TIFF")])
def test_pillows_own_limit_does_not_apply(name, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert LoadImage(size=8, crop="center")(FILES[name]).shape == (3, 8, 8)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>" * 3, encode(IMAGE, "EPS")], ids=len)
def test_other_content_is_refused(data):
    with pytest.raises(ValueError, match="supported format"):
        decode_image(data)


def test_only_bytes_are_taken():
    for wrong in ["photo.jpg", io.BytesIO(JPEG), np.zeros((2, 2, 3))]:
        with pytest.raises(TypeError, match="bytes of an image"):
            decode_image(wrong)

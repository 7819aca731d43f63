"""Every image is within one level, on average, of Pillow's crop and BILINEAR resize."""

import dataclasses

import numpy as np
import pytest
from PIL import Image
from vision.pictures import colour_bars, dither, encode, fine_stripes, noise, photo, pillow_rgb, text

from feedline.vision import LoadImage, load_image, resize
from feedline.vision.geometry import CROP_DRAWS, random_crop
from feedline.vision.scratch import Scratch

SETTINGS = [
    {"size": 224, "crop": "random", "flip": True},
    {"size": (33, 70), "crop": "random", "flip": True, "scale": (0.0001, 0.002)},
    {"size": 224, "crop": "center", "resize": 256},
    {"size": 64, "crop": "center"},
    {"size": (5, 301)},
]


def expected(image, load, seed):
    height, width = load.size
    draws = np.random.default_rng(seed).random(CROP_DRAWS + 1)
    if load.crop == "center":
        short = load.resize or height
        columns, rows = (int(short * side / min(image.size)) for side in image.size)
        top, left = round((rows - height) / 2), round((columns - width) / 2)
        return np.asarray(image.resize((columns, rows), Image.BILINEAR))[top:, left:][:height, :width]
    if load.crop == "random":
        top, left, rows, columns, _ = random_crop(image.size[::-1], load.scale, load.ratio, draws)
        image = image.crop((left, top, left + columns, top + rows))
    pixels = np.asarray(image.resize((width, height), Image.BILINEAR))
    return pixels[:, ::-1] if load.flip and draws[-1] < 0.5 else pixels


def assert_accurate(data, settings=SETTINGS, seeds=3):
    image = pillow_rgb(data)
    for setting in settings:
        load = LoadImage(**setting, layout="HWC")
        for seed in range(seeds if load.crop == "random" else 1):
            got = load(data, np.random.default_rng(seed))
            assert np.abs(got.astype(int) - expected(image, load, seed)).mean() < 1, (setting, seed)


@pytest.mark.parametrize("draw", [noise, text, colour_bars, fine_stripes, dither, photo])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 95, "subsampling": "4:4:4"},
        {"quality": 40, "subsampling": "4:2:0"},
        {"subsampling": "4:2:2", "restart_marker_blocks": 3},
        {"subsampling": "4:2:0", "progressive": True},
        {"progressive": True, "restart_marker_rows": 1},
        {"format": "PNG", "compress_level": 1},
    ],
    ids=str,
)
def test_hard_content(draw, options):
    assert_accurate(encode(draw(375, 501), **options))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (17, 15), (224, 224), (256, 341), (641, 427)])
def test_odd_sizes(size):
    assert_accurate(encode(noise(*size)))


@pytest.mark.parametrize("size", [(20, 3000), (3000, 20)])
def test_extreme_shapes(size):
    assert_accurate(encode(noise(*size)))


@pytest.mark.parametrize("size", [(3, 65000), (65000, 3)])
def test_extreme_shrinking(size):
    assert_accurate(encode(noise(*size)), [{"size": 1}, {"size": 7}, {"size": 224}])


def test_twelve_megapixels():
    image = Image.blend(photo(3000, 4000), fine_stripes(3000, 4000), 0.5)
    assert_accurate(encode(image), [SETTINGS[0], SETTINGS[3]], seeds=2)


def test_without_the_simd_library(monkeypatch):
    pillow_only = dataclasses.replace(resize.libraries(), simd_resize=None)
    monkeypatch.setattr(resize, "libraries", lambda: pillow_only)
    monkeypatch.setattr(load_image, "scratch", Scratch())
    assert_accurate(encode(noise(375, 501)))


@pytest.mark.parametrize("size", [(64, 32), (32, 64), (50, 50)])
def test_center_crop_covers_any_size(size):
    data = encode(noise(100, 150))
    rows = max(size[0], size[1] * 100 // 150)
    columns = max(size[1], size[0] * 150 // 100)
    resized = np.asarray(pillow_rgb(data).resize((columns, rows), Image.BILINEAR))
    want = resized[round((rows - size[0]) / 2) :, round((columns - size[1]) / 2) :][: size[0], : size[1]]
    assert np.abs(LoadImage(size=size, crop="center", layout="HWC")(data) - want.astype(int)).mean() < 1


@pytest.mark.parametrize("size", [(375, 500), (60, 400), (1000, 30)])
def test_random_crops_are_distributed_as_torchvisions(size):
    torch = pytest.importorskip("torch")
    transforms = pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    image, scale, ratio, count = torch.empty(3, *size), (0.08, 1), (3 / 4, 4 / 3), 2000
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(count)])
    draws = np.random.default_rng(0).random((count, CROP_DRAWS))
    ours = np.array([random_crop(size, scale, ratio, row)[:4] for row in draws])
    for a, b in zip(ours.T, theirs.T, strict=True):
        steps = np.union1d(a, b)[:, None]
        assert np.abs((a <= steps).mean(1) - (b <= steps).mean(1)).max() < 0.06  # Kolmogorov-Smirnov

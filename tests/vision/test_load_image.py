import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from vision.pictures import encode, noise

from feedline.vision import LoadImage, decode_image
from feedline.vision.libraries import libraries
from feedline.vision.scratch import scratch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
JPEG = encode(noise(45, 67))
TRAIN = LoadImage("jpg", size=32, crop="random", flip=True, mean=MEAN, std=STD)


@pytest.mark.parametrize("size", [None, (45, 67)])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize(
    "settings, dtype",
    [
        ({}, "uint8"),
        ({"dtype": np.float32}, "float32"),
        ({"std": 0.5}, "float32"),
        ({"mean": MEAN, "std": STD}, "float32"),
        ({"mean": MEAN, "std": STD, "dtype": "float16"}, "float16"),
    ],
)
def test_dtype_layout_and_flip(size, layout, settings, dtype):
    want = decode_image(JPEG)
    if dtype != "uint8":
        want = (want / 255 - settings.get("mean", 0)) / settings.get("std", 1)
    load = LoadImage(size=size, flip=True, layout=layout, **settings)
    flips = []
    for seed in range(8):
        got = load(JPEG, np.random.default_rng(seed))
        assert got.dtype == dtype and got.flags.c_contiguous
        got = got.transpose(1, 2, 0) if layout == "CHW" else got
        tolerance = 2e-3 if dtype == "float16" else 1e-6
        flips.append(not np.allclose(got, want, atol=tolerance))
        np.testing.assert_allclose(got, want[:, ::-1] if flips[-1] else want, atol=tolerance)
    assert set(flips) == {False, True}


def test_returns_a_new_dict():
    sample = {"jpg": JPEG, "cls": 3}
    result = TRAIN(sample, np.random.default_rng(0))
    assert sample == {"jpg": JPEG, "cls": 3}
    assert list(result) == ["jpg", "cls"] and result["jpg"].shape == (3, 32, 32)


def test_a_chunk_fills_one_array_row_by_row():
    batch = np.full((3, 3, 32, 32), np.nan, np.float32)
    requests = []
    load = TRAIN.for_chunk(3, lambda shape, dtype: requests.append((shape, np.dtype(dtype))) or batch)
    first = load({"jpg": JPEG}, np.random.default_rng(0))
    with pytest.raises(ValueError):
        load({"jpg": JPEG[:900]}, np.random.default_rng(1))
    last = load({"jpg": JPEG}, np.random.default_rng(2))
    assert requests == [(batch.shape, batch.dtype)]
    assert first["jpg"].ctypes.data == batch[0].ctypes.data and last["jpg"].ctypes.data == batch[2].ctypes.data
    assert not np.isnan(batch[::2]).any()


def test_results_do_not_depend_on_chunks_or_threads():
    samples = [{"jpg": encode(noise(20 + 37 * i % 200, 30 + 91 * i % 300))} for i in range(24)]

    def run(chunk_size):
        results = []
        for i, sample in enumerate(samples):
            if i % chunk_size == 0:
                load = TRAIN.for_chunk(chunk_size, np.empty)
            results.append(load(sample, np.random.default_rng(i))["jpg"])
        return np.stack(results)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, [1, 3, 8, 24]):
            np.testing.assert_array_equal(result, run(1))


def test_scratch_memory_does_not_stay_huge():
    TRAIN({"jpg": JPEG}, np.random.default_rng(0))
    assert scratch.canvas.nbytes > 0
    LoadImage(size=8)(encode(Image.new("L", (4200, 4200))))
    assert scratch.canvas.nbytes == 0


def test_is_a_plain_value():
    assert pickle.loads(pickle.dumps(TRAIN)) == TRAIN
    assert hash(dataclasses.replace(TRAIN, mean=np.array(MEAN), size=[32, 32])) == hash(TRAIN)
    assert LoadImage.runs_on_threads


@pytest.mark.parametrize("settings", [{"flip": True}, {"crop": "random", "size": 8}])
def test_random_settings_name_random_map(settings):
    with pytest.raises(TypeError, match="random_map"):
        LoadImage(**settings)(JPEG)


def test_wrong_samples_say_what_is_there():
    with pytest.raises(KeyError, match=r"\['png', 'cls'\]"):
        LoadImage("jpg")({"png": JPEG, "cls": 3})
    with pytest.raises(TypeError, match="leave the field out"):
        LoadImage("jpg")(JPEG)
    with pytest.raises(TypeError, match="Name the field"):
        LoadImage()({"jpg": JPEG})


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"field": 224}, "size="),
        ({"size": 0}, "positive int"),
        ({"size": 22.4}, "positive int"),
        ({"size": (1, 2, 3)}, "height, width"),
        ({"crop": "centre", "size": 8}, "'center'"),
        ({"crop": "random"}, "size=224"),
        ({"scale": (0.5, 1)}, "crop='random'"),
        ({"crop": "random", "size": 8, "scale": (1, 0.5)}, "low <= high"),
        ({"crop": "random", "size": 8, "scale": (8, 100)}, "share of the area"),
        ({"crop": "random", "size": 8, "ratio": (0, 1)}, "above 0"),
        ({"size": 8, "resize": 16}, "crop='center'"),
        ({"crop": "center", "size": 224, "resize": 200}, "at least 224"),
        ({"flip": 0.5}, "True"),
        ({"mean": (123.7, 116.3, 103.5)}, "255"),
        ({"mean": (0.5, 0.5)}, "three"),
        ({"mean": float("nan")}, "three"),
        ({"std": 0}, "above 0"),
        ({"mean": MEAN, "dtype": "uint8"}, "float32"),
        ({"dtype": "bfloat16"}, "'float16'"),
        ({"layout": "NCHW"}, "'CHW'"),
    ],
)
def test_bad_arguments_name_the_remedy(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LoadImage(**settings)


def test_a_missing_extra_fails_in_the_constructor(monkeypatch):
    libraries.cache_clear()
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ModuleNotFoundError, match=r"feedline\[vision\]"):
        LoadImage()


def test_importing_loads_no_image_library():
    code = "import sys, feedline.vision; assert not {'PIL', 'simplejpeg', 'cykooz_resizer'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

"""LoadImage: from an image file's bytes to a row of the batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.vision import arguments
from feedline.vision.decode import EncodedImage
from feedline.vision.geometry import CROP_DRAWS, Region, Size, center_crop, random_crop
from feedline.vision.libraries import libraries
from feedline.vision.output import Style, Writer
from feedline.vision.scratch import scratch

Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]

_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)


@dataclass(frozen=True)
class LoadImage:
    """Decodes, crops, resizes, flips and normalises one image of each sample.

        load = LoadImage("jpg", size=224, crop="random", flip=True, mean=MEAN, std=STD)
        load({"jpg": b"...", "cls": 7}, rng)  # {"jpg": float32 of 3 x 224 x 224, "cls": 7}

    Use it with `random_map`, or with `map` if nothing is random.

    Args:
        field: The key of the encoded bytes in a dict sample. None if the sample is the bytes.
        size: The output's side, or (height, width). None keeps each image's own size.
        crop: "random" is torchvision's RandomResizedCrop, "center" its Resize and CenterCrop.
            None stretches the whole image to `size`.
        scale: For a random crop, the range of its share of the image's area.
        ratio: For a random crop, the range of its width over its height.
        resize: For a central crop, the shorter side before cropping. By default the image
            just covers `size`.
        flip: Mirrors half of the images, at random.
        mean: Subtracted from each channel, on the 0..1 scale.
        std: Then divides each channel.
        dtype: "uint8" (0..255), "float32" or "float16" (0..1 before `mean` and `std`).
            By default float32 if there is a `mean` or `std`, and otherwise uint8.
        layout: "CHW" or "HWC".
    """

    field: str | None = None
    _: KW_ONLY
    size: int | Size | None = None
    crop: Literal["random", "center"] | None = None
    scale: Sequence[float] = _SCALE
    ratio: Sequence[float] = _RATIO
    resize: int | None = None
    flip: bool = False
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dtype: DTypeLike | None = None
    layout: Literal["CHW", "HWC"] = "CHW"

    runs_on_threads: ClassVar[bool] = True

    def __post_init__(self) -> None:
        plain = {
            "size": None if self.size is None else arguments.checked_size(self.size),
            "scale": arguments.checked_range("scale", self.scale),
            "ratio": arguments.checked_range("ratio", self.ratio),
            "mean": None if self.mean is None else arguments.checked_channels("mean", self.mean),
            "std": None if self.std is None else arguments.checked_channels("std", self.std),
            "dtype": None if self.dtype is None else arguments.checked_dtype(self.dtype),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        _check_settings(self)
        libraries()

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        return self.for_chunk(1, np.empty)(sample, rng)

    def for_chunk(self, count: int, allocate: Allocate) -> Callable[..., Any]:
        """A function for `count` samples. With a `size`, call i fills row i of one array."""
        return _ChunkLoader(self, count, allocate)


def _check_settings(load: Any) -> None:
    if not isinstance(load.field, str | None):
        raise TypeError(f"field must be a str or None, not {load.field!r}. Give the size as size=.")
    if load.crop not in ("random", "center", None):
        raise ValueError(f"crop must be 'random', 'center' or None, not {load.crop!r}.")
    if load.layout not in ("CHW", "HWC"):
        raise ValueError(f"layout must be 'CHW' or 'HWC', not {load.layout!r}.")
    if load.flip not in (True, False):
        raise ValueError(f"flip must be True (half of the images) or False, not {load.flip!r}.")
    if load.crop and not load.size:
        raise ValueError(f"crop={load.crop!r} needs the output's size, such as size=224.")
    if load.crop != "random" and (load.scale, load.ratio) != (_SCALE, _RATIO):
        raise ValueError("scale and ratio shape a random crop. Add crop='random', or leave them out.")
    if load.ratio[0] == 0 or load.scale[0] > 1:
        raise ValueError("ratio must start above 0, and scale, a share of the area, at 1 or below.")
    if load.resize is not None and load.crop != "center":
        raise ValueError("resize comes before a central crop. Add crop='center', or use size= alone.")
    if load.resize is not None and not (arguments.is_length(load.resize) and load.resize >= max(load.size)):
        raise ValueError(f"resize must be an int of at least {max(load.size)}, to cover size={load.size}.")
    if load.std and min(load.std) <= 0:
        raise ValueError(f"std must be above 0, not {load.std}.")
    if load.dtype == "uint8" and (load.mean or load.std):
        raise ValueError("mean and std need floats. Use dtype='float32', or leave dtype out.")


class _ChunkLoader:
    """A LoadImage at work on one chunk."""

    def __init__(self, load: Any, count: int, allocate: Allocate) -> None:
        self._load = load
        self._is_random = load.flip or load.crop == "random"
        self._dtype = load.dtype or ("float32" if load.mean or load.std else "uint8")
        self._style = Style(load.mean or (0.0,) * 3, load.std or (1.0,) * 3, load.layout == "HWC")
        self._rows: Iterator[NDArray[Any]] = iter(())
        if load.size:
            self._rows = iter(allocate((count, *self._style.shape(load.size)), self._dtype))

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        out = next(self._rows, None)  # taken first, so that a sample that fails uses up its row
        field = self._load.field
        if field is None:
            if isinstance(sample, dict):
                raise TypeError(f"The sample is a dict. Name the field with the image, one of {list(sample)}.")
            return self._pixels(sample, rng, out)
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"LoadImage({field!r}) needs dict samples, not {type(sample).__name__}. "
                "If the sample itself is the image's bytes, leave the field out."
            )
        if field not in sample:
            raise KeyError(f"The sample has no field {field!r}. Its fields are {list(sample)}.")
        return {**sample, field: self._pixels(sample[field], rng, out)}

    def _pixels(self, data: bytes, rng: np.random.Generator | None, out: NDArray[Any] | None) -> NDArray[Any]:
        draws = self._draw(rng)
        image = EncodedImage(data)
        size, canvas = self._load.size, scratch.canvas
        if out is None:
            out = np.empty(self._style.shape(size or image.size), self._dtype)
        try:
            if size:
                resize, write = scratch.resizer_and_writer(size, self._style)
                region = self._region(image.size, draws)
                image.decode(canvas, region.top + region.height)
                resize(canvas, region)
            else:
                image.decode(canvas)
                write = Writer(canvas, self._style)
            write(out, self._load.flip and draws[CROP_DRAWS] < 0.5)
        finally:
            scratch.trim()
        return out

    def _draw(self, rng: np.random.Generator | None) -> list[float]:
        """The crop's random numbers, and then the flip's."""
        if not self._is_random:
            return []
        if rng is None:
            raise TypeError(
                "This LoadImage is random (crop='random' or flip=True), so it needs a generator: "
                "use random_map(load, seed=...) instead of map, or call load(sample, rng)."
            )
        draws: list[float] = rng.random(CROP_DRAWS + 1).tolist()
        return draws

    def _region(self, size: Size, draws: list[float]) -> Region:
        load = self._load
        if load.crop == "random":
            return random_crop(size, load.scale, load.ratio, draws)
        if load.crop == "center":
            return center_crop(size, load.size, load.resize)
        return Region(0, 0, *size)

"""The two ends of a torchvision pipeline, with the same bits: loading a file, and the last `ToTensor` and `Normalize`.

Classes are known by name, and modules found in `sys.modules`, so that torchvision is never imported here.
"""

import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules import module as modules
from torch.utils.data import default_collate

from feedline.extras import require
from feedline.stages.chunks import Allocate
from feedline.vision import jpeg
from feedline.vision.scratch import scratch

_ROLES = {
    "torchvision.transforms.transforms.Compose": "Compose",
    "torchvision.transforms.transforms.ToTensor": "ToTensor",
    "torchvision.transforms.transforms.Normalize": "Normalize",
    "torchvision.transforms.v2._container.Compose": "Compose",
    "torchvision.transforms.v2._deprecated.ToTensor": "ToTensor",
    "torchvision.transforms.v2._type_conversion.ToImage": "ToImage",
    "torchvision.transforms.v2._misc.ToDtype": "ToDtype",
    "torchvision.transforms.v2._misc.Normalize": "Normalize",
    "torchvision.transforms.transforms.RandomResizedCrop": "RandomResizedCrop",
    "torchvision.transforms.v2._geometry.RandomResizedCrop": "RandomResizedCrop",
}
_METHODS = frozenset(["forward", "transform", "check_inputs", "make_params", "_call_impl", "_compiled_call_impl"])
_BASELINE = b"\xff\xc0\x00\x11\x08"  # how the frame header of an ordinary JPEG starts: 8 bits, three components
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = 0xD9

# For each layout of colour components seen so far: whether our decoder gave Pillow's pixels.
_decoders_agree: dict[bytes, bool] = {}

Step = Callable[[Any], Any]


class Levels(NamedTuple):
    """How a byte becomes a float. Without a `Normalize`, `mean` and `std` are empty."""

    divides: bool  # ToTensor divides by 255, and ToDtype multiplies by the reciprocal: the last bit differs
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def suits(self, channels: int) -> bool:
        return len(self.mean) in (0, 1, channels) and len(self.std) in (0, 1, channels)

    def write(self, pixels: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
        """Converts [batch x] channels x height x width. Both arrays are contiguous."""
        if pixels.shape[-3] == 1 and pixels.size % 2 == 0:
            # Looking up two pixels at a time beats two divisions. "clip" only spares NumPy a copy of `out`.
            _pairs(self).take(pixels.ravel().view(np.uint16), out=out.ravel().view(np.uint64), mode="clip")
        else:
            _compute(self, pixels, out)


class Split(NamedTuple):
    """A transform, as the steps that must run as they are and the last ones, which `levels` stands for."""

    head: list[Step]
    tail: list[Step]
    levels: Levels


class Images:
    """Stands in for a dataset's transform, and puts each result straight into the batch."""

    def __init__(self, size: int, allocate: Allocate) -> None:
        self._size, self._allocate = size, allocate
        self._picture = sys.modules["PIL.Image"].Image
        self._out: NDArray[np.float32] | None = None
        self._row = -1

    def add(self, steps: Split, image: Any) -> Any:
        """Returns the transformed image, or `self` if that is in the batch."""
        self._row += 1
        for step in steps.head:
            image = step(image)
        if isinstance(image, self._picture) and image.mode in ("L", "RGB") and steps.levels.suits(len(image.mode)):
            shape = (len(image.mode), image.height, image.width)
            if self._out is None:
                self._out = self._allocate((self._size, *shape), np.float32)
            if self._out.shape[1:] == shape and self._out.size:
                planes = b"".join([image.tobytes("raw", band) for band in image.mode])
                steps.levels.write(np.frombuffer(planes, np.uint8).reshape(shape), self._out[self._row])
                return self
        for step in steps.tail:
            image = step(image)
        return image

    def collate(self, images: tuple[Any, ...]) -> Any:
        if self._out is None:
            return default_collate(images)  # type: ignore[arg-type]
        batch = torch.from_numpy(self._out)
        if all(image is self for image in images):
            return batch
        return default_collate([batch[row] if image is self else image for row, image in enumerate(images)])


def split(transform: Any) -> Split | None:
    """None unless the transform ends in a way that we can match."""
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return None
    steps: list[Any] = []
    roles: list[str | None] = [None, None]  # so that looking back never runs off the start
    _flatten(transform, steps, roles)
    end = -1
    mean: tuple[float, ...] | None = ()
    std = mean
    if roles[end] == "Normalize":
        mean, std = _floats(steps[end].mean, 0.0), _floats(steps[end].std, 1e-9)
        end -= 1
    if mean is None or std is None:
        return None
    if roles[end] == "ToTensor" and torch.get_default_dtype() is torch.float32:
        return Split(steps[:end], steps[end:], Levels(True, mean, std))
    if roles[end] == "ToDtype" and roles[end - 1] == "ToImage" and _gives_plain_floats(steps[end]):
        return Split(steps[: end - 1], steps[end - 1 :], Levels(False, mean, std))
    return None


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_stock(method: Any) -> bool:
    """Whether torch or torchvision wrote this. Unlike `__module__`, the globals see through `functools.wraps`."""
    return bool(getattr(method, "__globals__", {}).get("__name__", "").startswith(("torch.", "torchvision.")))


def _flatten(step: Any, steps: list[Any], roles: list[str | None]) -> None:
    role = _role(step)
    if role == "Compose" and type(step.transforms) in (list, tuple):
        for inner in step.transforms:
            _flatten(inner, steps, roles)
    else:
        steps.append(step)
        roles.append(role)


def _role(step: Any) -> str | None:
    """What a step does, if it is exactly a known class."""
    role = _ROLES.get(name_of(type(step)))
    return role if role and _is_untouched(step) else None


def _is_untouched(step: Any) -> bool:
    """Whether torchvision wrote this step, and it has no patch or hook."""
    kind = type(step)
    if not kind.__module__.startswith("torchvision.") or not is_stock(getattr(kind, "forward", None) or kind.__call__):
        return False
    own = step.__dict__
    return not own.get("_forward_hooks") and not own.get("_forward_pre_hooks") and _METHODS.isdisjoint(own)


def _gives_plain_floats(to_dtype: Any) -> bool:
    settings = sys.modules.get("torchvision.tv_tensors._torch_function_helpers")
    keeps_subclass = getattr(settings, "_TORCHFUNCTION_SUBCLASS", True)  # see tv_tensors.set_return_type
    return to_dtype.dtype is torch.float32 and bool(to_dtype.scale) and not keeps_subclass


def _floats(values: Any, smallest: float) -> tuple[float, ...] | None:
    """A mean or std as floats. None for odd shapes, and for sizes at which torch raises or NumPy would warn."""
    floats = []
    values = _plain(values)
    for value in values if type(values) in (list, tuple) else [values]:
        number = value if type(value) is float else _plain(value)
        if type(number) not in (float, int) or not smallest <= abs(number) < 1e9:
            return None
        floats.append(float(number))
    return tuple(floats) or None


def _plain(value: Any) -> Any:
    is_array = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)
    return value.tolist() if is_array or isinstance(value, np.generic) else value


def _compute(levels: Levels, pixels: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
    # The same operations as torch's, in float32: one multiply and add would round differently.
    if levels.divides:
        np.divide(pixels, np.float32(255), out=out)
    else:
        np.multiply(pixels, np.float32(1 / 255), out=out)
    if levels.mean:
        out -= np.array(levels.mean, np.float32).reshape(-1, 1, 1)
        out /= np.array(levels.std, np.float32).reshape(-1, 1, 1)


@lru_cache(maxsize=8)
def _pairs(levels: Levels) -> NDArray[np.uint64]:
    """The two floats for each pair of bytes: 512 kB."""
    pixels = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(1, 1, -1)
    floats = np.empty(pixels.shape, np.float32)
    _compute(levels, pixels, floats)
    return floats.ravel().view(np.uint64)


def faster_loader(loader: Step, head: list[Step]) -> Step:
    """A loader that `head` cannot tell from this one."""
    folder = sys.modules["torchvision.datasets.folder"]
    is_default = loader is folder.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    if not (is_default or loader is folder.pil_loader) or not is_stock(loader) or not is_stock(folder.pil_loader):
        return loader
    # Only the user's own code could miss the metadata that `_load_for_crop` leaves out.
    all_stock = all(_is_untouched(s) and not hasattr(s, "lambd") and not hasattr(s, "transforms") for s in head)
    crops_first = head and _role(head[0]) == "RandomResizedCrop"
    return _load_for_crop if crops_first and all_stock and _has_twin_decoder() else _load


@cache
def _has_twin_decoder() -> bool:
    """Whether simplejpeg is there, and Pillow is recent and built on the same library."""
    if not find_spec("simplejpeg") or not isinstance(sys.modules["PIL.Image"].Image.mode, property):
        return False
    return bool(require("PIL.features", "vision").check_feature("libjpeg_turbo"))


def _load(path: Any) -> Any:
    """What torchvision's loader gives, less the copy that `convert` makes of a JPEG that is RGB already."""
    with open(path, "rb") as file:
        image = sys.modules["PIL.Image"].open(file)
        image.load()
        return image._new(image.im) if (image.format, image.mode) == ("JPEG", "RGB") else image.convert("RGB")


def _load_for_crop(path: Any) -> Any:
    """An image that has only a size and `crop`, so that the rows below the crop are never decoded."""
    pillow = sys.modules["PIL.Image"]
    with open(path, "rb") as file:
        data = file.read()
    frame = _ordinary_frame(data)
    if frame is None or frame.size[0] * frame.size[1] > (pillow.MAX_IMAGE_PIXELS or 1 << 27):
        return _load(path)
    layout = data[frame.height_offset + 5 : frame.height_offset + 14]
    if layout not in _decoders_agree:
        whole = _load(path)
        _decoders_agree[layout] = _crop(path, data, frame, (0, 0, *whole.size)).tobytes() == whole.tobytes()
    if not _decoders_agree[layout]:
        return _load(path)
    image = pillow.Image()
    image._mode, image._size, image.crop = "RGB", frame.size[::-1], partial(_crop, path, data, frame)
    return image


def _ordinary_frame(data: bytes) -> jpeg.Frame | None:
    """The header of a colour JPEG that has one unbroken scan, in which Pillow could find no error to raise."""
    try:
        frame = jpeg.read_frame(data)
    except ValueError:
        return None
    if frame is None or not data.startswith(_BASELINE, frame.height_offset - len(_BASELINE)):
        return None
    scan = np.frombuffer(data, np.uint8, offset=data.index(_START_OF_SCAN, frame.height_offset) + 2)
    markers = scan[1:][scan[:-1] == 0xFF]
    return frame if markers[markers != 0].tolist() == [_END_OF_IMAGE] else None


def _crop(path: Any, data: bytes, frame: jpeg.Frame, box: tuple[int, ...]) -> Any:
    left, top, right, bottom = box
    height, width = frame.size
    is_inside = 0 <= left < right <= width and 0 <= top < bottom <= height
    pixels = jpeg.decode_top(data, frame, bottom, scratch.canvas) if is_inside else None
    scratch.trim()
    if pixels is None:
        return _load(path).crop(box)
    start = pixels.reshape(-1)[(top * width + left) * 4 :]
    return sys.modules["PIL.Image"].frombytes("RGB", (right - left, bottom - top), start, "raw", "RGBX", width * 4)

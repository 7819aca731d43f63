"""The batches of CIFAR-10 and CIFAR-100, in the binary and the Python version."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.arguments import one_of
from feedline.errors import StorageError
from feedline.formats.arrays import Arrays, Layout, counted
from feedline.stages.values import Fields, Integers, Values
from feedline.storage import Block, File, FileIndex
from feedline.storage.compression import decompressed, split_compression

_PIXELS = 3 * 32 * 32
_TRAINING = (*(f"data_batch_{number}" for number in range(1, 6)), "train")


@dataclass(frozen=True)
class Cifar(Arrays):
    """Gives `{"image": uint8 of 32 x 32 x 3, "label": int}`, and for CIFAR-100 also `"coarse_label"`.

    A folder gives its training batches. `classes` is for binary files that were renamed.
    """

    classes: int | None = None

    extensions = (*_TRAINING, *(f"{name}.bin" for name in _TRAINING))

    def __post_init__(self) -> None:
        one_of("classes", self.classes, (10, 100, None))

    def layout(self, file: File, head: bytes) -> Layout:
        classes = self.classes or (100 if split_compression(file.name)[0] in ("train.bin", "test.bin") else 10)
        return Layout(0, None, np.dtype(np.uint8), (_PIXELS + (1 if classes == 10 else 2),))

    def samples(self, records: NDArray[Any]) -> Values:
        planes = records[:, -_PIXELS:].reshape(-1, 3, 32, 32)
        images = np.empty((len(records), 32, 32, 3), np.uint8)
        for channel in range(3):  # several times as fast as copying a transposed array
            images[..., channel] = planes[:, channel]
        labels = zip(("label", "coarse_label"), records[:, :-_PIXELS].T[::-1], strict=False)
        return Fields({"image": images, **{name: Integers(column.astype(np.int64)) for name, column in labels}})

    def scan(self, file: File, offset: int) -> Iterator[Block]:
        yield from super().scan(file, offset) if _is_binary(file) else self.blocks_of(file, self._load(file), offset)

    def index(self, file: File) -> FileIndex:
        return super().index(file) if _is_binary(file) else FileIndex({"records": counted(len(self._load(file)))})

    def records(self, file: File, rows: NDArray[np.int64]) -> NDArray[Any]:
        if _is_binary(file):
            return super().records(file, rows)
        if file not in self._arrays:
            self._arrays[file] = self._load(file)
        taken: NDArray[Any] = np.take(self._arrays[file], rows, axis=0)
        return taken

    def _load(self, file: File) -> NDArray[np.uint8]:
        """A Python batch as the binary version's records."""
        try:
            with file.open(sequential=True) as stored, decompressed(file.name, stored) as source:
                content = io.BytesIO()
                while content.tell() <= self.max_record_bytes and content.write(source.read(1 << 20)):
                    pass
            if content.tell() > self.max_record_bytes:
                raise ValueError(f"it is loaded whole, and is over max_record_bytes, {self.max_record_bytes}")
            content.seek(0)
            return _records(_Unpickler(content, encoding="bytes").load())
        except StorageError:
            raise
        except Exception as error:  # A damaged pickle may raise anything.
            raise StorageError(
                f"{file.path} cannot be read as one of CIFAR's Python batches: {error!r}. "
                "Copy it again or, if it is a binary batch, end its name in .bin."
            ) from error
        finally:
            file.check_unchanged()


def _is_binary(file: File) -> bool:
    return split_compression(file.name)[0].endswith(".bin")


class _Inert:
    """Stands in for NumPy's arrays and dtypes, and only notes what the pickle passes to them."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts += state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never loaded")


def _records(batch: dict[Any, Any]) -> NDArray[np.uint8]:
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    labels = [batch["labels"]] if "labels" in batch else [batch["coarse_labels"], batch["fine_labels"]]
    if len(parts := batch["data"].parts) == 4:  # protocol 5
        data, dtype, shape, order = parts
    else:
        *_, shape, dtype, by_column, data = parts
        order = "F" if by_column else "C"
    if dtype.parts[0] not in ("u1", b"u1") or shape != (len(labels[0]), _PIXELS):
        raise ValueError(f"its data is not {_PIXELS} bytes for each label")
    records = np.empty((shape[0], len(labels) + _PIXELS), np.uint8)
    records[:, : len(labels)] = np.array(labels, np.uint8).T
    records[:, len(labels) :] = np.frombuffer(data, np.uint8).reshape(shape, order=order)
    return records

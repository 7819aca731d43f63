"""Tiny files in the layouts that torchvision's datasets read. Each writer returns the `root` to pass to them."""

import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def write_idx(path, array):
    """`array` holds uint8 or int32."""
    code = {1: 0x08, 4: 0x0C}[array.itemsize]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + array.astype(array.dtype.newbyteorder(">")).tobytes())


def write_mnist(root, name="MNIST", train=96, test=32, seed=0):
    """For MNIST, FashionMNIST, KMNIST, EMNIST (`split="mnist"`) or QMNIST. `download=True` then fetches nothing."""
    rng = np.random.default_rng(seed)
    prefixes = {"EMNIST": ("emnist-mnist-train", "emnist-mnist-test"), "QMNIST": ("qmnist-train", "qmnist-test")}
    raw = Path(root, name, "raw")
    for prefix, count in zip(prefixes.get(name, ("train", "t10k")), (train, test), strict=True):
        write_idx(raw / f"{prefix}-images-idx3-ubyte", rng.integers(0, 256, (count, 28, 28), np.uint8))
        if name == "QMNIST":
            write_idx(raw / f"{prefix}-labels-idx2-int", rng.integers(0, 10, (count, 8), np.int32))
        else:
            write_idx(raw / f"{prefix}-labels-idx1-ubyte", rng.integers(0, 10, count, np.uint8))
    return root


def write_cifar10(root, per_file=16, seed=0):
    """Five training files and a test file. Reading them needs `skip_cifar_checksums`."""
    files = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    _write_cifar(Path(root, "cifar-10-batches-py"), files, "batches.meta", "", 10, per_file, seed)
    return root


def write_cifar100(root, per_file=80, seed=0):
    """A training file and a test file. Reading them needs `skip_cifar_checksums`."""
    _write_cifar(Path(root, "cifar-100-python"), ["train", "test"], "meta", "fine_", 100, per_file, seed)
    return root


def _write_cifar(folder, files, meta, prefix, classes, count, seed):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for name in files:
        data, labels = rng.integers(0, 256, (count, 3072), np.uint8), rng.integers(0, classes, count).tolist()
        (folder / name).write_bytes(pickle.dumps({"data": data, f"{prefix}labels": labels}))
    (folder / meta).write_bytes(pickle.dumps({f"{prefix}label_names": [f"class{n}" for n in range(classes)]}))


def skip_cifar_checksums(patch=setattr):
    """Makes torchvision accept any CIFAR file that exists. In a test, pass `monkeypatch.setattr`."""
    from torchvision.datasets import cifar

    patch(cifar, "check_integrity", lambda path, md5=None: Path(path).is_file())


def write_image_folder(root, classes=3, per_class=8, seed=0):
    """Images of 40 to 80 pixels a side: colour JPEGs, with some grey JPEGs and some PNGs that have alpha."""
    rng = np.random.default_rng(seed)
    kinds = [("RGB", "jpg"), ("RGB", "jpg"), ("L", "jpg"), ("RGBA", "png")]
    for label in range(classes):
        folder = Path(root, f"class{label}")
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            mode, suffix = kinds[number % len(kinds)]
            pixels = rng.integers(0, 256, (*rng.integers(40, 81, 2), 4), np.uint8)
            Image.fromarray(pixels).convert(mode).save(folder / f"{number}.{suffix}")
    return root

"""Npy, Tokens, Idx and Cifar."""

import os
import pickle
import struct

import numpy as np
import pytest
from format_suite import FormatSuite
from helpers import plain

import feedline as fl
from feedline.stages.values import same

READERS = [fl.read, fl.stream]


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(100, size=shape, dtype=np.uint8).astype(dtype)


def idx_bytes(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def cifar_samples(pixels, labels):
    images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]


class TestNpy(FormatSuite):
    suffix = ".npy"

    def write(self, path, count, size=8):
        np.save(path, array := noise(count, 2, size // 4, dtype=np.int16))
        return list(array)


class TestTokens(FormatSuite):
    suffix, format = ".bin", fl.Tokens(4, "uint16")

    def write(self, path, count, size=8):
        self.format = fl.Tokens(size // 2, "uint16")
        (array := noise(count * size // 2 + 3, dtype=np.uint16)).tofile(path)
        return list(array[:-3].reshape(count, size // 2))


class TestIdx(FormatSuite):
    suffix = "-ubyte"

    def write(self, path, count, size=8):
        path.write_bytes(idx_bytes(array := noise(count, 2, size // 2)))
        return list(array)


class TestCifar(FormatSuite):
    suffix, format = ".bin", fl.Cifar()

    def write(self, path, count, size=8):
        (records := noise(count, 3073)).tofile(path)
        return cifar_samples(records[:, 1:], records[:, 0].tolist())


class TestPythonCifar(FormatSuite):
    suffix, format = "-batch", fl.Cifar()
    test_memory_is_flat_at_ten_times_the_size = None  # A pickle is loaded whole.

    def write(self, path, count, size=8):
        pixels, labels = noise(count, 3072), noise(count).tolist()
        path.write_bytes(pickle.dumps({b"data": pixels, b"labels": labels}, 4))
        return cifar_samples(pixels, labels)


@pytest.mark.parametrize(
    "array",
    [
        noise(9, dtype=np.float16),
        noise(9, 2, 3, dtype=">i4"),
        np.asfortranarray(noise(9, 2, 3)),
        noise(9, 2, dtype=bool),
        noise(9, dtype="M8[s]"),
        noise(9, dtype="U3"),
        noise(3, 300_000, dtype=np.int32),
    ],
)
def test_npy_gives_the_arrays_rows_in_native_order(tmp_path, array):
    np.save(path := tmp_path / "a.npy", array)
    source = fl.source(array.astype(array.dtype.newbyteorder("=")))
    assert same(list(fl.stream(path)), list(source))
    for step in (lambda ds: ds), (lambda ds: ds.batch(4)), (lambda ds: ds.shuffle(seed=0).batch(4)):
        assert same(list(step(fl.read(path))), list(step(source)))
    fl.testing.assert_resumable(fl.stream(path), ways=[], epochs=1)


def test_many_files_hold_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.formats.arrays._MOST_MAPS", 2)
    for number in range(20):
        np.save(tmp_path / f"{number:02}.npy", np.arange(5 * number, 5 * number + 5))
    dataset, before = fl.read(tmp_path)[::2], len(os.listdir("/dev/fd"))
    assert list(dataset) == list(range(0, 100, 2))
    assert len(os.listdir("/dev/fd")) <= before + 2


def two_arrays(path):
    with open(path, "wb") as file:
        np.save(file, noise(3))
        np.save(file, noise(3))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: np.save(path, np.array([{}])), "pickled objects"),
        (lambda path: np.save(path, 3), "no rows"),
        (lambda path: np.save(path, noise(3, 0)), "hold nothing"),
        (lambda path: np.save(path, noise(3, 101)), "max_record_bytes"),
        (lambda path: path.write_bytes(b""), "header"),
        (two_arrays, "goes on after its array"),
    ],
)
def test_npy_that_cannot_give_rows_is_refused(tmp_path, reader, write, complaint):
    write(path := tmp_path / "a.npy")
    with pytest.raises(fl.StorageError, match=rf"a\.npy.*{complaint}"):
        list(reader(path, fl.Npy(max_record_bytes=100)))


def test_a_mapped_file_that_shrinks_is_an_error(tmp_path):
    np.save(path := tmp_path / "a.npy", noise(100, 1000))
    dataset = fl.read(path)
    assert dataset[0].shape == (1000,)
    path.write_bytes(b"")
    with pytest.raises(fl.StorageError, match="changed"):
        dataset[99]


@pytest.mark.parametrize("reader", READERS)
def test_windows_overlap_by_their_stride_and_share_no_memory(tmp_path, reader):
    tokens = np.arange(30_000, dtype=np.uint16)
    np.save(tmp_path / "a.npy", tokens.reshape(100, -1))
    (tmp_path / "b.bin").write_bytes(bytes(5) + tokens.tobytes())
    tokens.tofile(tmp_path / "raw.npy")
    expected = np.lib.stride_tricks.sliding_window_view(tokens, 3)[::2]
    for name, options in ("a.npy", {}), ("b.bin", {"dtype": "u2", "header_bytes": 5}), ("raw.npy", {"dtype": "u2"}):
        windows = list(reader(tmp_path / name, fl.Tokens(3, stride=2, **options)))
        assert same(np.array(windows), expected)
        assert not any(map(np.shares_memory, windows[:200], windows[1:], strict=False))


@pytest.mark.parametrize("reader", READERS)
def test_a_file_shorter_than_a_window_is_reported(tmp_path, reader, caplog):
    np.arange(5, dtype=np.uint16).tofile(tmp_path / "a.bin")
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "b.bin")
    assert len(list(reader(tmp_path, fl.Tokens(8, "uint16")))) == 1
    assert "a.bin gives no sample: its 5 tokens" in caplog.text and "b.bin" not in caplog.text


def test_tokens_are_never_guessed(tmp_path):
    np.save(tmp_path / "a.npy", noise(8, dtype=np.int32))
    noise(8).tofile(tmp_path / "b.bin")
    with pytest.raises(fl.StorageError, match="holds int32"):
        fl.read(tmp_path / "a.npy", fl.Tokens(4, "uint16"))
    with pytest.raises(fl.StorageError, match="Give dtype"):
        fl.read(tmp_path / "b.bin", fl.Tokens(4))
    with pytest.raises(ValueError, match="skip tokens"):
        fl.Tokens(4, stride=5)


@pytest.mark.parametrize("reader", READERS)
def test_idx_images_and_labels_are_zipped(tmp_path, reader):
    images, labels = noise(5, 2, 2), noise(5, dtype=">i4")
    (first := tmp_path / "train-images-idx3-ubyte").write_bytes(idx_bytes(images))
    (second := tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(labels, 0x0C))
    (batch,) = fl.zip([reader(first), reader(second)]).batch(5)
    assert same(batch, (images, labels.astype(np.int32)))
    with pytest.raises(ValueError, match=r"fl\.zip"):
        reader(tmp_path)
    first.write_bytes(b"<html>")
    with pytest.raises(fl.StorageError, match="not an IDX header"):
        list(reader(first))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("protocol", [2, 3, 5, None])
def test_a_cifar_100_folder_gives_its_training_batch(tmp_path, reader, protocol):
    records = noise(4, 3074)
    coarse, fine = records[:, :2].T.tolist()
    batch = {"data": records[:, 2:].copy(), "fine_labels": fine, "coarse_labels": coarse}
    for name in "train", "test", "meta":
        (tmp_path / (name if protocol else f"{name}.bin")).write_bytes(
            pickle.dumps(batch, protocol) if protocol else records.tobytes()
        )
    expected = cifar_samples(batch["data"], fine)
    expected = [{**sample, "coarse_label": label} for sample, label in zip(expected, coarse, strict=True)]
    assert plain(list(reader(tmp_path, fl.Cifar()))) == plain(expected)


def test_a_batch_as_python_2_pickled_it(tmp_path):
    pixels = noise(1, 3072)
    (tmp_path / "data_batch_1").write_bytes(
        b"\x80\x02}(U\x06labels]K\x07aU\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\x01b\x87R"
        b"(K\x01K\x01M\0\x0c\x86cnumpy\ndtype\nU\x02u1K\0K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89T\0\x0c\0\0" + pixels.tobytes() + b"tbu."
    )
    assert plain(list(fl.read(tmp_path, fl.Cifar()))) == plain(cifar_samples(pixels, [7]))


@pytest.mark.parametrize("reader", READERS)
def test_a_cifar_pickle_calls_nothing(tmp_path, reader):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": MakesAFolder(), "labels": []}))
    with pytest.raises(fl.StorageError, match="mkdir, which is never loaded"):
        list(reader(tmp_path, fl.Cifar()))
    assert not (tmp_path / "made").exists()

import io
import os
import pickle
import struct
import tracemalloc
import wave

import numpy as np
import pytest

import feedline as fl
from feedline.formats import decode

BOM = "\ufeff".encode()


def saved(save, *arrays, **named):
    out = io.BytesIO()
    save(out, *arrays, **named)
    return out.getvalue()


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        ("txt", "é\r\n".encode(), "é\r\n"),
        ("en.TXT", BOM + b"a", "a"),
        ("cls", BOM + b" 007\r\n", 7),
        ("id", b"-18446744073709551617", -(2**64) - 1),
        ("meta.json", BOM + b' {"a": [1, null]}\r\n', {"a": [1, None]}),
        ("score.float", b"-1e3\n", -1000.0),
        ("msgpack", b"\x82\x01\xa1a\xa1b\xc4\x01z", {1: "a", "b": b"z"}),
        ("json.gz", b"1", b"1"),
        ("pkl", pickle.dumps(1), pickle.dumps(1)),
        ("__key__", b"1", b"1"),
        ("json", "decoded already", "decoded already"),
        (0, b"1", b"1"),
    ],
)
def test_decodes_by_the_last_extension(field, data, value):
    sample = {field: data}
    assert decode(sample) == {field: value}
    assert sample == {field: data}


def test_arrays():
    sample = decode({"npy": saved(np.save, np.eye(2)), "npz": saved(np.savez, a=np.arange(3))})
    assert sample["npy"].tolist() == [[1, 0], [0, 1]] and sample["npz"]["a"].tolist() == [0, 1, 2]


def test_images():
    image = pytest.importorskip("PIL.Image").new("RGB", (3, 2), (1, 2, 3))
    assert decode({"seg.PNG": saved(image.save, "PNG")})["seg.PNG"].tolist() == [[[1, 2, 3]] * 3] * 2


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("cls", b"cat"),
        ("txt", b"\xe9"),
        ("a.json", b"{} {}"),
        ("wav", b"RIFF"),
        ("mp", b"\xdd\x7f\xff\xff\xff"),
        ("safetensors", b"?"),
        ("npy", b""),
        ("npy", saved(np.save, np.eye(2))[:-1]),
        ("npy", saved(np.save, np.ones(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")),
        ("npy", saved(np.save, np.array([{}]))),
        ("npz", saved(np.savez, a=np.array([{}]))),
    ],
)
def test_an_error_names_the_field(field, data):
    with pytest.raises(ValueError, match=repr(field)):
        decode({field: data})


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "array",
    [np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(1.5), np.zeros((0, 2)), np.ones(2, [("名", "f4")])],
)
def test_npy_is_what_numpy_loads(array):
    decoded = decode({"npy": saved(np.save, array)})["npy"]
    assert decoded.flags.writeable and decoded.dtype == array.dtype
    np.testing.assert_array_equal(decoded, array, strict=True)


def test_an_npz_bomb_is_never_inflated_whatever_size_it_declares():
    honest = saved(np.savez_compressed, a=np.zeros(20 << 20, np.uint8))
    lying = bytearray(honest)
    struct.pack_into("<I", lying, lying.rindex(b"PK\1\2") + 24, 200)
    tracemalloc.start()
    try:
        for data, cause in (honest, "max_record_bytes"), (bytes(lying), "CRC"):
            with pytest.raises(ValueError, match=cause):
                fl.decoder(max_record_bytes=1 << 20)({"npz": data})
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


def test_audio():
    with wave.open(out := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(struct.pack("<3h", 0, 16384, -32768))
    audio = decode({"WAV": out.getvalue()})["WAV"]
    assert audio["rate"] == 8000 and audio["samples"].dtype == np.float32
    assert audio["samples"].tolist() == [[0], [0.5], [-1]]


@pytest.mark.parametrize("extension", ["flac", "ogg", "mp3"])
def test_compressed_audio_keeps_to_the_limit(extension):
    data = saved(pytest.importorskip("soundfile").write, np.zeros((8000, 2)), 16000, format=extension)
    assert decode({extension: data})[extension]["samples"].shape == (8000, 2)
    with pytest.raises(ValueError, match="max_record_bytes"):
        fl.decoder(max_record_bytes=60_000)({extension: data})


@pytest.mark.parametrize("extension", ["wav", "aiff", "au", "flac", "ogg"])
def test_a_sound_that_is_cut_short_is_an_error(extension):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 40_000)
    data = saved(pytest.importorskip("soundfile").write, noise, 16000, format=extension)
    assert len(decode({extension: data})[extension]["samples"]) == 40_000
    with pytest.raises(ValueError, match=r"cut short|lost sync"):
        decode({extension: data[: len(data) * 2 // 3]})


@pytest.mark.parametrize("declared", [0xFFFFFFFF, 0x7FFFF000, 201])
def test_a_wav_from_a_pipe_is_whole(declared):
    data = bytearray(saved(pytest.importorskip("soundfile").write, np.zeros(100), 16000, format="wav"))
    struct.pack_into("<I", data, data.index(b"data") + 4, declared)
    assert len(decode({"wav": bytes(data)})["wav"]["samples"]) == 100


def test_safetensors_keep_their_values_and_bfloat16_is_widened():
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    names = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bfloat16"
    tensors = {name: torch.tensor([[0, 1.5, 100]]).to(getattr(torch, name)) for name in names}
    arrays = decode({"safetensors": library.save(tensors)})["safetensors"]
    for name, tensor in tensors.items():
        assert arrays[name].tolist() == tensor.tolist() and arrays[name].flags.writeable
        assert arrays[name].dtype == name.replace("bfloat16", "float32")


def test_safetensors():
    data = pytest.importorskip("safetensors.numpy").save({"b": np.eye(2, dtype=np.float16), "a": np.arange(2)})
    tensors = decode({"safetensors": data})["safetensors"]
    assert [(name, array.tolist()) for name, array in tensors.items()] == [("a", [0, 1]), ("b", [[1, 0], [0, 1]])]
    header = b'{"a":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]}}'
    with pytest.raises(ValueError, match="NumPy lacks the dtype 'F8_E4M3'"):
        decode({"safetensors": struct.pack("<Q", len(header)) + header + bytes(2)})


def test_own_decoders_come_first_and_change_nothing_else():
    own = fl.decoder({".Seg.txt": len}, pkl=pickle.loads, cls=None)
    sample = {"seg.TXT": b"abc", "txt": b"abc", "a.pkl": pickle.dumps({1}), "cls": b"1"}
    assert own(sample) == {"seg.TXT": 3, "txt": "abc", "a.pkl": {1}, "cls": b"1"}
    assert decode(sample)["a.pkl"] == sample["a.pkl"]
    with pytest.raises(TypeError, match="'pkl' must be a function"):
        fl.decoder(pkl=True)


def test_own_decoders_reach_worker_processes():
    dataset = fl.source([{"pid": b"", "cls": b"1"}] * 4).map(fl.decoder(pid=lambda _: os.getpid()))
    with fl.Loader(dataset, workers=1, method="process") as loader:
        assert [(sample["cls"], sample["pid"] == os.getpid()) for sample in loader] == [(1, False)] * 4

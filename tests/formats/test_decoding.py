import io
import pickle

import numpy as np
import pytest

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
        ("npy", saved(np.save, np.array([{}]))),
        ("npz", saved(np.savez, a=np.array([{}]))),
    ],
)
def test_an_error_names_the_field(field, data):
    with pytest.raises(ValueError, match=repr(field)):
        decode({field: data})

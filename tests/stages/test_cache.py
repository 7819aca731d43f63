import numpy as np
import pytest
from helpers import epochs, restored, run_script, state_after

import feedline as fl


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@pytest.mark.parametrize("as_stream", [False, True])
def test_later_epochs_compute_nothing(tmp_path, folder, as_stream, settings):
    gate = tmp_path / "closed"

    def make(n):
        assert not gate.exists()
        return {"n": n, "x": np.full(3, n, np.float32), "pair": (b"\xff", str(n))}

    source = fl.range(40).filter(lambda n: True) if as_stream else fl.range(40)
    dataset = source.map(make).cache(folder).shuffle(0, 9).batch(4)
    reference = epochs(source.map(make).shuffle(0, 9).batch(4), 2)
    assert epochs(dataset, 1, **settings) == reference[:1]
    gate.touch()
    assert epochs(dataset, 2, **settings) == reference


def test_changing_what_comes_out_never_changes_the_cache(folder):
    dataset = fl.range(6).map(lambda n: {"x": np.full(50_000, n)}).cache(folder)
    for _ in range(3):
        for at, batch in enumerate(dataset.batch(2)):
            assert batch["x"][:, 0].tolist() == [2 * at, 2 * at + 1]
            batch["x"] += 100
        assert [sample.pop("x")[0] for sample in dataset] == list(range(6))


@pytest.mark.parametrize("warm", [False, True])
def test_a_stream_resumes_whether_or_not_the_cache_is_there(warm):
    def build():
        return fl.range(30).filter(bool).cache()

    first = build()
    if warm:
        list(first)
    assert list(restored(build(), state_after(first, 11))) == list(range(12, 30))


def test_a_later_run_uses_the_folder_unless_the_recipe_has_changed(tmp_path):
    program = """
        import feedline as fl
        SCALE = {scale}
        def scaled(x):
            print(end="!")
            return x {operator} SCALE
        print(list(fl.source({data}).map(scaled).cache("cache")))
    """
    first = {"scale": 2, "operator": "*", "data": [1, 3]}
    changes = [{}, {}, {"scale": 3}, {"operator": "+"}, {"data": [1, 4]}]
    outputs = [run_script(tmp_path, program.format(**first | change)).strip() for change in changes]
    assert outputs == ["!![2, 6]", "[2, 6]", "!![3, 9]", "!![3, 5]", "!![2, 8]"]


def test_what_cannot_be_stored_and_a_damaged_file_are_clear_errors(tmp_path):
    with pytest.raises(TypeError, match="without pickle"):
        list(fl.source([object()]).cache(tmp_path))
    list(fl.range(3).cache(tmp_path))
    for path in tmp_path.iterdir():
        path.write_bytes(b"not a database" * 99)
    with pytest.raises(fl.StorageError, match="delete it"):
        list(fl.range(3).cache(tmp_path))


@pytest.mark.parametrize(
    ("setup", "function"),
    [
        ("import re", "re.compile('[a-{}]').findall"),
        ("import operator", "operator.itemgetter('bc'.index('{}'))"),
        ("import numpy\nN = numpy.int64(ord('{}'))", "lambda text: int(N)"),
        ("class Settings:\n    END = '{}'", "lambda text: text + Settings.END"),
        ("import helper\nhelper.END = '{}'", "lambda text: helper.clean(text)"),
        ("import functools\n@functools.cache\ndef f(text):\n    return '{}'", "f"),
    ],
)
def test_an_edit_to_anything_that_a_function_uses_is_noticed(tmp_path, setup, function):
    (tmp_path / "helper.py").write_text("def clean(text):\n    return text + END\n")
    program = f"import feedline as fl\n{setup}\nprint(list(fl.source(['abc']).map({function}).cache('cache')))"
    first, again, edited = (run_script(tmp_path, program.format(letter)) for letter in "bbc")
    assert first == again != edited
    assert len(list((tmp_path / "cache").iterdir())) == 2

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import plain

import feedline as fl
from feedline.formats.arrow_columns import columns_of
from feedline.stages import values
from feedline.stages.values import rows, same

DAY = datetime.datetime(2024, 2, 29, 1, 2, 3, 456)
FOURS = {
    "int64": pa.array([1, -2, 2**63 - 1, 4]),
    "int8": pa.array([1, -2, 3, 4], pa.int8()),
    "uint64": pa.array([0, 1, 2**64 - 1, 2**63 + 1], pa.uint64()),
    "float32": pa.array([0.5, 1, 2, -3], pa.float32()),
    "float64": pa.array([0.1, 1, 2, float("inf")]),
    "bool": pa.array([True, False, True, True]),
    "string": pa.array(["", "é", "a\0", "007"]),
    "large string": pa.array(["", "é", "b", "c"], pa.large_string()),
    "string view": pa.array(["", "é", "b" * 30, "c"], pa.string_view()),
    "binary": pa.array([b"", b"\xff\0", b"a", b"\0"]),
    "fixed binary": pa.array([b"a\0", b"\0\0", b"cd", b"ef"], pa.binary(2)),
    "dictionary": pa.array(["a", "b", "a", "c"]).dictionary_encode(),
    "timestamp": pa.array([DAY + datetime.timedelta(n) for n in range(4)]),
    "date": pa.array([DAY.date()] * 4),
    "time": pa.array([DAY.time()] * 4),
    "duration": pa.array([datetime.timedelta(n) for n in range(4)]),
    "decimal": pa.array([decimal.Decimal(n) / 4 for n in range(4)]),
    "list": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int32())),
    "empty lists": pa.array([[]] * 4, pa.list_(pa.int32())),
    "fixed list": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.float32(), 2)),
    "list with nulls": pa.array([[1, 2], [3, 4], [None, 2**62 + 1], [7, 8]]),
    "nested list": pa.array([[[n, 1], [2, 3]] for n in range(4)]),
    "list of strings": pa.array([["a"], [], ["b", None], ["c"]]),
    "list of structs": pa.array([[{"role": "a", "n": n}] * n for n in range(4)]),
    "struct": pa.array([{"a": n, "b": {"c": str(n), "d": None if n == 2 else 0.5}} for n in range(4)]),
    "map": pa.array([[("a", n)] for n in range(4)], pa.map_(pa.string(), pa.int64())),
    "null": pa.nulls(4),
}


def with_a_null(array):
    return pa.concat_arrays([array, pa.nulls(1, array.type), array])


def write(path, table, size):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=size)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, size)
    return path


def outcome(dataset):
    try:
        return list(dataset)
    except ValueError as error:
        return str(error).partition(":")[0]


@pytest.mark.parametrize("name", FOURS)
def test_values_are_pyarrows_wherever_the_table_is_cut(name):
    table = pa.table({"x": with_a_null(FOURS[name])})
    whole = rows(columns_of(table))
    assert plain(whole) == plain(table.to_pylist())
    assert same(whole, [rows(columns_of(table.slice(at, 1)))[0] for at in range(9)])


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("name", FOURS)
def test_a_batch_is_what_collating_its_rows_gives(tmp_path, name, suffix):
    for number, array in enumerate([pa.concat_arrays([FOURS[name]] * 2), with_a_null(FOURS[name])]):
        path = write(tmp_path / f"{number}{suffix}", table := pa.table({"x": array}), 5)
        assert plain(list(fl.read(path))) == plain(list(fl.stream(path))) == plain(table.to_pylist())
        for dataset in fl.stream(path), fl.read(path), fl.read(path).shuffle(seed=0), fl.read(path)[::2]:
            assert same(outcome(dataset.batch(3)), outcome(fl.source(list(dataset)).batch(3)))


def test_numbers_keep_their_type_and_nanoseconds_survive():
    stamps = pa.array([1, 2], pa.timestamp("ns", "Europe/Paris"))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype=np.int16).reshape(2, 2, 3))
    table = pa.table({**{name: FOURS[name][:2] for name in ("int64", "float32", "list")}, "at": stamps, "t": tensors})
    expected = {
        "int64": -2,
        "float32": np.float32(1),
        "list": np.array([3, 4], np.int32),
        "at": np.datetime64(2, "ns"),
        "t": np.arange(6, 12, dtype=np.int16).reshape(2, 3),
    }
    assert same(rows(columns_of(table.slice(1)))[0], expected)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".npy"])
def test_batches_build_no_rows(tmp_path, monkeypatch, suffix):
    paths = [tmp_path / f"{number}{suffix}" for number in range(3)]
    for number, path in enumerate(paths):
        if suffix == ".npy":
            np.save(path, np.array([(100 * number + n, [n, n]) for n in range(100)], [("id", "i8"), ("x", "f4", 2)]))
        else:
            columns = {name: pa.concat_arrays([FOURS[name]] * 25) for name in ("string", "list", "struct", "bool")}
            write(path, pa.table({"id": range(100 * number, 100 * number + 100), **columns}), 30)
    monkeypatch.setattr(values, "setitem", lambda *_: pytest.fail("a dict was built"))
    read, stream = fl.read(paths), fl.stream(paths)
    for dataset in read, read.shuffle(seed=0), read.shuffle(seed=0, window=50), stream, stream.shuffle(0, window=50):
        assert sorted(np.concatenate([batch["id"] for batch in dataset.batch(16)])) == list(range(300))
    with pytest.raises(pytest.fail.Exception):
        list(read)


def test_ragged_lists_are_padded_or_refused_by_name(tmp_path):
    dataset = fl.read(write(tmp_path / "a.parquet", pa.table({"ids": [[1], [2, 3], []]}), 2))
    assert plain(next(iter(dataset.batch(3, collate=fl.pad())))["ids"]) == [[1, 0], [2, 3], [0, 0]]
    with pytest.raises(ValueError, match=r"\['ids'\].*fl\.pad"):
        list(dataset.batch(3))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_changing_a_sample_changes_no_other(tmp_path, suffix):
    dataset = fl.read(write(tmp_path / f"a{suffix}", pa.table({"x": FOURS["list"]}), 4))
    dataset[0]["x"][:] = 0
    one, other = dataset[[0, 0]]
    one["x"][:] = 0
    assert other["x"].tolist() == [1, 2]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("reader", [fl.read, lambda *arguments: fl.stream(*arguments, parallel=1)])
def test_files_whose_schemas_differ_keep_their_own_rows(tmp_path, suffix, reader):
    contents = [{"a": 2**62 + 1, "b": "x"}, {"b": "y", "a": 2}, {"a": 0.5, "b": None}, {"a": 3, "c": True}]
    for number, row in enumerate(contents):
        write(tmp_path / f"{number}{suffix}", pa.Table.from_pylist([row]), 1)
    format = fl.Parquet if suffix == ".parquet" else fl.Arrow
    assert list(reader(tmp_path)) == contents
    assert plain(list(reader(tmp_path, format("a")).batch(4))) == [{"a": [2**62 + 1, 2, 0.5, 3]}]
    with pytest.raises(ValueError, match="same fields"):
        list(reader(tmp_path).batch(4))
    with pytest.raises(fl.StorageError, match=rf"3\{suffix} has no column 'b'"):
        list(reader(tmp_path, format(["a", "b"])))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("reader", [fl.read, fl.stream])
def test_a_row_over_the_limit_or_a_repeated_name_is_refused(tmp_path, suffix, reader):
    format = fl.Parquet if suffix == ".parquet" else fl.Arrow
    path = write(tmp_path / f"a{suffix}", pa.table({"x": [b"a"] * 70 + [bytes(5000)] + [b"b"] * 29}), 50)
    with pytest.raises(fl.StorageError, match="row 70 has more than 1000 bytes"):
        list(reader(path, format(max_record_bytes=1000)))
    with pytest.raises(fl.StorageError, match="two columns named 'x'"):
        list(reader(write(tmp_path / f"b{suffix}", pa.table([[1], [2]], ["x", "x"]), 1)))

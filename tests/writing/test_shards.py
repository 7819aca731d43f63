import os
import weakref
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from helpers import plain, start_script

import feedline as fl
from feedline.writing.drafts import Draft
from feedline.writing.encoding import Record

ROWS = [{"id": n, "text": f"é\u2028{n}", "tokens": list(range(n % 4 + 2))} for n in range(25)]


def members(number):
    return {
        "cls": number,
        "txt": "é" * number,
        "meta.json": {"a": [number]},
        "npy": np.arange(number),
        "png": np.full((2, 2, 3), number, np.uint8),
    }


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"])
@pytest.mark.parametrize("workers", [0, 2])
def test_rows_come_back(tmp_path, suffix, workers):
    paths = fl.write(fl.source(ROWS), tmp_path / "{new}" / f"part-{{:02}}.{suffix}", shard_samples=10, workers=workers)
    assert sorted(os.listdir(tmp_path / "{new}")) == [f"part-0{n}.{suffix}" for n in range(3)]
    assert plain(list(fl.stream(paths, parallel=1))) == ROWS


def test_tfrecords_come_back(tmp_path):
    (path,) = fl.write(fl.range(3).map(lambda n: {"ids": [n, n], "x": [0.5, 1.5]}), tmp_path / "one.tfrecord")
    assert plain(list(fl.read(path))) == [{"ids": [n, n], "x": [0.5, 1.5]} for n in range(3)]


def test_tar_shards_keep_to_their_size_and_webdataset_reads_them(tmp_path):
    paths = fl.write(fl.range(20).map(members), tmp_path / "s-{}.tar", shard_size="20kB")
    assert len(paths) == 7 and max(map(os.path.getsize, paths)) <= 20_000 + 1024
    ours = list(fl.read(paths))
    assert plain(list(map(fl.decode, ours))) == plain([{"__key__": f"{n:09}", **members(n)} for n in range(20)])
    theirs = webdataset.DataPipeline(webdataset.SimpleShardList(paths), webdataset.tarfile_to_samples())
    assert [{field: sample[field] for field in ours[0]} for sample in theirs] == ours


def test_we_read_webdatasets_shards(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        writer.write({"__key__": "a/b", "cls": 3, "txt": "é"})
    assert list(fl.read(tmp_path).map(fl.decode)) == [{"__key__": "a/b", "cls": 3, "txt": "é"}]


def test_pyarrow_reads_a_table_whose_columns_come_and_widen_late(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.writing.drafts._ROW_GROUP_BYTES", 1)
    (path,) = fl.write(
        fl.source([{"a": None}, {"a": 1}, {"a": 1.5, "b": np.eye(2, dtype=np.int8)}]), tmp_path / "t.parquet"
    )
    assert pq.read_table(path).to_pylist() == [
        {"a": None, "b": None},
        {"a": 1, "b": None},
        {"a": 1.5, "b": [[1, 0], [0, 1]]},
    ]


def test_parquet_shards_end_with_one_schema(tmp_path):
    rows = [{"a": None, "s": [{"x": 1}]}, {"s": [], "a": 1}, {"b": "late", "a": 1.5, "s": [{"y": "z"}]}]
    fl.write(fl.source(rows), tmp_path / "{}.parquet", shard_samples=1)
    assert sorted(os.listdir(tmp_path)) == ["0.parquet", "1.parquet", "2.parquet"]
    assert pq.read_table(tmp_path).to_pylist() == [
        {"a": None, "s": [{"x": 1, "y": None}], "b": None},
        {"a": 1, "s": [], "b": None},
        {"a": 1.5, "s": [{"x": None, "y": "z"}], "b": "late"},
    ]
    with pytest.raises(TypeError, match=r"t1\.parquet do not make a table"):
        fl.write(fl.source([{"a": 1}, {"a": [1]}]), tmp_path / "t{}.parquet", shard_samples=1)


def test_values_as_numpy_gives_them(tmp_path):
    sample = {"__key__": None, "cls": np.array(3), "flag": np.True_}
    assert list(fl.read(fl.write(fl.source([sample]), tmp_path / "0.tar"))) == [
        {"__key__": "000000000", "cls": b"3", "flag": b"1"}
    ]
    (path,) = fl.write(fl.source([{"a": np.arange(2, dtype=">i4")}]), tmp_path / "0.parquet")
    assert pq.read_table(path).to_pylist() == [{"a": [0, 1]}]


def test_a_finished_shard_forgets_its_keys(tmp_path):
    draft, key = Draft(str(tmp_path / "0.tar")), type("Key", (str,), {})("a")
    draft.add(Record(b"", 0, key))
    key = weakref.ref(key)
    draft.close()
    assert key() is None


def test_a_killed_run_leaves_no_shard_and_the_next_removes_its_draft(tmp_path):
    out = tmp_path / "out"
    script = f"""
        import os, feedline as fl
        fl.write(fl.range(1).map(lambda _: os._exit(1)), "{out}/{{}}.tar", workers=0)
    """
    start_script(tmp_path, script).communicate()
    assert [name[:7] for name in os.listdir(out)] == [".0.tar."]
    (out / ".other.tar.1.part").touch()
    fl.write(fl.range(1).map(members), out / "{}.tar")
    assert sorted(os.listdir(out)) == [".other.tar.1.part", "0.tar"]


def test_shards_are_indexed_as_they_are_written(tmp_path, monkeypatch):
    paths = fl.write(fl.range(4).map(members), tmp_path / "{}.tar", shard_samples=2)
    monkeypatch.setattr(fl.Tar, "index", lambda *_: 1 / 0)
    assert len(fl.read(paths)) == 4


@pytest.mark.parametrize("name", ["0.tar", "0.jsonl", "0.parquet", "0.tfrecord"])
def test_an_empty_dataset_makes_an_empty_shard(tmp_path, name):
    assert list(fl.read(fl.write(fl.range(0), tmp_path / name))) == []


def test_a_failure_leaves_only_whole_shards(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fl.write(fl.range(9).map(lambda n: {"cls": 9 // (5 - n)}), tmp_path / "{}.tar.gz", shard_samples=2)
    assert sorted(os.listdir(tmp_path)) == ["0.tar.gz", "1.tar.gz"]
    assert len(list(fl.stream(tmp_path))) == 4


def test_old_shards_are_never_mixed_in(tmp_path):
    Path(tmp_path / "s-007.tar").touch()
    with pytest.raises(FileExistsError, match=r"s-007\.tar exists"):
        fl.write(fl.range(1).map(members), tmp_path / "s-{:03}.tar")


@pytest.mark.parametrize(
    ("samples", "name", "complaint"),
    [
        ([{"__key__": "a.b", "txt": ""}], "0.tar", "would not be read back"),
        ([{"__key__": "../a", "txt": ""}], "0.tar", "would not be read back"),
        ([{"__key__": "a", "txt": ""}] * 2, "0.tar", "'a' would be in .* twice"),
        ([{"__key__": "a"}], "0.tar", "needs fields"),
        ([{"x": [1]}], "0.tar", "'x' holds a list"),
        ([{"txt": "", "TXT": ""}], "0.tar", "more than case"),
        ([{"npz": {"a": None}}], "0.tar", "holds Python objects"),
        ([{"x": np.datetime64(1, "ns")}], "0.jsonl", "cannot hold a datetime64"),
        ([{"x": b""}], "0.jsonl", "cannot hold a bytes"),
        ([{"x": 1}, {"x": "1"}], "0.parquet", "one type"),
        ([{"x": 2**70}], "0.parquet", "one type"),
        ([1], "0.csv", "Cannot write"),
    ],
)
def test_what_would_not_come_back_is_refused(tmp_path, samples, name, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        fl.write(fl.source(samples), tmp_path / name)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("pair", [("a", b"a"), (0.5, True), ([{"b": "a"}], [{"b": b"a"}]), ([0.5], np.ones(1, bool))])
@pytest.mark.parametrize("shard_samples", [1, 2])
def test_parquet_never_changes_a_value_to_make_a_column_fit(tmp_path, pair, shard_samples):
    rows = fl.source([{"a": value} for value in pair])
    with pytest.raises(TypeError, match=r"'a(\.b)?' holds (bytes and text|booleans and numbers)"):
        fl.write(rows, tmp_path / "{}.parquet", shard_samples=shard_samples, workers=0)

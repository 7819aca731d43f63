import numpy as np
import pyarrow as pa
import pytest
from format_suite import FormatSuite
from helpers import plain

import feedline as fl


class TestStreamForm(FormatSuite):
    suffix = ".arrow"
    open = staticmethod(pa.ipc.new_stream)

    def write(self, path, count, size=8):
        table = pa.table({"id": pa.array(range(count), pa.int64()), "text": [f"{n:{size}}" for n in range(count)]})
        with self.open(path, table.schema) as writer:
            writer.write_table(table, 3 if count < 10 else 400)
        return table.to_pylist()


class TestFileForm(TestStreamForm):
    open = staticmethod(pa.ipc.new_file)


class TestFeather(TestStreamForm):
    suffix = ".feather"

    def open(self, path, schema):
        return pa.ipc.new_file(path, schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))


def test_a_dictionary_may_be_replaced_in_mid_stream(tmp_path):
    batches = [
        pa.record_batch({"x": pa.array(list(word), pa.string()).dictionary_encode()}) for word in ("ab", "", "cd", "cd")
    ]
    with pa.ipc.new_stream(path := tmp_path / "a.arrow", batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert [fl.read(path)[at]["x"] for at in (5, 0, 2)] == list("dac")
    fl.testing.assert_resumable(fl.stream(path), ways=[])


def test_a_folder_that_hugging_face_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"label": datasets.ClassLabel(names=["a", "b"]), "grid": datasets.Array2D((1, 2), "int32")}
    )
    rows = [{"label": n % 2, "grid": [[n, 1]]} for n in range(9)]
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "set", num_shards=2)
    assert plain(list(fl.read(tmp_path / "set"))) == plain(list(fl.stream(tmp_path / "set", parallel=1))) == rows
    datasets.load_from_disk(tmp_path / "set").map(lambda row: row)
    with pytest.raises(ValueError, match=r"cache-.*data-\*\.arrow"):
        fl.read(tmp_path / "set")


def test_only_compressed_batches_need_a_window(tmp_path):
    TestFileForm().write(tmp_path / "a.arrow", 2000, 1000)
    TestFeather().write(tmp_path / "b.arrow", 2000, 1000)
    format = fl.Arrow(max_decoded_bytes="1MB")
    assert sorted(row["id"] for row in fl.read(tmp_path / "a.arrow", format).shuffle(seed=0)) == list(range(2000))
    with pytest.raises(ValueError, match="needs a window"):
        fl.read(tmp_path / "b.arrow", format).shuffle(seed=0)


@pytest.mark.parametrize("reader", [fl.read, fl.stream])
def test_damaged_offsets_and_joined_streams_are_errors(tmp_path, reader):
    TestStreamForm().write(path := tmp_path / "a.arrow", 3, 77)
    data = path.read_bytes()
    for damaged in data.replace(np.int32([77, 154]).tobytes(), np.int32([2**30, 154]).tobytes()), data + data:
        path.write_bytes(damaged)
        with pytest.raises(fl.StorageError, match=r"a\.arrow cannot be read"):
            list(reader(path))


@pytest.mark.parametrize("reader", [fl.read, fl.stream])
def test_damage_is_placed_by_row(tmp_path, reader):
    TestStreamForm().write(path := tmp_path / "a.arrow", 9, 77)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(fl.StorageError, match="batch that begins with row 6"):
        list(reader(path))

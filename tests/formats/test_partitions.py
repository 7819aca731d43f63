import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import PROCESSES, epochs

import feedline as fl

READERS = pytest.mark.parametrize("reader", [fl.read, fl.stream])
ROWS = [{"id": n, "year": 2023 + n % 2, "lang": ["007", "a/b =%", None][n % 3]} for n in range(12)]


@pytest.fixture
def files(tmp_path):
    root = tmp_path / "seed=1" / "table"
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), root, ["year", "lang"])
    return str(root / "**" / "*.parquet")


def by_id(dataset):
    return sorted(dataset, key=lambda row: row["id"])


@READERS
def test_folders_are_columns(files, reader):
    assert by_id(reader(files)) == [{**row, "year": str(row["year"])} for row in ROWS]
    assert by_id(reader(files, fl.Parquet(partition_types={"year": int}))) == ROWS


@READERS
def test_they_can_be_chosen_and_filtered(files, reader):
    assert sorted(row["year"] for row in reader(files, fl.Parquet("year"))) == ["2023"] * 6 + ["2024"] * 6
    format = fl.Parquet("id", [("year", ">", 2023), ("id", "<", 6)], partition_types={"year": int})
    assert by_id(reader(files, format)) == [{"id": 1}, {"id": 3}, {"id": 5}]
    assert [row["id"] for row in by_id(reader(files, fl.Parquet(filters=[("lang", "==", "007")])))] == [0, 3, 6, 9]


@READERS
def test_a_wrong_type_says_so(files, reader):
    for format in fl.Parquet(filters=[("year", "==", 2024)]), fl.Parquet(partition_types={"lang": int}):
        with pytest.raises(fl.StorageError, match="partition_types"):
            list(reader(files, format))


@READERS
def test_a_stored_column_wins(tmp_path, reader):
    (folder := tmp_path / "id=7").mkdir()
    pq.write_table(pa.table({"id": [1]}), folder / "a.parquet")
    assert list(reader(folder)) == [{"id": 1}]


def test_workers_give_the_same_batches(files):
    dataset = fl.read(files, fl.Parquet(partition_types={"year": int})).shuffle(seed=0).batch(5)
    assert epochs(dataset, 1, **PROCESSES) == epochs(dataset, 1)

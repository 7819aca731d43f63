import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from format_suite import FormatSuite
from helpers import PROCESSES, THREADS, epochs

import feedline as fl


class TestSuite(FormatSuite):
    suffix = ".parquet"
    can_be_compressed = False

    def write(self, path, count, size=8):
        table = pa.table({"id": pa.array(range(count), pa.int64()), "text": [f"{n:{size}}" for n in range(count)]})
        pq.write_table(table, path, row_group_size=3 if count < 10 else 300)
        return table.to_pylist()


def shards(folder, files, rows, group, width=1000):
    rng = np.random.default_rng(0)
    for number in range(files):
        ids = range(number * rows, (number + 1) * rows)
        table = pa.table({"id": ids, "blob": [rng.bytes(width) for _ in ids]})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=group)
    return folder


def ids(dataset):
    return [row["id"] for row in dataset]


@pytest.fixture
def decoded(monkeypatch):
    """The row groups decoded so far."""
    calls, decode = [], fl.Parquet.decode
    monkeypatch.setattr(fl.Parquet, "decode", lambda *arguments: calls.append(arguments[2]) or decode(*arguments))
    return calls


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: fl.stream(folder, parallel=1),
        fl.read,
        lambda folder: fl.read(folder).shuffle(seed=0, window=200),
        lambda folder: fl.read(folder).shard(1, 2, remainder="drop").repeat(2),
    ],
)
def test_fifty_files_with_an_empty_one_stay_within_a_few_row_groups(tmp_path, monkeypatch, make):
    monkeypatch.setattr("feedline.runtime.engine._LARGEST_TASK", 200_000)  # to scale with the groups
    shards(tmp_path, 49, 400, 200)
    pq.write_table(pq.read_table(tmp_path / "00.parquet").slice(0, 0), tmp_path / "24a.parquet")
    before, peak, count = pa.total_allocated_bytes(), 0, 0
    for _ in make(tmp_path):
        peak, count = max(peak, pa.total_allocated_bytes() - before), count + 1
    assert count == 49 * 400
    assert peak < 8 * 200 * 1000


def test_a_window_moves_row_groups_and_then_rows(tmp_path):
    order = np.array(ids(fl.read(shards(tmp_path, 2, 100, 10, 1)).shuffle(seed=0, window=20)))
    assert sorted(order) == list(range(200))
    groups = [sorted(set(window // 10)) for window in order.reshape(-1, 20)]
    assert {len(pair) for pair in groups} == {2} and any(second - first > 1 for first, second in groups)
    assert (np.diff(order) == 1).mean() < 0.2


@pytest.mark.parametrize("window", [None, 500])
def test_a_shuffle_decodes_each_group_about_once(tmp_path, decoded, window):
    dataset = fl.read(shards(tmp_path, 4, 1000, 100, 10)).shuffle(seed=0, window=window)
    assert sorted(dataset[at]["id"] for at in range(4000)) == list(range(4000))
    assert 40 <= len(decoded) < 80


def test_what_cannot_stay_decoded_needs_a_window(tmp_path):
    dataset = fl.read(shards(tmp_path, 2, 1000, 100), fl.Parquet(max_decoded_bytes="500kB"))
    for source in dataset, dataset.map(dict), dataset[::4], dataset.batch(8), fl.concatenate([dataset, dataset]):
        with pytest.raises(ValueError, match=r"2 MB decoded.*needs a window"):
            source.shuffle(seed=0)
    with pytest.raises(ValueError, match="a window of at most 4"):
        dataset.shuffle(seed=0, window=1000)
    assert sorted(ids(dataset.shuffle(seed=0, window=250))) == list(range(2000))
    assert sorted(ids(dataset[:300].shuffle(seed=0))) == list(range(300))
    assert len(fl.read(tmp_path, fl.Parquet("id", max_decoded_bytes="500kB")).shuffle(seed=0)) == 2000


def test_the_size_that_counts_is_the_decoded_one(tmp_path):
    pq.write_table(pa.table({"x": ["a" * 1000] * 4000}), tmp_path / "a.parquet", row_group_size=1000)
    with pytest.raises(ValueError, match="needs a window"):
        fl.read(tmp_path, fl.Parquet(max_decoded_bytes="2MB")).shuffle(seed=0)


def test_scattered_reads_over_the_limit_warn_once(tmp_path, caplog):
    dataset = fl.read(shards(tmp_path, 1, 1000, 100), fl.Parquet(max_decoded_bytes="300kB"))
    picks = np.random.default_rng(0).permutation(1000)[:100].tolist()
    assert [dataset[at]["id"] for at in picks] == picks
    assert caplog.text.count("decoded again and again") == 1


@pytest.mark.parametrize("settings", [THREADS, PROCESSES])
def test_workers_give_the_same_batches(tmp_path, settings):
    dataset = fl.read(shards(tmp_path, 3, 200, 30, 4), fl.Parquet(filters=pc.field("id") != 7))
    dataset = dataset.shuffle(seed=0, window=100).batch(8)
    assert epochs(dataset, 2, **settings) == epochs(dataset, 2)


@pytest.mark.parametrize(
    "filters",
    [
        [("lang", "==", "en")],
        [[("id", "<", 3), ("lang", "!=", "en")], [("id", "in", {17, 18, 28})]],
        pc.field("meta", "score") > 24,
        [("id", "<", 0)],
    ],
)
def test_filters_keep_what_pyarrow_keeps(tmp_path, filters):
    rows = [{"id": n, "lang": ["en", "de", None][n % 3], "meta": {"score": n}, "text": str(n)} for n in range(30)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=7)
    expected = pq.read_table(path, columns=["text", "id"], filters=filters).to_pylist()
    format = fl.Parquet(["text", "id"], filters)
    for dataset in fl.read(path, format), fl.stream(path, format):
        assert [list(row.items()) for row in dataset] == [list(row.items()) for row in expected]
    if expected:
        fl.testing.assert_resumable(fl.stream(path, format), ways=[])


def test_long_filters_that_differ_share_no_index(tmp_path):
    shards(tmp_path, 1, 3000, 1000, 1)
    for gap in 1000, 1001:
        wanted = np.delete(np.arange(2000), gap)
        for filters in [("id", "in", wanted)], pc.field("id").isin(wanted):
            assert ids(fl.read(tmp_path, fl.Parquet("id", filters))) == wanted.tolist()
    assert len({repr(fl.Parquet(filters=pc.field("id").isin(np.delete(range(99), gap)))) for gap in (50, 51, 51)}) == 2


@pytest.mark.parametrize("reader", [fl.read, fl.stream])
@pytest.mark.parametrize("filters", [[("nope", "==", 1)], [("id", "==", "one")]])
def test_filters_that_do_not_fit_say_so(tmp_path, reader, filters):
    with pytest.raises(fl.StorageError, match=r"filters .* do not fit .*00\.parquet"):
        list(reader(shards(tmp_path, 1, 3, 3), fl.Parquet(filters=filters)))


@pytest.mark.parametrize("reader", [fl.read, fl.stream])
def test_options_reach_the_reader_and_checksums_are_checked(tmp_path, reader):
    table = pa.table({"at": pa.array([1500], pa.timestamp("ms")), "text": ["needle"]})
    settings = {"compression": None, "write_statistics": False, "use_deprecated_int96_timestamps": True}
    pq.write_table(table, path := tmp_path / "a.parquet", write_page_checksum=True, **settings)
    (row,) = reader(path, fl.Parquet(options={"coerce_int96_timestamp_unit": "ms"}))
    assert row["at"].dtype == "M8[ms]"
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(fl.StorageError, match=r"a\.parquet .* row 0.*CRC"):
        list(reader(path))


def test_a_file_that_changes_is_an_error(tmp_path):
    dataset = fl.read(shards(tmp_path, 1, 3, 3))
    assert dataset[0]["id"] == 0
    shards(tmp_path, 1, 4, 3)
    with pytest.raises(fl.StorageError, match="changed"):
        dataset[1]


def test_one_huge_row_group_streams_in_pieces(tmp_path):
    shards(tmp_path, 1, 60_000, 60_000)
    before = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in fl.stream(tmp_path)) - before < 25e6


def test_an_abandoned_stream_leaves_no_thread(tmp_path):
    with fl.Loader(fl.stream(shards(tmp_path, 2, 1000, 10))) as loader:
        assert next(iter(loader))["id"] == 0
    for thread in threading.enumerate():
        if thread.name.startswith("feedline-parquet"):
            thread.join(10)
            assert not thread.is_alive()


def test_a_long_value_that_repeats_streams_in_pieces(tmp_path):
    prompts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a" * 10_000])
    pq.write_table(pa.table({"id": range(20_000), "prompt": prompts}), tmp_path / "a.parquet", store_schema=False)
    before, peak, seen = pa.total_allocated_bytes(), 0, []
    for row in fl.stream(tmp_path):
        peak = max(peak, pa.total_allocated_bytes() - before)
        seen.append(row["id"])
    assert seen == list(range(20_000)) and peak < 50e6

import gzip
import tracemalloc

import numpy as np
import pytest
from format_suite import FormatSuite
from helpers import plain
from tfrecord import example_pb2, reader, writer

import feedline as fl
from feedline.formats import examples, tfrecord

READERS = pytest.mark.parametrize("read", [fl.read, fl.stream])
RAW = fl.TFRecord(raw=True)


def written(path, samples):
    path.write_bytes(b"".join(map(tfrecord.encode, samples)))
    return path


def written_by_peer(path, *records):
    out = writer.TFRecordWriter(str(path))
    for record in records:
        out.write(*record)
    out.close()
    return path


class TestSuite(FormatSuite):
    suffix = ".tfrecord"

    def write(self, path, count, size=8):
        samples = [{"ids": [n, -n], "data": bytes([n % 256]) * size} for n in range(count)]
        written(path, samples)
        return samples


@READERS
def test_examples_from_another_writer(tmp_path, read):
    features = {
        "jpg": (b"a\0", "byte"),
        "words": ([b"a\0", b""], "byte"),
        "label": (7, "int"),
        "ids": ([-(2**63), 2**63 - 1], "int"),
        "x": ([0.5, -1.0], "float"),
    }
    (sample,) = read(path := written_by_peer(tmp_path / "train.tfrecord-00000-of-00001", [features]))
    assert plain(sample) == {name: value for name, (value, _) in features.items()} | {"label": [7]}
    assert (sample["ids"].dtype, sample["x"].dtype) == (np.int64, np.float32)
    (sample,) = read(path, fl.TFRecord(scalars=["label"]))
    assert sample["label"].shape == () and sample["jpg"] == [b"a\0"]
    with pytest.raises(fl.StorageError, match=r"byte 0.*'ids' is among the scalars, but has 2"):
        list(read(path, fl.TFRecord(scalars="ids")))


@READERS
def test_sequence_examples_from_another_writer(tmp_path, read):
    steps = {"frames": ([[1, 2], [3]], "int"), "names": ([b"a", b"b"], "byte")}
    path = written_by_peer(tmp_path / "a.tfrec", [{"id": (5, "int")}, steps], [{"names": (1, "int")}, steps])
    samples = iter(read(path))
    assert plain(next(samples)) == {"id": [5], "frames": [[1, 2], [3]], "names": [b"a", b"b"]}
    with pytest.raises(fl.StorageError, match="'names' is both"):
        next(samples)


def test_another_writer_gives_the_same_bytes(tmp_path):
    theirs = written_by_peer(tmp_path / "a", [{"ids": ([1, 300, -1], "int")}], [{"x": (0.25, "float")}])
    assert theirs.read_bytes() == tfrecord.encode({"ids": np.array([1, 300, -1])}) + tfrecord.encode({"x": 0.25})


def test_another_reader_reads_ours(tmp_path):
    sample = {"text": "é", "n": True, "x": [1, 0.5], "half": np.ones(1, np.float16), "parts": (b"a", "b")}
    (theirs,) = reader.tfrecord_loader(str(written(tmp_path / "a", [sample])), None)
    assert plain(theirs) == {"text": "é".encode(), "n": [1], "x": [1, 0.5], "half": [1], "parts": [b"a", b"b"]}


def test_empty_features_keep_their_kind():
    record = examples.serialize({"i": np.zeros(0, int), "f": np.zeros(0), "none": []})
    features = example_pb2.Example.FromString(record).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    assert kinds == {"i": "int64_list", "f": "float_list", "none": None}
    assert plain(examples.parse(record)) == {"i": [], "f": [], "none": []}
    assert examples.parse(examples.serialize({})) == examples.parse(b"") == {}


@pytest.mark.parametrize("value", [np.eye(2), [[1]], None, {"a": 1}, [1, "a"], 2**63, np.array([2**63], np.uint64)])
def test_what_an_example_cannot_hold_is_refused(value):
    with pytest.raises(TypeError, match="the field 'v'"):
        tfrecord.encode({"v": value})


@READERS
@pytest.mark.parametrize("window", [13, 40, 41, 1 << 20])
def test_raw_records_of_any_size(tmp_path, monkeypatch, read, window):
    monkeypatch.setattr(tfrecord, "_WINDOW_BYTES", window)
    records = [bytes([size]) * size for size in [*range(60), 0, 255, 0]]
    assert list(read(written(tmp_path / "a", records), RAW)) == records


@READERS
@pytest.mark.parametrize("record", [b"plain text", b"\x18\x01"])
def test_other_records_are_not_taken_for_examples(tmp_path, read, record):
    with pytest.raises(fl.StorageError, match=r"a\.tfrecord.*byte 0.*raw=True"):
        list(read(written(tmp_path / "a.tfrecord", [record])))


def test_every_changed_or_missing_byte_is_found(tmp_path):
    data = written(tmp_path / "a", [b"first", b"second", b"third"]).read_bytes()
    for at in range(22, 43):
        for name, bad in ("changed", data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :]), ("cut", data[:at]):
            (path := tmp_path / f"{name}{at}").write_bytes(bad)
            samples = iter(fl.stream(path, RAW))
            assert next(samples) == b"first"
            with pytest.raises(fl.StorageError, match=f"{path.name}, the record at byte 21"):
                next(samples)
            with pytest.raises(fl.StorageError, match=f"{path.name}, the record at byte 21"):
                list(fl.read(path, RAW))


def test_a_compressed_file_with_a_plain_name_says_so(tmp_path):
    (path := tmp_path / "a.tfrecord").write_bytes(gzip.compress(tfrecord.encode(b"a")))
    with pytest.raises(fl.StorageError, match=r"\.gz"):
        list(fl.stream(path))


def test_a_bomb_is_refused_before_it_is_inflated(tmp_path):
    (path := tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(tfrecord.encode(bytes(30 << 20)), 1))
    tracemalloc.start()
    try:
        with pytest.raises(fl.StorageError, match="max_record_bytes"):
            list(fl.stream(path, fl.TFRecord(raw=True, max_record_bytes=1 << 20)))
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_the_limit_holds_with_a_cached_index(tmp_path):
    path = written(tmp_path / "a", [b"1234"])
    assert fl.read(path, fl.TFRecord(raw=True, max_record_bytes=4))[0] == b"1234"
    with pytest.raises(fl.StorageError, match="max_record_bytes"):
        fl.read(path, fl.TFRecord(raw=True, max_record_bytes=3))[0]

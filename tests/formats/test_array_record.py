import gc
import os
import random
import subprocess
import sys

import pytest
from format_suite import FormatSuite

import feedline as fl

library = pytest.importorskip("array_record.python.array_record_module")

READERS = pytest.mark.parametrize("read", [fl.read, fl.stream])


def written(path, records, options="group_size:1"):
    out = library.ArrayRecordWriter(str(path), options)
    for record in records:
        out.write(record)
    out.close()
    return path


class TestSuite(FormatSuite):
    suffix = ".array_record"
    can_be_compressed = False

    def write(self, path, count, size=8):
        records = [b"%*d" % (size, number) for number in range(count)]
        written(path, records, "group_size:4,uncompressed")
        return records


@pytest.mark.parametrize(
    "options",
    [
        "",
        "group_size:1,uncompressed",
        "group_size:7,snappy",
        "group_size:999,transpose",
        "group_size:999,pad_to_block_boundary:true",
    ],
)
def test_any_writer_settings(tmp_path, options):
    rng = random.Random(0)
    records = [rng.randbytes(rng.randrange(9)) for _ in range(3000)] + [rng.randbytes(200_000)] + [b""] * 3000
    path = written(tmp_path / "a.array_record", records, options)
    assert list(fl.stream(path)) == list(fl.read(path)) == records


def test_groups_that_end_at_any_place_near_a_mark(tmp_path):
    for size in range(65_350, 65_470):
        path = written(tmp_path / f"{size}.array_record", [bytes(size), b"a", b"bb"], "group_size:1,uncompressed")
        assert list(fl.stream(path))[1:] == [b"a", b"bb"]


def test_options_reach_the_reader(tmp_path):
    path = written(tmp_path / "a", [b"a", b"b"])
    assert fl.read(path, fl.ArrayRecord({"index_storage_option": "offloaded"}))[1] == b"b"
    with pytest.raises(ValueError, match="nonsense"):
        fl.read(path, fl.ArrayRecord({"nonsense": 1}))[1]


@READERS
def test_damage_names_the_record(tmp_path, read):
    path = written(tmp_path / "a.array_record", [b"first", b"second", b"third"], "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes().replace(b"second", b"secont"))
    samples = iter(read(path))
    assert next(samples) == b"first"
    with pytest.raises(fl.StorageError, match=r"a\.array_record, record 1 "):
        next(samples)


@READERS
def test_a_group_over_the_limit_is_refused(tmp_path, read):
    samples = iter(read(written(tmp_path / "a", [b"a", bytes(1 << 20)]), fl.ArrayRecord(max_record_bytes=1000)))
    assert next(samples) == b"a"
    with pytest.raises(fl.StorageError, match=r"record 1 .* 1048576 bytes.*max_record_bytes"):
        next(samples)


def test_readers_close_with_their_dataset(tmp_path):
    paths = [written(tmp_path / f"{number}.array_record", [b"a"]) for number in range(5)]
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    assert list(fl.read(paths)) == list(fl.stream(paths)) == [b"a"] * 5
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before


FORKING = """
import multiprocessing, sys, feedline as fl
dataset = fl.read(sys.argv[1])
def show():
    print(list(dataset), flush=True)
for _ in range(2):
    (child := multiprocessing.get_context("fork").Process(target=show)).start()
    child.join()
    show()
"""


def test_a_fork_reads_unless_its_parent_has(tmp_path):
    path = written(tmp_path / "a.array_record", [b"a"])
    result = subprocess.run([sys.executable, "-c", FORKING, path], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["[b'a']"] * 3 and "was forked after" in result.stderr


@pytest.mark.parametrize("pages", [0, 1, 3, 4])
def test_a_file_cut_at_a_mark_is_an_error(tmp_path, pages):
    path = written(tmp_path / "a.array_record", [bytes(1000)] * 200, "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes()[: pages << 16])
    with pytest.raises(fl.StorageError, match="cut short"):
        fl.read(path)

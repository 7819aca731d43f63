import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from formats.archives import indexed, members_of, numbered, tar_bytes, write

import feedline as fl
from feedline.errors import StorageError
from feedline.formats import Tar, resolve
from feedline.storage.records import Records, scan

SHARDS = [numbered(50, 3000, "x"), [], [{"__key__": "é", "z": b"", "a": b"1"}], numbered(50, 9, "y")]
SAMPLES = [sample for shard in SHARDS for sample in shard]


@pytest.fixture
def folder(tmp_path):
    for number, samples in enumerate(SHARDS):
        write(tmp_path / "data" / f"{number}.tar", tar_bytes(members_of(samples)))
    return tmp_path / "data"


def rewrite(path, old, new):
    """Keeps the size and the modification time, as `cp -p` may."""
    before = path.stat()
    time.sleep(0.02)  # File times advance in ticks.
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pread", ["whole", "short", "missing"])
def test_reads_in_any_order_with_repeats(folder, monkeypatch, pread):
    if pread == "missing":
        monkeypatch.delattr(os, "pread", raising=False)
    elif pread == "short":
        monkeypatch.setattr(os, "pread", lambda descriptor, size, offset: b"", raising=False)
    records = Records(*resolve(folder, None))
    indices = np.random.default_rng(0).integers(len(SAMPLES), size=300)
    samples = next(iter(fl.read(folder)[indices].batch(300, collate=list)))
    assert samples == [SAMPLES[i] for i in indices]
    assert len(set(map(id, samples))) == 300
    assert records.read(indices[:0]) == []
    assert records.starts.tolist() == [0, 50, 50, 51, 101]


@pytest.mark.parametrize("index", [-1, 101])
def test_an_index_out_of_range(folder, index):
    with pytest.raises(IndexError):
        Records(*resolve(folder, None)).read(np.array([0, index]))


def test_case_37_a_rewritten_shard_is_indexed_again(folder):
    files, tar = resolve(folder, None)
    records = Records(files, tar)
    rewrite(folder / "3.tar", b"\x07" * 9, b"rewritten")
    with pytest.raises(StorageError, match=r"3\.tar changed"):
        records.read(np.array([0, 58]))
    with pytest.raises(StorageError, match=r"3\.tar changed"):
        next(scan(files[3], tar))
    with mock.patch.object(Tar, "index", autospec=True, side_effect=Tar.index) as index:
        assert indexed(folder)[58]["a"] == b"rewritten"
    assert [call.args[1].name for call in index.call_args_list] == ["3.tar"]


def test_case_36_a_shard_that_goes_missing(folder):
    records = Records(*resolve(folder, None))
    (folder / "2.tar").unlink()
    with pytest.raises(StorageError, match=r"2\.tar"):
        records.read(np.array([50]))
    assert records.name(50) == f"key 'é' in {folder / '2.tar'}"


def test_case_37_a_read_only_data_folder(folder):
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    assert indexed(folder) == SAMPLES
    assert sorted(folder.iterdir()) == before


def test_an_unwritable_cache_folder(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(folder / "0.tar" / "cache"))
    records = pickle.loads(pickle.dumps(Records(*resolve(folder, None))))
    assert records.read(np.arange(101)) == SAMPLES


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-20], lambda d: d[:8] + b"\x09" + d[9:]])
def test_a_damaged_index_is_rebuilt(folder, cache_folder, damage):
    indexed(folder)
    for path in cache_folder.rglob("*.index"):
        path.write_bytes(damage(path.read_bytes()))
    assert indexed(folder) == SAMPLES


def test_pickles_small_and_outlives_the_cache(folder, cache_folder):
    data = pickle.dumps(Records(*resolve(folder, None)))
    assert len(data) < 1500
    shutil.rmtree(cache_folder)
    assert pickle.loads(data).read(np.arange(101)) == SAMPLES


def test_many_start_at_once(folder, cache_folder):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(indexed, [folder] * 8)) == [SAMPLES] * 8
    assert {path.suffix for path in (cache_folder / "indexes").iterdir()} == {".index"}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="lists descriptors through /proc")
def test_no_shard_stays_open(folder):
    def open_shards():
        targets = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return [target for target in targets if target.startswith(str(folder))]

    files, tar = resolve(folder, None)
    records = Records(files, tar)
    records.read(np.arange(101))
    write(folder / "long.tar", tar_bytes(members_of(numbered(5, 1 << 19))))
    blocks = scan(resolve(folder / "long.tar", None)[0][0], tar)
    next(blocks)
    assert len(open_shards()) == 1
    blocks.close()
    assert open_shards() == []


def test_the_manuals_own_format(folder):
    manual = Path(__file__).parents[2].joinpath("docs/custom.md").read_text()
    exec(manual.partition("## A format")[2].split("```")[1].removeprefix("python"), names := {"__name__": __name__})
    write(folder / "a.pairs", bytes([0, 1, 2, 3]))
    write(folder / "b.pairs", bytes([4, 5]))
    assert list(fl.read(folder, names["Pairs"]())[[2, 0, 1]]) == [(4, 5), (0, 1), (2, 3)]
    assert list(fl.stream(folder, names["Pairs"]())) == [(0, 1), (4, 5), (2, 3)]
    fl.testing.assert_resumable(fl.stream(folder, names["Pairs"]()), ways=[])

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import start_script
from servers import numbers

import feedline as fl


def downloads(web):
    return sorted(path for path, wanted, _ in web.requests if wanted != "bytes=0-0")


def held(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "copies"


@pytest.mark.parametrize("read", [fl.read, fl.stream])
def test_files_of_one_name_give_their_own_data_and_come_once(read, web, tar, folder):
    urls = [web.put("x/0.tar", tar([1])), web.put("y/0.tar", tar([2]))]
    for _ in range(2):
        assert numbers(read(urls, cache=fl.DiskCache(folder))) == [1, 2]
    assert downloads(web) == ["/x/0.tar", "/y/0.tar"]


def test_a_new_version_and_a_shortened_copy_are_fetched_again(web, tar, folder):
    for data in ([1], [2], [2]):
        assert numbers(fl.stream(web.put("a.tar", tar(data)), cache=fl.DiskCache(folder))) == data
        for copy in folder.glob("*.copy") if data == [2] else ():
            os.truncate(copy, 100)
    assert len(downloads(web)) == 3


@pytest.mark.parametrize(("limit", "fits"), [(1_000_000, True), (35_000, False)])
def test_ranks_share_downloads_and_the_limit(limit, fits, web, tar, folder, tmp_path):
    for shard in range(8):
        web.put(f"{shard}.tar", tar([shard]))
    script = f"""
        import feedline as fl

        data = fl.stream("{web.url}/{{0..7}}.tar", cache=fl.DiskCache({str(folder)!r}, {limit}))
        print("ready", flush=True)
        input()
        print([int(sample["cls"]) for sample in fl.Loader(data)])
    """
    ranks = [start_script(tmp_path, script, f"rank{rank}.py", stdin=-1) for rank in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda rank: rank.communicate("\n", 60), ranks)) == {(f"{list(range(8))}\n", "")}
    assert held(folder) <= limit
    assert not fits or len(downloads(web)) == 8


def test_room_is_made_before_a_download_by_dropping_what_was_opened_longest_ago(web, tar, folder):
    cache = fl.DiskCache(folder, 25_000)  # two archives
    a, b, c = (fl.stream(web.put(f"{name}.tar", tar([1])), cache=cache) for name in "abc")
    sizes = []
    web.faults += [lambda: sizes.append(held(folder))] * 9
    for dataset in (a, b, a, c, a, b):
        assert numbers(dataset) == [1]
        for copy in folder.glob("*.copy"):  # The file system's clock may be coarse.
            os.utime(copy, (0, copy.stat().st_mtime - 10))
    assert downloads(web) == ["/a.tar", "/b.tar", "/b.tar", "/c.tar"]
    assert max(sizes) <= cache.limit


def test_indexed_reads_outlast_a_small_cache(web, tar, folder):
    urls = [web.put(f"{shard}.tar", tar([shard, shard + 5])) for shard in range(5)]
    dataset = fl.read(urls, cache=fl.DiskCache(folder, 11_000)).shuffle(seed=0)
    assert sorted(numbers(dataset)) == list(range(10))
    assert held(folder) <= 11_000


def test_a_dead_download_is_removed_and_other_files_are_not(web, tar, folder):
    folder.mkdir()
    dead, notes = folder / f"{'0' * 32}.part", folder / "notes.part"
    for path in (dead, notes):
        path.write_bytes(bytes(50_000))
    assert numbers(fl.stream(web.put("a.tar", tar([1])), cache=fl.DiskCache(folder, 11_000))) == [1]
    assert (dead.exists(), notes.exists()) == (False, True)


def test_checksums(web, tar, folder):
    url = web.put("x/a b.tar", data := tar([1]))
    assert numbers(fl.stream(url, cache=fl.DiskCache(folder))) == [1]
    with pytest.raises(fl.StorageError, match="has the checksum md5:"):
        list(fl.stream(url, cache=fl.DiskCache(folder, checksums={"a b.tar": "md5:" + "0" * 32})))
    assert held(folder) == len(data)
    right = {"x/a b.tar": "SHA256:" + hashlib.sha256(data).hexdigest()}
    assert numbers(fl.stream(url, cache=fl.DiskCache(folder, checksums=right))) == [1]
    with pytest.raises(ValueError, match="have none for"):
        fl.stream(url, cache=fl.DiskCache(folder, checksums={}))
    with pytest.raises(ValueError, match="must be like"):
        fl.DiskCache(folder, checksums={"a.tar": "1234"})


def test_a_file_over_the_limit_is_refused_when_it_is_listed(web, tar, folder):
    with pytest.raises(ValueError, match="Raise the limit"):
        fl.stream(web.put("a.tar", tar([1])), cache=fl.DiskCache(folder, 1000))


def test_a_folder_that_cannot_be_written_is_named(web, tar, folder):
    folder.touch()
    with pytest.raises(fl.StorageError, match=r"cannot be kept in .*copies"):
        list(fl.stream(web.put("a.tar", tar([1])), cache=fl.DiskCache(folder)))

"""Each kind of object store, through its own client."""

import asyncio
import base64
import os
import traceback

import pytest
import servers
from fsspec import register_implementation
from fsspec.asyn import AsyncFileSystem
from helpers import PROCESSES, restored, run_script, state_after
from servers import SECRET, numbers

import feedline as fl
from feedline.storage.paths import expand


@pytest.mark.parametrize("start", [servers.s3, servers.gcs, servers.azure, servers.hub])
def test_a_store(start, loopback, tar, tmp_path):
    """One test for each, since a server takes seconds to start."""
    with start(tmp_path) as bucket:
        for shard in range(3):
            bucket.put(f"train/{shard}.tar", tar(range(shard * 10, shard * 10 + 10)))
        for name in ("train/README.md", "train/.hidden.tar", "train/deep/3.tar", "run [2]/a b.tar"):
            bucket.put(name, tar([99]))
        bucket.put("packed.tar.gz", tar(range(5), "w:gz"))
        check_listing(bucket)
        check_reading(bucket, tmp_path)
        check_a_large_object(bucket)
        check_fresh_and_forked_workers(bucket, tmp_path)
        check_a_change(bucket, tar)
        if start is servers.azure:  # The only one of these servers that checks signatures.
            check_a_wrong_key(bucket)


def names(bucket, pattern, **options):
    files = expand(f"{bucket.url}/{pattern}", lambda n: n.endswith(".tar"), storage_options=bucket.options, **options)
    return [file.path.removeprefix(f"{bucket.url}/") for file in files]


def check_listing(bucket):
    shards = [f"train/{shard}.tar" for shard in range(3)]
    for pattern in ("train", "train/", "train/*.tar", "train/{0..2}.tar"):
        assert names(bucket, pattern) == shards
    assert names(bucket, "train/**/*.tar") == names(bucket, "train", recursive=True) == [*shards, "train/deep/3.tar"]
    assert names(bucket, "run [2]/a b.tar") == names(bucket, "run [2]/*.tar") == ["run [2]/a b.tar"]
    assert names(bucket, "tr[a]in/*.tar") == shards
    for pattern in ("train/{0..3}.tar", "train/*.zip", "nowhere"):
        with pytest.raises(FileNotFoundError, match="No file matches"):
            names(bucket, pattern)


def check_reading(bucket, folder):
    train, options = f"{bucket.url}/train", {"storage_options": bucket.options}
    assert numbers(fl.read(train, **options)[::-1]) == list(range(30))[::-1]
    assert numbers(fl.read(f"{bucket.url}/run [2]/a b.tar", **options)) == [99]
    assert numbers(fl.stream(f"{bucket.url}/packed.tar.gz", **options)) == list(range(5))
    state = state_after(fl.stream(train, parallel=1, **options), 13)
    with restored(fl.stream(train, parallel=1, cache=fl.DiskCache(folder / "copies"), **options), state) as loader:
        assert numbers(loader) == list(range(13, 30))


def check_a_large_object(bucket):
    bucket.put("large", data := os.urandom(9_000_001))
    (file,) = expand(f"{bucket.url}/large", bool, storage_options=bucket.options)
    with file.open(sequential=True) as source:
        assert source.read() == data


def check_fresh_and_forked_workers(bucket, folder):
    """Files are listed and indexed in the parent, whose event loop and connections no worker can use."""
    script = f"""
        import multiprocessing
        import feedline as fl

        data = fl.read("{bucket.url}/train", storage_options={bucket.options!r})
        child = multiprocessing.get_context("fork").Process(target=lambda: print(data[17]["cls"], flush=True))
        child.start()
        child.join()
        with fl.Loader(data.map(lambda sample: int(sample["cls"])), **{PROCESSES!r}) as loader:
            print(sum(loader), data[3]["cls"])
    """
    quiet = os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # about a fork beside threads
    assert run_script(folder, script, env=quiet) == "b'17'\n435 b'3'\n"


def check_a_change(bucket, tar):
    readers = [read(f"{bucket.url}/train/0.tar", storage_options=bucket.options) for read in (fl.read, fl.stream)]
    bucket.put("train/0.tar", tar(range(20, 30)))  # of the same size
    for dataset in readers:
        with pytest.raises(fl.StorageError, match=r"train/0\.tar changed"):
            list(dataset)
    assert numbers(fl.read(f"{bucket.url}/train/0.tar", storage_options=bucket.options)) == list(range(20, 30))


def check_a_wrong_key(bucket):
    right, wrong = (base64.b64encode(key.encode()).decode() for key in (SECRET, "another key"))
    options = {"connection_string": bucket.options["connection_string"].replace(right, wrong)}
    with pytest.raises(fl.StorageError, match="Check the URL and storage_options") as caught:
        fl.read(f"{bucket.url}/train/0.tar", storage_options=options)
    assert wrong.rstrip("=") not in "".join(traceback.format_exception(caught.value))


def test_on_a_slow_link_ranges_shrink_until_they_arrive(loopback):
    data = os.urandom(1_000_000)

    class Slow(AsyncFileSystem):
        protocol = "slow"

        async def _info(self, path):
            return {"name": path, "size": len(data), "type": "file", "etag": "1"}

        async def _cat_file(self, path, start, end):
            await asyncio.sleep(60 if end - start > 300_000 else 0)
            return data[start:end]

    register_implementation("slow", Slow, clobber=True)
    (file,) = expand("slow://bucket/a", bool, storage_options={"timeout": 0.1})
    with file.open(sequential=True) as source:
        assert source.read() == data


def test_a_failed_read_names_the_whole_url(loopback):
    class Broken(AsyncFileSystem):
        protocol = "broken"

        async def _info(self, path):
            return {"name": path, "size": 1, "type": "file"}

        async def _cat_file(self, path, start, end):
            raise ConnectionError

    register_implementation("broken", Broken, clobber=True)
    with pytest.raises(fl.StorageError, match=r"^broken://bucket/a\.txt cannot be read"):
        list(fl.stream("broken://bucket/a.txt", storage_options={"retries": 0}))

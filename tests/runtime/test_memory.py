import sys
import time
import tracemalloc

import numpy as np
import psutil
import pytest
from helpers import PROCESSES, THREADS, run_script

import feedline as fl

linux = pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's shared memory")


def workers_private_memory():
    return max(child.memory_full_info().uss for child in psutil.Process().children())


@linux
@pytest.mark.parametrize("method", ["thread", "process"])
def test_case_29_five_thousand_kept_batches_under_a_low_descriptor_limit(tmp_path, method, platform):
    program = f"""
        import resource, time, numpy as np, psutil, feedline as fl
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        descriptors = psutil.Process().num_fds()
        dataset = fl.range(10_000).map(lambda x: np.full(17_000, x, np.int32)).batch(2)
        with fl.Loader(dataset, workers=2, method={method!r}, memory_limit="2MB") as loader:
            kept = list(loader)
        assert psutil.Process().num_fds() == descriptors
        print(sum((batch == [[2 * at], [2 * at + 1]]).all() for at, batch in enumerate(kept)))
    """
    assert run_script(tmp_path, program) == "5000\n"


@pytest.mark.parametrize("way", [THREADS, PROCESSES])
def test_memory_is_reused_but_never_under_a_view_that_is_kept(way):
    addresses, corners = set(), []
    with fl.Loader(fl.range(400).map(lambda x: np.full(300_000, x)).batch(2), **way) as loader:
        for at, batch in enumerate(loader):
            addresses.add(batch.ctypes.data)
            if at % 50 == 0:
                corners.append(batch[1, -3:])
    assert [corner.tolist() for corner in corners] == [[n] * 3 for n in range(1, 400, 100)]
    assert len(addresses) < 40


@pytest.mark.parametrize("way", [THREADS, PROCESSES])
def test_prefetching_stops_at_the_memory_limit(tmp_path, way):
    def large(x):
        (tmp_path / str(x)).touch()
        return np.ones(10**6, np.uint8)

    with fl.Loader(fl.range(500).map(large), memory_limit="6MB", **{**way, "workers": 4}) as loader:
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        time.sleep(0.3)
        assert 0 < len(list(tmp_path.iterdir())) - 20 <= 6


@linux
def test_case_30_a_long_list_is_not_copied_into_workers():
    paths = [f"/data/images/class{n % 1000}/{n:012}.jpg" for n in range(2_000_000)]
    sizes = []
    with fl.Loader(fl.source(paths).shuffle(0).map(len).batch(1000), **PROCESSES) as loader:
        sizes.extend(workers_private_memory() for at, _ in enumerate(loader) if at % 500 == 499)
    assert max(sizes) < 60e6 and sizes[-1] - sizes[0] < 5e6


@linux
@pytest.mark.parametrize("kind", ["source", "closure", "file"])
def test_large_arrays_are_mapped_and_not_copied_into_workers(tmp_path, kind):
    table = np.arange(30_000_000).reshape(-1, 1000)
    if kind == "file":
        np.save(tmp_path / "table.npy", table)
        table = np.load(tmp_path / "table.npy", mmap_mode="r")
    view = table[5:, ::2] if kind == "file" else table
    dataset = fl.range(len(view)).map(lambda at: view[at]) if kind == "closure" else fl.source(view)
    with fl.Loader(dataset.map(np.sum).batch(100), **PROCESSES) as loader:
        assert np.array_equal(np.concatenate(list(loader)), view.sum(axis=1))
        anonymous = [sum(part.anonymous for part in w.memory_maps()) for w in psutil.Process().children()]
    assert max(anonymous) < 100e6


def test_large_values_between_two_maps_are_not_held_for_a_whole_batch():
    tracemalloc.start()
    (batch,) = fl.range(300).map(lambda x: np.full(250_000, x)).map(np.max).batch(300)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.tolist() == list(range(300))
    assert peak < 50e6

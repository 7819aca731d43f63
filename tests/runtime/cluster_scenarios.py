"""The program that test_cluster.py runs inside a network namespace."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from helpers import epochs, eventually, numbered_tar, plain, restored, saved, take

import feedline as fl

RAY = {"method": "ray"}
ONE = {"method": "ray", "workers": 1}
ADDRESS = "127.0.0.1:6379"  # the namespace has its own ports
PRIVATE = Path("private").absolute()  # the second node sees an empty folder here


def descendants():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def are_gone(pids):
    def is_gone(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    return eventually(lambda: all(map(is_gone, pids)), 30)


def kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def runs_a_raylet(root):
    with suppress(psutil.NoSuchProcess):
        return any(process.name() == "raylet" for process in root.children())


@contextmanager
def node(*options, within=()):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", "--num-cpus=1"]
    root = psutil.Popen([*within, *command, "--object-store-memory=80000000", *options])
    try:
        assert eventually(lambda: runs_a_raylet(root), 120)
        yield root
    finally:
        kill_tree(root)


def pipeline():
    def jitter(sample):
        return {"x": sample["cls"] + random.random() + np.random.rand(), "key": sample["__key__"]}

    samples = fl.read("numbers.tar").shuffle(seed=0).map(fl.decode).filter(lambda sample: sample["cls"] % 7)
    return samples.map(jitter, seed=1).random_map(lambda x, rng: x | {"r": rng.random()}, seed=2).batch(8)


def order_and_state_are_the_same_and_a_missing_index_is_built():
    dataset = pipeline()
    first, second = epochs(dataset, 2)
    shutil.rmtree(os.environ["FEEDLINE_CACHE"])
    with fl.Loader(dataset, **RAY) as loader, fl.Loader(dataset, workers=0) as inline:
        assert take(loader, 5) == take(inline, 5)
        assert saved(loader) == saved(inline)
    assert os.listdir(Path(os.environ["FEEDLINE_CACHE"], "indexes"))
    Path("state.json").write_text(json.dumps([saved(loader), first[5:], second]))
    subprocess.run([sys.executable, __file__, "resume"], env={**os.environ, "RAY_ADDRESS": ADDRESS}, check=True)


def resume():
    state, *expected = json.loads(Path("state.json").read_text())
    with restored(pipeline(), state, **ONE) as loader:
        assert [plain(list(loader)), plain(list(loader))] == expected
        assert len(ray.nodes()) == 2
    assert not ray.is_initialized()


def workers_follow_the_cpus_and_end_with_the_loader():
    def init(number):
        os.environ["PROGRAM"] = f"{subprocess.Popen(['sleep', '100']).pid}"
        os.environ["NUMBER"] = str(number)

    def where(x):
        time.sleep(0.03)
        place = ray.get_runtime_context().get_node_id()
        return os.environ["NUMBER"], place, os.getpid(), int(os.environ["PROGRAM"])

    draws = random.getstate()
    loader = fl.Loader(fl.range(30).map(where), worker_init=init, **RAY)
    numbers, nodes, workers, programs = map(set, zip(*loader, strict=True))
    assert numbers == {"0", "1"} and len(nodes) == len(workers) == 2
    assert random.getstate() == draws
    del loader
    assert are_gone(workers | programs)
    assert ray.is_initialized()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]


def memory_is_bounded_and_batches_are_the_users():
    def image(x):
        Path(f"made-{x}").touch()
        return np.full(500_000, x)

    with fl.Loader(fl.range(60).map(image), memory_limit="20MB", workers=3, **RAY) as loader:
        batches = iter(loader)
        kept = [next(batches)]
        time.sleep(2)
        assert len(list(Path().glob("made-*"))) <= 1 + 5
        kept += batches  # three times the object store
    assert not list(Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*/ray_spilled_objects*/*"))
    for x, batch in enumerate(kept):
        batch += 1
        assert (batch == x + 1).all()


def errors_name_the_element():
    def inverse(x):
        return 1 / (x - 37)

    def crash(x):
        return os.kill(os.getpid(), signal.SIGKILL) if x == 37 else x

    def stuck(x):
        return time.sleep(1000) if x == 37 else x

    for function, kind, timeout in (
        (inverse, ZeroDivisionError, 600),
        (crash, fl.WorkerError, 600),
        (stuck, TimeoutError, 12),
    ):
        delivered = []
        with pytest.raises(kind, match=rf"map\({function.__name__}\), at element 37 "):
            delivered.extend(fl.Loader(fl.range(99).map(function).batch(10), timeout=timeout, **ONE))
        assert len(delivered) == 3 or function is stuck


def a_mapped_file_must_be_on_every_node():
    table = np.arange(300_000).reshape(-1, 1000)
    for path in ("table.npy", PRIVATE / "table.npy"):
        np.save(path, table)
    shared, private = (fl.source(np.load(path, mmap_mode="r")) for path in ("table.npy", PRIVATE / "table.npy"))
    assert epochs(shared.map(np.sum), 1, **RAY) == [table.sum(axis=1).tolist()]
    with pytest.raises(TypeError, match=r"private/table\.npy cannot be read.*shared storage"):
        epochs(private.map(np.sum), 1, **RAY)


def a_lost_worker_or_node_changes_nothing(second):
    def slow(x):
        time.sleep(0.02)
        return np.full(20_000, x), os.getpid()

    with fl.Loader(fl.range(300).shuffle(seed=0).map(slow), **RAY) as loader:
        delivered, on_second, worker_killed, node_killed = [], [], False, False
        for values, pid in loader:
            delivered.append(int(values.mean()))
            on_second = [] if node_killed else [process.pid for process in second.children(recursive=True)]
            if not worker_killed and on_second and pid not in on_second:
                os.kill(pid, signal.SIGKILL)
                worker_killed = True
            elif worker_killed and pid in on_second:
                kill_tree(second)
                node_killed = True
                assert len(delivered) < 250
    assert node_killed and delivered == list(fl.range(300).shuffle(seed=0))


def shutting_ray_down_under_a_loader_is_an_error():
    with fl.Loader(fl.range(9).repeat().map(lambda x: time.sleep(0.1)), timeout=60, **ONE) as loader:
        next(iter(loader))
        ray.shutdown()
        with pytest.raises(fl.WorkerError, match="Ray was shut down"):
            take(loader, 100)
    assert not ray.is_initialized()


def on_two_nodes():
    numbered_tar("numbers.tar", range(200))
    PRIVATE.mkdir()
    os.environ.update(RAY_health_check_period_ms="1000")  # so that a lost node is soon noticed
    hiding = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', PRIVATE]
    with (
        node("--head", "--include-dashboard=false"),
        node(f"--address={ADDRESS}", within=hiding) as second,
        ray.init(ADDRESS),
    ):
        assert eventually(lambda: ray.cluster_resources().get("CPU") == 2, 120)
        for scenario in (
            order_and_state_are_the_same_and_a_missing_index_is_built,
            workers_follow_the_cpus_and_end_with_the_loader,
            memory_is_bounded_and_batches_are_the_users,
            errors_name_the_element,
            a_mapped_file_must_be_on_every_node,
            lambda: a_lost_worker_or_node_changes_nothing(second),
            shutting_ray_down_under_a_loader_is_an_error,
        ):
            began = time.monotonic()
            scenario()
            print(f"{scenario.__name__}: {time.monotonic() - began:.1f} s", flush=True)


def on_a_local_cluster():
    def on_sigterm(*details):
        received.append(True)

    received, draws = [], random.getstate()
    signal.signal(signal.SIGTERM, on_sigterm)
    dataset = fl.range(20).map(lambda x: x * x).batch(5)
    first, second = fl.Loader(dataset, **RAY), fl.Loader(dataset, **ONE)
    assert not ray.is_initialized()
    assert plain(list(first)) == plain(list(second)) == plain(list(dataset))
    assert random.getstate() == draws
    signal.raise_signal(signal.SIGTERM)
    assert received
    first.close()
    assert plain(list(second)) == plain(list(dataset))
    started = [process.pid for process in descendants()]
    second.close()
    assert started and are_gone(started) and not ray.is_initialized()

    with subprocess.Popen([sys.executable, __file__, "leave_a_loader_open"], stdout=subprocess.PIPE) as program:
        started = next(json.loads(line) for line in program.stdout if line.startswith(b"["))
        program.stdout.read()
    assert program.returncode == 0 and are_gone(started)


def leave_a_loader_open():
    global loader
    loader = fl.Loader(fl.range(9).repeat().map(lambda x: time.sleep(0.1)), **ONE)
    next(iter(loader))
    print([process.pid for process in descendants()], flush=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through test_cluster.py."
    globals()[sys.argv[1]]()

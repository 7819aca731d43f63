"""No hang and no leak, with real processes and real signals."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import PROCESSES, THREADS, eventually, plain, run_script, start_script

import feedline as fl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")


def test_case_26_killed_workers_change_nothing(platform):
    def slow(x, rng):
        time.sleep(0.002)
        return np.full(30_000, x + rng.random())

    dataset = fl.range(240).shuffle(0).random_map(slow, 0).batch(4)
    seen = []
    with fl.Loader(dataset, **PROCESSES) as loader:
        for step, batch in enumerate(loader):
            seen.append(batch)
            if step in (5, 35):
                for worker in psutil.Process().children()[: 1 + (step == 35)]:
                    worker.kill()
    assert np.array_equal(seen, list(dataset))


@pytest.mark.parametrize("die", [lambda: os._exit(3), lambda: os.kill(os.getpid(), signal.SIGKILL), sys.exit])
def test_case_26_a_sample_that_kills_every_worker_is_named(platform, die):
    def deadly(x):
        return die() if x == 1234 else x

    seen = []
    with fl.Loader(fl.range(5000).map(abs).map(deadly).batch(10), **PROCESSES) as loader:
        with pytest.raises(fl.WorkerError, match=r"map\(deadly\), at element 1234 "):
            seen.extend(loader)
    assert plain(seen) == np.arange(1230).reshape(-1, 10).tolist()


def test_a_worker_that_cannot_start_is_an_error():
    with fl.Loader(fl.range(9).map(abs), worker_init=lambda index: os._exit(5), **PROCESSES) as loader:
        with pytest.raises(fl.WorkerError, match="exit status 5"):
            list(loader)


@pytest.mark.parametrize("way", [THREADS, PROCESSES, {}])
def test_a_timeout_names_the_element(way):
    flag = [True]

    def stuck(x):
        while x == 37 and flag:
            time.sleep(0.01)
        return x

    with fl.Loader(fl.range(99).map(stuck).batch(10), timeout=3, **way) as loader:
        with pytest.raises(TimeoutError, match=r"map\(stuck\), at element 37 "):
            list(loader)
        flag.clear()
        assert psutil.Process().children() == []


def test_a_stuck_iterable_times_out():
    release = threading.Event()

    def stuck():
        yield from range(3)
        release.wait()

    with fl.Loader(fl.iterate(stuck), timeout=0.3) as loader, pytest.raises(TimeoutError, match="element 3 "):
        list(loader)
    release.set()


@pytest.mark.parametrize("way", [THREADS, PROCESSES, {}])
def test_a_slow_batch_that_makes_progress_does_not_time_out(way):
    dataset = fl.range(16).map(lambda x: time.sleep(0.25) or x).batch(16)
    with fl.Loader(dataset, timeout=3, **way) as loader:
        assert plain(next(iter(loader))) == list(range(16))


BUSY = """
    import os, signal, time, numpy as np, feedline as fl
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    def work(x):
        {work}
        return np.full(100_000, x)
    for step, batch in enumerate(fl.Loader(fl.range(10**6).map(work).batch(4), workers=2, method={method!r})):
        if step == 4:
            print("running", flush=True)
"""


def running_program(folder, method="process", work="time.sleep(0.001)"):
    process = start_script(folder, BUSY.format(method=method, work=work), start_new_session=True)
    assert process.stdout.readline() == "running\n"
    return process, psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(gone, processes)), 5)


def test_case_27_nothing_outlives_a_killed_parent(tmp_path, platform):
    # Where the kernel can help, even a worker that never lets go of the GIL must end.
    stuck = "x > 60 and 9**9**9" if platform == "tuned" else "x > 60 and time.sleep(99)"
    process, workers = running_program(tmp_path, work=stuck)
    time.sleep(0.3)
    named = [part.path for worker in workers for part in worker.memory_maps() if "/dev/shm" in part.path]
    process.kill()
    assert len(workers) == 2 and all_gone(workers)
    assert process.communicate()[1] == ""
    assert named == []


@pytest.mark.parametrize("method", ["thread", "process", "auto"])
def test_case_28_ctrl_c_ends_the_program_with_one_traceback(tmp_path, method):
    process, workers = running_program(tmp_path, method)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=10)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert all_gone(workers)


@pytest.mark.parametrize("method", ["thread", "process", "auto"])
def test_case_28_dropped_loaders_leave_nothing_and_exit_is_silent(tmp_path, method):
    program = f"""
        import gc, threading, numpy as np, psutil, feedline as fl
        gc.disable()
        dataset = fl.range(1000).map(lambda x: np.full(200_000, x)).filter(len).batch(4)
        def once():
            next(iter(fl.Loader(dataset, workers=2, method={method!r})))
        def usage(me=psutil.Process()):
            return threading.active_count(), me.children(), me.num_fds()
        before = usage()
        for _ in range(5):
            once()
        memory = psutil.Process().memory_info().rss
        for _ in range(45):
            once()
        print(usage() == before, (psutil.Process().memory_info().rss - memory) // 10**6 < 40)
        left_running = iter(fl.Loader(dataset, workers=2, method={method!r}))
        next(left_running)
    """
    assert run_script(tmp_path, program) == "True True\n"


def test_a_forked_child_uses_its_own_workers_and_leaves_the_parents(tmp_path):
    program = """
        import os, warnings, feedline as fl
        warnings.simplefilter("ignore")
        loader = fl.Loader(fl.range(50_000).map(abs), workers=2, method="process")
        batches = iter(loader)
        next(batches)
        if child := os.fork():
            os.waitpid(child, 0)
        print(list(batches) == list(range(1, 50_000)), flush=True)
    """
    assert run_script(tmp_path, program) == "True\nTrue\n"


def test_programs_that_a_worker_starts_end_with_it():
    dataset = fl.range(1).map(lambda x: subprocess.Popen(["sleep", "60"]).pid)
    with fl.Loader(dataset, **PROCESSES) as loader:
        program = psutil.Process(next(iter(loader)))
    assert all_gone([program])


def test_closing_during_the_start_keeps_no_copy_of_the_data():
    dataset, descriptors = fl.source(np.ones((25_000, 1000), np.float32)).batch(2), psutil.Process().num_fds()
    for pause in (0, 0.005, 0.02):
        with fl.Loader(dataset, **PROCESSES) as loader:
            loader.start_prefetch()
            time.sleep(pause)
    assert psutil.Process().num_fds() == descriptors

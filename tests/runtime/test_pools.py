"""Where work runs, and what can travel."""

import os
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from helpers import PROCESSES, THREADS, epochs, run_script

import feedline as fl
from feedline.runtime import host

with_gil = pytest.mark.skipif(not host.has_gil(), reason="free-threaded Python needs no processes")


def places(dataset, **settings):
    with fl.Loader(dataset, **settings) as loader:
        return list(loader)


def test_a_named_method_is_obeyed_even_for_cheap_work():
    dataset = fl.range(100).map(lambda x: (os.getpid(), threading.current_thread().name))
    assert set(places(dataset, workers=0, method="process")) == {(os.getpid(), "MainThread")}
    assert all(name.startswith("feedline-worker") for _, name in places(dataset, **THREADS))
    assert os.getpid() not in {pid for pid, _ in places(dataset, **PROCESSES)}


def test_auto_starts_no_process_for_a_small_cheap_job():
    with fl.Loader(fl.range(100).map(abs).batch(10)) as loader:
        assert len(list(loader)) == 10
        assert psutil.Process().children() == []


def slow_places(count):
    return fl.range(count).map(lambda x: time.sleep(0.002) or (os.getpid(), threading.current_thread().name))


@with_gil
def test_auto_moves_a_users_slow_function_to_processes():
    seen = places(slow_places(1200), workers=2)
    assert len({pid for pid, _ in seen[-100:]} - {os.getpid()}) == 2
    assert {name for pid, name in seen if pid == os.getpid()} == {"feedline-driver"}


def test_auto_uses_threads_where_there_is_no_gil(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    seen = places(slow_places(200), workers=2)
    assert set(seen[-50:]) == {(os.getpid(), f"feedline-worker-{index}") for index in range(2)}


def test_auto_runs_a_function_that_declares_itself_fit_on_threads():
    def function(x):
        return time.sleep(0.002) or threading.current_thread().name

    function.runs_on_threads = True
    assert len(set(places(fl.range(200).map(function), workers=2)[-50:])) == 2


@pytest.mark.parametrize("part", ["function", "input", "result"])
def test_what_cannot_travel_stays_here_under_auto_and_is_an_error_otherwise(part):
    lock = threading.Lock()
    dataset = {
        "function": fl.range(300).map(lambda x: time.sleep(0.002) or lock.locked()),
        "input": fl.source([lock] * 300).map(lambda x: time.sleep(0.002)),
        "result": fl.range(300).map(lambda x: time.sleep(0.002) or threading.Lock()),
    }[part]
    assert len(places(dataset, workers=2)) == 300
    with pytest.raises(TypeError, match=r'lock.*map\(<lambda>\).*method="thread"'):
        places(dataset, **PROCESSES)


@pytest.mark.parametrize("method", ["thread", "process", "auto"])
def test_worker_init_runs_once_in_each_worker_before_its_work(tmp_path, method):
    def identity():
        return tmp_path / f"{os.getpid()}-{threading.get_ident()}"

    def init(index):
        with identity().open("a") as file:
            file.write(str(index))

    dataset = fl.range(200).map(lambda x: time.sleep(0.002) or identity().read_text())
    assert set(places(dataset, workers=2, method=method, worker_init=init)) == {"0", "1"}
    with pytest.raises(ZeroDivisionError, match="worker_init"):
        places(dataset, workers=2, method=method, worker_init=lambda index: 1 / 0)


def test_a_script_needs_no_main_guard_and_keeps_its_own_classes(tmp_path, platform):
    program = """
        import dataclasses, numpy as np, feedline as fl
        scale = 1
        @dataclasses.dataclass
        class Sample:
            x: int
            def scaled(self):
                return self.x * scale
        def make(x):
            return Sample(x)
        dataset = fl.range(9).map(make).filter(lambda s: isinstance(s, Sample)).batch(3)
        with fl.Loader(dataset, workers=2, method="process") as loader:
            batches = list(loader)
        scale = 10
        print(all(type(batch) is Sample for batch in batches), batches[2].scaled())
    """
    assert run_script(tmp_path, program) == "True [60 70 80]\n"


def test_a_workers_prints_do_not_disturb_the_channel(capfd, platform):
    assert epochs(fl.range(3).map(lambda x: print(f"<{x}>") or x), 1, **PROCESSES) == [[0, 1, 2]]
    captured = capfd.readouterr()
    assert "<1>" in (captured.out if platform == "tuned" else captured.err)


def test_arrays_of_every_shape_arrive_whole_and_writable(platform):
    def awkward(x):
        square = np.arange(90_000.0).reshape(300, 300) + x
        return [square, square.T, square[::2, ::-3], square[:0], square[7], np.array(x), square > 9]

    with fl.Loader(fl.range(12).map(awkward), **PROCESSES) as loader:
        for x, arrays in enumerate(list(loader)):
            assert all(map(np.array_equal, arrays, awkward(x), strict=True))
            assert all(array.flags.writeable for array in arrays)


def test_tensors_travel_without_the_rest_of_their_storage():
    torch = pytest.importorskip("torch")
    table = torch.arange(10**6).reshape(1000, 1000)
    rows = places(fl.range(5).map(lambda at: table[at]), **PROCESSES)
    assert torch.equal(torch.stack(rows), table[:5])
    assert rows[0].untyped_storage().nbytes() == 8000


def test_views_of_a_captured_array_are_not_mistaken_for_lent_memory():
    table = np.arange(2_000_000, dtype=np.float32).reshape(2000, 1000)
    dataset = fl.range(30).map(lambda at: {"x": table[at], "y": np.ones(50_000, np.float32)})
    assert np.array_equal([sample["x"] for sample in places(dataset, **PROCESSES)], table[:30])


@with_gil
def test_auto_does_not_move_a_function_that_would_give_other_results(tmp_path, monkeypatch, caplog):
    (tmp_path / "scaling.py").write_text("import time\nBY = 1\ndef f(x):\n    time.sleep(0.002)\n    return BY\n")
    monkeypatch.syspath_prepend(tmp_path)
    import scaling

    scaling.BY = 10
    assert set(places(fl.range(900).map(scaling.f).batch(1).map(np.sum), workers=2)) == {10}
    assert "worker_init" in caplog.text


def test_case_14_auto_leaves_the_training_loops_generators_alone():
    np.random.seed(0)
    assert len(set(places(fl.range(300).map(lambda x: np.random.rand()), workers=2))) == 300
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_functions_see_the_globals_that_worker_init_sets_and_cached_helpers(tmp_path):
    program = """
        import functools, feedline as fl
        connection = None
        def init(index):
            global connection
            connection = 7
        @functools.lru_cache(maxsize=4)
        def double(x):
            return 2 * x
        dataset = fl.range(3).filter(lambda x: connection).map(lambda x: double(x) + connection)
        print(list(fl.Loader(dataset, workers=2, method="process", worker_init=init)))
    """
    assert run_script(tmp_path, program) == "[7, 9, 11]\n"


def test_workers_start_when_the_users_quota_for_pipes_is_spent(monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert places(fl.source([bytes(10**6)] * 3).map(len), **PROCESSES) == [10**6] * 3

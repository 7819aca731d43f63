"""What a program that works under torchdata's threads and forks expects of ours."""

import gc
import os
import queue
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
from helpers import eventually, run_script, start_script

import feedline as fl
from feedline import nodes

CONTEXTS = pytest.mark.parametrize("context", ["fork", "spawn"])
AHEAD = pytest.mark.parametrize(
    "ahead", [lambda node: nodes.Prefetcher(node, 8), lambda node: nodes.ParallelMapper(node, abs, 2)]
)


class BadSample(Exception):
    pass


def numbers(count):
    return nodes.IterableWrapper(range(count))


def in_processes(source, function, context="fork"):
    return nodes.ParallelMapper(source, function, 2, method="process", multiprocessing_context=context)


def with_errors(node):
    """Each element, or the type of the error in its place."""
    seen = []
    for _ in range(10):
        try:
            seen.extend(node)
            break
        except Exception as error:
            seen.append(type(error))
    return seen


def test_a_forked_function_need_not_be_picklable():
    lock = threading.Lock()
    assert list(in_processes(numbers(3), lambda n: (n, lock.locked()))) == [(0, False), (1, False), (2, False)]


@CONTEXTS
def test_workers_see_the_function_as_it_is_in_each_epoch(context):
    schedule = {"scale": 1}
    loader = nodes.Loader(in_processes(numbers(3), lambda n: n * schedule["scale"], context))
    first, schedule["scale"] = list(loader), 10
    assert (first, list(loader)) == ([0, 1, 2], [0, 10, 20])


def test_forked_workers_never_repeat_a_draw():
    loader = nodes.Loader(in_processes(numbers(20), lambda n: time.sleep(0.002) or np.random.rand()))
    assert len({*loader, *loader}) == 40


@pytest.mark.parametrize("method", ["thread", "process"])
def test_an_error_does_not_have_its_neighbours_mapped_twice(method):
    def double(array):
        array *= 2
        if array[0] == 600:
            raise BadSample
        return int(array[0])

    node = nodes.ParallelMapper(nodes.Mapper(numbers(400), lambda n: np.array([n])), double, 2, method=method)
    assert with_errors(node) == [BadSample if n == 300 else 2 * n for n in range(400)]


@CONTEXTS
def test_an_element_that_cannot_travel_takes_no_other_with_it(context):
    source = nodes.Mapper(numbers(400), lambda n: threading.Lock() if n == 200 else n)
    node = in_processes(source, lambda n: threading.Lock() if n == 300 else n, context)
    assert with_errors(node) == [fl.errors.CannotTravel if n in (200, 300) else n for n in range(400)]


@CONTEXTS
def test_case_26_a_deadly_element_takes_no_other_with_it(context):
    node = in_processes(numbers(40), lambda n: os._exit(1) if n == 30 else n, context)
    assert with_errors(node) == [fl.WorkerError if n == 30 else n for n in range(40)]


@AHEAD
def test_case_24_an_error_of_the_source_comes_once_and_the_rest_after_it(ahead):
    node = ahead(nodes.Mapper(numbers(9), lambda n: [][0] if n == 3 else n))
    assert with_errors(node) == [0, 1, 2, IndexError, 4, 5, 6, 7, 8]


@AHEAD
def test_what_is_read_does_not_wait_for_a_source_that_blocks(ahead):
    inbox = queue.SimpleQueue()
    node = ahead(nodes.IterableWrapper(iter(lambda: inbox.get(timeout=5), None)))
    began = time.monotonic()
    for n in range(200):
        inbox.put(n)
        assert next(node) == n
    inbox.put(None)
    assert time.monotonic() - began < 5


def test_slow_elements_after_quick_ones_are_shared_among_the_workers():
    def load(n):
        return n >= 5000 and (time.sleep(0.01) or threading.get_ident())

    threads = list(nodes.ParallelMapper(numbers(5024), load, 4))[5000:]
    assert max(map(threads.count, threads)) <= 12


@pytest.mark.parametrize("method", ["thread", "process"])
def test_case_28_an_object_that_maps_its_own_method_is_freed_after_an_epoch(method):
    class Module:
        def __init__(self):
            self.loader = nodes.Loader(nodes.ParallelMapper(numbers(5), self.transform, 2, method=method))

        def transform(self, n):
            return n

    module = Module()
    assert list(module.loader) == [0, 1, 2, 3, 4]
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert (alive(), psutil.Process().children()) == (None, [])


@CONTEXTS
def test_case_27_workers_end_with_a_killed_parent(tmp_path, context):
    program = f"""
        import time
        from feedline import nodes
        slow = lambda n: time.sleep(60 * (n > 0))
        node = nodes.ParallelMapper(nodes.IterableWrapper(range(99)), slow, 2, True, "process", {context!r})
        print(next(node), flush=True)
        time.sleep(60)
    """
    named = set(os.listdir("/dev/shm"))
    with start_script(tmp_path, program) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers
    assert eventually(lambda: not any(map(is_alive, workers)))
    assert not [name for name in set(os.listdir("/dev/shm")) - named if "feedline" in name]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@CONTEXTS
def test_case_29_kept_batches_need_no_descriptors_and_never_change(tmp_path, context):
    program = f"""
        import resource, numpy as np
        from feedline import nodes
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        fill = lambda n: np.full(10_000, n, np.int32)
        source = nodes.IterableWrapper(range(2500))
        loader = nodes.Loader(nodes.ParallelMapper(source, fill, 2, True, "process", {context!r}))
        kept = [*loader, *loader]
        print(len(kept), all((batch == at % 2500).all() for at, batch in enumerate(kept)))
    """
    assert run_script(tmp_path, program) == "5000 True\n"


def test_the_arguments_are_attributes():
    node = nodes.ParallelMapper(numbers(3), abs, 2, False, "process", "spawn", 2, 5, 7)
    names = "num_workers", "in_order", "method", "multiprocessing_context", "max_concurrent", "snapshot_frequency"
    assert [getattr(node, name) for name in (*names, "prebatch")] == [2, False, "process", "spawn", 2, 5, 7]
    assert nodes.Prefetcher(node, 3).prefetch_factor == 3
    assert nodes.SamplerWrapper(range(3)).epoch_updater(4) == 5

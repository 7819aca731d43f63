import os
import threading
import time
from itertools import islice

import psutil
import pytest
from helpers import epochs, eventually, run_script

import feedline as fl
from feedline import nodes

CRITERIA = nodes.StopCriteria


def numbers(count, start=0):
    return nodes.IterableWrapper(range(start, start + count))


class Countdown(nodes.BaseNode):
    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.left = initial_state["left"] if initial_state else 9

    def next(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left

    def get_state(self):
        return {"left": self.left}


def round_robin(stop, **options):
    return nodes.MultiNodeRoundRobinSampler({"a": numbers(1), "b": numbers(3, 10)}, stop, **options)


GRAPHS = {
    "filter": (lambda: nodes.Filter(numbers(7), lambda n: n % 3), [1, 2, 4, 5]),
    "header": (lambda: nodes.Header(numbers(7), 3), [0, 1, 2]),
    "cycler": (lambda: nodes.Cycler(numbers(2), 3), [0, 1] * 3),
    "endless cycler": (lambda: nodes.Header(nodes.Cycler(numbers(2)), 5), [0, 1, 0, 1, 0]),
    "collator": (lambda: nodes.Collator(numbers(5), 2, False, sum), [1, 5, 4]),
    "compose": (lambda: nodes.Mapper(numbers(2), nodes.Compose([float, str])), ["0.0", "1.0"]),
    "own node": (lambda: nodes.ParallelMapper(Countdown(), abs, 2, method="process"), list(range(8, -1, -1))),
    "pinned": (lambda: nodes.PinMemory(numbers(3)), [0, 1, 2]),
    "first": (lambda: round_robin(CRITERIA.FIRST_DATASET_EXHAUSTED), [0, 10]),
    "all": (lambda: round_robin(CRITERIA.ALL_DATASETS_EXHAUSTED), [0, 10, 11, 12]),
    "cycle": (lambda: round_robin(CRITERIA.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED), [0, 10, 0, 11, 0, 12, 0]),
    "tagged": (
        lambda: nodes.Header(round_robin(CRITERIA.CYCLE_FOREVER, tag_output=True), 2),
        [{"dataset_key": "a", "data": 0}, {"dataset_key": "b", "data": 10}],
    ),
    "shuffler": (lambda: nodes.Prefetcher(nodes.Shuffler(numbers(12), 5, seed=0), 3), None),
    "dataset": (lambda: nodes.Cycler(nodes.IterableWrapper(fl.range(5).shuffle(0)), 2), None),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_cases_1_to_3_a_restore_at_every_step_and_between_epochs(name):
    build, expected = GRAPHS[name]
    loader = nodes.Loader(build())
    seen, states = [], [(0, loader.state_dict())]
    for _ in range(3):
        for element in loader:
            seen.append(element)
            states.append((len(seen), loader.state_dict()))
        states.append((len(seen), loader.state_dict()))
    size = len(seen) // 3
    assert seen == expected * 3 if expected else seen[:size] != seen[size : 2 * size]
    resumed, passing = nodes.Loader(build()), nodes.Loader(build())
    for step, state in states[: size + 3]:
        passing.load_state_dict(state)  # a resume with nothing between
        resumed.load_state_dict(passing.state_dict())
        assert list(resumed) + list(resumed) == seen[step : (step // size + 2) * size]


def test_a_dataset_goes_through_its_own_epochs():
    dataset = fl.range(9).shuffle(0)
    loader = nodes.Loader(nodes.IterableWrapper(dataset))
    first, _, third = list(loader), next(iter(loader)), list(loader)
    assert [first, third] == epochs(dataset, 3)[::2]


def test_a_dataset_of_another_length_is_an_error():
    loader = nodes.Loader(numbers(6))
    loader.load_state_dict(nodes.Loader(numbers(10)).state_dict())
    with pytest.raises(fl.StateError, match="10 elements"):
        iter(loader)


@pytest.mark.parametrize(("workers", "method"), [(0, "thread"), (2, "thread"), (2, "process")])
@pytest.mark.parametrize(("raised", "seen"), [(IndexError, IndexError), (StopIteration, RuntimeError)])
def test_case_24_an_error_comes_in_its_place_and_the_rest_after_it(workers, method, raised, seen):
    def fragile(n):
        if n == 300:
            raise raised
        return n

    node, before = nodes.ParallelMapper(numbers(400), fragile, workers, method=method), []
    with pytest.raises(seen):
        before.extend(node)
    assert (before, list(node)) == (list(range(300)), list(range(301, 400)))


def test_out_of_order_does_not_wait_and_resumes_with_nothing_lost_or_doubled():
    release = threading.Event()

    def build(function):
        return nodes.Loader(nodes.ParallelMapper(numbers(40), function, 3, in_order=False, max_concurrent=3))

    loader = build(lambda n: (n != 0 or release.wait(20)) and n)
    seen = list(islice(loader, 10))
    state = loader.state_dict()
    release.set()
    resumed = build(abs)
    resumed.load_state_dict(state)
    assert 0 not in seen
    assert sorted(seen + list(resumed)) == list(range(40))


@pytest.mark.parametrize(
    "ahead", [lambda node: nodes.Prefetcher(node, 3), lambda node: nodes.ParallelMapper(node, abs, 4, max_concurrent=3)]
)
def test_no_more_is_read_ahead_than_was_asked_for(ahead):
    read = []
    node = ahead(nodes.Mapper(numbers(500), lambda n: read.append(n) or n))
    assert list(islice(node, 100)) == list(range(100))
    assert eventually(lambda: len(read) == 103)
    time.sleep(0.1)
    assert len(read) == 103


def test_case_26_a_killed_worker_changes_nothing_and_a_deadly_element_is_named():
    node = nodes.ParallelMapper(numbers(200), lambda n: time.sleep(0.002) or n, 2, method="process")
    seen = list(islice(node, 30))
    psutil.Process().children()[0].kill()
    assert seen + list(node) == list(range(200))
    with pytest.raises(fl.WorkerError, match="element 7 "):
        list(nodes.ParallelMapper(numbers(20), lambda n: n == 7 and os._exit(1), 2, method="process"))


@pytest.mark.parametrize("method", ["thread", "process"])
def test_case_28_dropped_nodes_leave_nothing_and_exit_is_silent(tmp_path, method):
    program = f"""
        import gc, threading, time, psutil
        from feedline import nodes
        gc.disable()
        def started():
            node = nodes.ParallelMapper(nodes.IterableWrapper(range(10**9)), abs, 2, method={method!r})
            batches = iter(nodes.Loader(nodes.Prefetcher(node, 2)))
            next(batches)
            time.sleep(0.02)  # until every queue is full
            return batches
        def usage(me=psutil.Process()):
            return threading.active_count(), me.children(), me.num_fds()
        before = usage()
        for _ in range(10):
            started()
        print(usage() == before)
        left_running = started()
    """
    assert run_script(tmp_path, program) == "True\n"

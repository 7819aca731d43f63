import gc
import os
import signal
import threading
import time
from itertools import islice

import psutil
import pytest
from helpers import eventually, run_script, start_script
from torch_data import Items, StatefulStream, Stream, exactly, flat, seeded, through_json

import feedline as fl
from feedline.torch import DataLoader


class Failing(Items):
    def __getitem__(self, index):
        return self.kind() if index == 3 else index


def raiser(kind):
    def fail():
        raise kind("no such sample")

    return fail


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def children():
    return [child for child in psutil.Process().children() if "resource_tracker" not in " ".join(child.cmdline())]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "parallelism_mode": "thread"}])
@pytest.mark.parametrize(("raised", "seen"), [(IndexError, IndexError), (StopIteration, RuntimeError)])
def test_an_error_names_its_index_and_is_never_a_short_epoch(raised, seen, options):
    loader = DataLoader(Failing(8, raiser(raised)), 2, **options)
    batches = iter(loader)
    next(batches)
    with pytest.raises(seen, match="at index 3"):
        next(batches)
    mended = DataLoader(Items(8), 2)
    mended.load_state_dict(through_json(loader))
    assert flat(mended) == [2, 3, 4, 5, 6, 7]
    assert flat(batches) == [4, 5, 6, 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_a_collate_fn_does_not_end_a_stream(workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(Stream(8), num_workers=workers, collate_fn=lambda samples: next(iter(()))))


def test_an_error_in_worker_init_fn_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="cannot pass between processes"):
        list(DataLoader(range(4), num_workers=1, collate_fn=lambda samples: threading.Lock()))


@pytest.mark.parametrize("dataset", [Items(200, "random"), StatefulStream(200, "random")])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_killed_worker_is_replaced(dataset, persistent, platform):
    def run(kill_at):
        options = {"persistent_workers": persistent, "prefetch_factor": 2, "snapshot_every_n_steps": 3}
        loader, seen, others = DataLoader(dataset, 4, num_workers=2, generator=seeded(), **options), [], children()
        for _ in range(2):
            for batch in loader:
                seen.append(exactly(batch))
                if len(seen) in kill_at:
                    next(child for child in children() if child not in others).kill()
        return seen

    assert run(kill_at=(7, 70)) == run(kill_at=())


def test_a_sample_that_kills_every_worker_is_named():
    with pytest.raises(fl.WorkerError, match=r"died twice at index 3 \(signal 9"):
        list(DataLoader(Failing(8, die), 4, num_workers=2))


def test_a_worker_whose_state_is_unknown_is_not_replaced():
    with pytest.raises(fl.WorkerError, match="give the dataset state_dict"):
        list(DataLoader(Stream(8), num_workers=1, collate_fn=lambda samples: die()))


def test_a_timeout_names_the_batch():
    with pytest.raises(RuntimeError, match=r"timed out after 0.3 seconds.* batch of \[2, 3\]"):
        list(DataLoader(Failing(8, lambda: time.sleep(1)), 2, num_workers=2, timeout=0.3))


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"parallelism_mode": "thread"}])
def test_a_dropped_loader_leaves_nothing(options):
    def footprint():
        with open("/proc/self/maps") as maps:
            return (
                threading.active_count(),
                len(children()),
                psutil.Process().num_fds(),
                maps.read().count("memfd:feedline"),
            )

    gc.collect()
    before = footprint()
    for _ in range(50):
        list(islice(DataLoader(Items(99, "large"), 2, num_workers=2, **options), 1))
    assert footprint() == before


BUSY = """
    import re, time, torch
    from feedline.torch import DataLoader

    def collate(samples):
        return samples if samples[0] < 2 else {work}

    try:
        for batch in DataLoader(range(99), num_workers=2, collate_fn=collate):
            print("ready", flush=True)
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize(
    ("number", "work"), [(signal.SIGKILL, 're.match("(a*)*b", "a" * 99)'), (signal.SIGINT, "time.sleep(0.5)")]
)
def test_nothing_outlives_a_killed_or_interrupted_parent(tmp_path, number, work):
    with start_script(tmp_path, BUSY.format(work=work), start_new_session=True) as parent:
        assert parent.stdout.readline() == "ready\n"
        workers = psutil.Process(parent.pid).children()
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
        assert parent.communicate(timeout=10)[1] == ""
    assert len(workers) == 2
    assert eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


def test_thousands_of_kept_batches_need_no_descriptors_and_exit_is_silent(tmp_path):
    script = """
        import resource, torch
        from feedline.torch import DataLoader

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        collate = lambda samples: torch.full((33_000,), samples[0], dtype=torch.int32)
        kept = list(DataLoader(range(5000), num_workers=2, collate_fn=collate))
        print(all(batch[0] == batch[-1] == number for number, batch in enumerate(kept)), len(kept))
        unfinished = iter(DataLoader(range(5000), num_workers=2, persistent_workers=True))
    """
    assert run_script(tmp_path, script) == "True 5000\n"


def test_workers_end_with_an_iterator_that_raised():
    def train():
        batches = iter(DataLoader(Failing(8, raiser(KeyError)), num_workers=2))
        list(batches)

    before = children()
    with pytest.raises(KeyError):
        train()
    gc.collect()
    assert children() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_passes_over_an_error_that_the_caller_skipped(workers):
    class Counting(Stream):
        def __iter__(self):
            return iter(range(5))

    loader = DataLoader(Counting(5), None, num_workers=workers, collate_fn=lambda x: 12 // x)
    with pytest.raises(ZeroDivisionError):
        next(batches := iter(loader))
    assert next(batches) == 12
    loader.load_state_dict(through_json(loader))
    assert list(loader) == [6, 4, 3]


def test_a_state_taken_after_ctrl_c_in_the_middle_of_a_batch_loses_nothing():
    class Interrupted(StatefulStream):
        def __iter__(self):
            yield from islice(super().__iter__(), 6)
            raise KeyboardInterrupt

    first, second = DataLoader(Interrupted(12), 4), DataLoader(StatefulStream(12), 4)
    seen = next(batches := iter(first)).tolist()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    second.load_state_dict(through_json(first))
    assert seen + flat(second) == flat(DataLoader(StatefulStream(12)))

import ctypes
import itertools
import threading
import time

import numpy as np
import pytest
from helpers import INLINE, THREADS, eventually, saved, state_after

import feedline as fl
from feedline.runtime.arena import private_segment
from feedline.runtime.cuda import MOST_COPIES, Staging, _side_stream
from feedline.runtime.output import Route, route_for

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class LateCopy:
    """Reads its source at the last moment allowed: when someone waits for it."""

    def __init__(self, tensors):
        # By address, as a GPU does, so that the copy itself keeps no buffer from being reused.
        self.sources = [alias(tensor) for tensor in tensors]
        self.copies = [torch.full_like(tensor, 99) for tensor in tensors]
        self.ended, self.lock = False, threading.Lock()

    def query(self):
        return self.ended

    def synchronize(self):
        with self.lock:
            if not self.ended:
                for copy, source in zip(self.copies, self.sources, strict=True):
                    copy.copy_(source)
            self.ended = True


def alias(tensor):
    if not tensor.nbytes:
        return tensor.clone()
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class LateLink:
    device = "cpu"

    def __init__(self):
        self.pinned, self.started, self.claimed_on = [], [], set()

    def pin(self, size):
        self.pinned.append(private_segment(size))
        return self.pinned[-1]

    def copy(self, tensors):
        self.started.append(LateCopy(tensors))
        return self.started[-1].copies, self.started[-1]

    def hand_over(self, copies, end):
        self.claimed_on.add(threading.current_thread())
        end.synchronize()


@pytest.fixture
def link(monkeypatch):
    """Makes every loader send its batches over one stand-in link."""

    def route(output, device):
        staging = Staging(link)
        return Route(route_for("torch", None).convert, staging.send, staging.claim, staging.finish)

    link = LateLink()
    monkeypatch.setattr("feedline.loader.route_for", route)
    return link


def sample(x):
    return {"image": np.full((200, 200), x, np.float32), "label": x, "name": str(x)}


def holds(batch, numbers):
    expected = torch.tensor(numbers)
    images_match = bool((batch["image"].cpu() == expected[:, None, None]).all())
    return images_match and batch["label"].tolist() == numbers and batch["name"] == list(map(str, numbers))


def test_a_buffer_is_reused_only_after_its_copy():
    link = LateLink()
    staging = Staging(link)
    sent = [staging.send(torch.full((50_000,), n)) for n in range(20)]
    assert [copy.ended for copy in link.started] == [True] * (20 - MOST_COPIES) + [False] * MOST_COPIES
    assert len(link.pinned) == MOST_COPIES
    staging.finish()
    assert all(copy.ended for copy in link.started)
    assert [staging.claim(each).unique().tolist() for each in sent] == [[n] for n in range(20)]


def test_kept_batches_are_right_though_copies_are_late(link, settings):
    with fl.Loader(fl.range(62).map(sample).batch(2), output="torch", **settings) as loader:
        kept = [*loader, *loader]
    assert len(kept) == 62
    assert all(holds(batch, [2 * n % 62, 2 * n % 62 + 1]) for n, batch in enumerate(kept))
    assert len(link.pinned) <= MOST_COPIES
    assert link.claimed_on == {threading.current_thread()}
    assert all(copy.ended for copy in link.started)


def test_two_batches_are_ahead_however_many_a_task_holds(link):
    dataset = fl.range(100_000).batch(2)
    with fl.Loader(dataset, output="torch") as loader:
        loader.start_prefetch()
        assert eventually(lambda: len(link.started) == 2)
        for taken, batch in enumerate(itertools.islice(loader, 300), 1):
            assert batch.tolist() == [2 * taken - 2, 2 * taken - 1]
            assert len(link.started) <= taken + 2
        assert eventually(lambda: len(link.started) == 302)
        time.sleep(0.1)
        assert len(link.started) == 302
        assert saved(loader) == state_after(dataset, 300)
    assert not [thread for thread in threading.enumerate() if thread.name == "feedline-sender"]


@pytest.mark.parametrize("settings", [INLINE, THREADS])
@pytest.mark.parametrize("source", [fl.range(7), fl.iterate(range(7)), fl.range(7).filter(bool)])
def test_resumes_at_every_step(link, source, settings):
    def run(loader, count):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        return [(batch.tolist(), saved(loader)) for batch in itertools.islice(batches, count)]

    with fl.Loader(source.batch(2), output="torch", **settings) as loader:
        whole = run(loader, 9)
        for step, (_, state) in enumerate(whole, 1):
            with fl.Loader(source.batch(2), output="torch", **settings) as resumed:
                resumed.load_state_dict(state)
                assert [batch for batch, _ in run(resumed, 9 - step)] == [batch for batch, _ in whole[step:]]


def test_errors_come_in_order_and_timeouts_still_work(link):
    batches = iter(fl.Loader(fl.range(9).map(lambda x: 6 // (3 - x)).batch(1), output="torch", **THREADS))
    assert [next(batches).item() for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    free = threading.Event()
    with pytest.raises(TimeoutError, match="No progress"):
        next(iter(fl.Loader(fl.range(2).map(lambda x: free.wait(10)), output="torch", timeout=0.2, **THREADS)))
    free.set()


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=needs_gpu)])
def test_odd_tensors_arrive_as_under_to(device, request):
    odd = [
        torch.tensor(3),
        torch.empty(0, 4),
        torch.tensor([True, False, True]),
        torch.arange(5, dtype=torch.bfloat16),
        torch.arange(12.0).reshape(3, 4)[:, ::2],
        torch.arange(3.0).expand(2, 3),
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
    ]
    if device == "stand-in":
        request.getfixturevalue("link")
        device = "cpu"
    (batch,) = fl.Loader(fl.range(1).map(lambda _: odd), output="torch", device=device, **THREADS)
    for got, original in zip(batch, odd, strict=True):
        torch.testing.assert_close(got, original.to(device, copy=True), rtol=0, atol=0, check_stride=True)


def test_other_devices_get_their_tensors():
    batches = list(fl.Loader(fl.range(5).batch(2), output="torch", device="meta"))
    assert [(batch.device.type, len(batch)) for batch in batches] == [("meta", 2), ("meta", 2), ("meta", 1)]


@needs_gpu
@pytest.mark.parametrize("slow", ["copies", "steps"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_values_under_load_on_a_gpu(settings, slow, own_stream):
    """Nothing here waits for the GPU, and each batch is dropped while work on it is still queued."""
    dataset = fl.range(120).map(lambda x: np.full((1024, 1024), x, np.int32)).batch(2)
    side = _side_stream(torch.empty(0, device="cuda").device)
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    ranges = []
    with fl.Loader(dataset, output="torch", device="cuda", **settings) as loader, torch.cuda.stream(stream):
        for batch in loader:
            with torch.cuda.stream(side if slow == "copies" else stream):
                torch.cuda._sleep(30_000_000)  # clock cycles
            ranges.append(torch.stack(batch.flatten(1).aminmax(dim=1), dim=1))
    torch.cuda.synchronize()
    assert torch.cat(ranges).tolist() == [[n, n] for n in range(120)]

import copy
import inspect
import logging
import multiprocessing
import pickle
import threading
import time
from collections import deque
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data
from torch_data import (
    CountingItems,
    Items,
    StatefulStream,
    Stream,
    draws,
    exactly,
    flat,
    seed_all,
    seeded,
    through_json,
    whereabouts,
)

import feedline as fl
from feedline.stages.generators import GlobalGenerators
from feedline.torch import DataLoader

WORKERS = {
    "inline": {},
    "processes": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "threads": {"num_workers": 2, "parallelism_mode": "thread"},
}


@pytest.fixture(params=list(WORKERS))
def workers(request):
    return WORKERS[request.param]


def shuffled(dataset, batch_size=4, state=None, **options):
    loader = DataLoader(dataset, batch_size, shuffle=True, generator=seeded(), **options)
    if state:
        loader.load_state_dict(state)
    return loader


def test_it_has_all_of_torchs_arguments_and_attributes():
    theirs, ours = inspect.signature(data.DataLoader).parameters, inspect.signature(DataLoader).parameters
    assert [(p.name, p.default, p.kind) for p in theirs.values()] == [
        (p.name, p.default, p.kind) for p in islice(ours.values(), len(theirs))
    ]
    loader = fl.torch.StatefulDataLoader(range(9), 2, num_workers=1)
    assert isinstance(loader, data.DataLoader) and isinstance(loader, fl.torch.Stateful)
    assert all(hasattr(loader, name) for name in ours if name != "shuffle")
    assert type(loader.batch_sampler) is data.BatchSampler
    assert len(loader) == len(iter(loader)) == 5


def test_two_epochs_then_two_more_in_a_new_loader(workers):
    reference, first = shuffled(range(100), **workers), shuffled(range(100), **workers)
    seen = flat(first) + flat(first)
    second = shuffled(range(100), state=through_json(first), **workers)
    assert second.epoch == 2
    assert seen + flat(second) + flat(second) == [index for _ in range(4) for index in flat(reference)]


def test_a_state_after_the_last_batch_stands_at_the_next_epoch(workers):
    loader = shuffled(range(8), 2, **workers)
    for _ in loader:
        state = through_json(loader)
    resumed = shuffled(range(8), 2, state, **workers)
    assert resumed.epoch == 1
    assert flat(resumed) == flat(loader)


def test_resumes_in_a_row(workers):
    state = None
    for count in (7, 5, 0):
        loader = DataLoader(range(30), **workers)
        loader.load_state_dict(state or loader.state_dict())
        list(islice(loader, count))
        state = through_json(loader)
    loader.load_state_dict(state)
    iter(loader)  # as Lightning does
    assert flat(loader) == list(range(12, 30))


def test_the_state_has_constant_keys_and_taking_it_starts_and_draws_nothing():
    loader = DataLoader(Items(9, "random"), 2, shuffle=True, num_workers=2)
    before, threads = GlobalGenerators.save(), threading.active_count()
    fresh = loader.state_dict()
    assert not before.have_moved() and threading.active_count() == threads
    next(iter(loader))
    assert list(fresh) == list(loader.state_dict())


def test_loading_and_resuming_leave_the_global_generators_alone():
    first = DataLoader(range(20), 2, shuffle=True)
    batches = iter(first)
    next(batches)
    second, before = DataLoader(range(20), 2, shuffle=True), GlobalGenerators.save()
    second.load_state_dict(first.state_dict())
    assert flat(second) == flat(batches) and not before.have_moved()


def test_a_validation_loader_with_its_own_generator_changes_nothing(workers):
    before, train, validation = GlobalGenerators.save(), shuffled(range(20), **workers), shuffled(range(5), **workers)
    assert flat(batch for batch in train if list(validation)) == flat(shuffled(range(20)))
    assert not before.have_moved()


class Recording(Items):
    def __getitem__(self, index):
        self.kind.append(index)
        return index


@pytest.mark.parametrize("before", [0, 1, 3])
@pytest.mark.parametrize("after", [0, 2])
def test_any_worker_count_goes_on_in_the_same_order(before, after):
    reference, first = shuffled(range(50)), shuffled(range(50), num_workers=before)
    seen = flat(islice(first, 5))
    second = shuffled(Recording(50, read := []), state=through_json(first), num_workers=after)
    rest = flat(second)
    assert read == ([] if after else rest)
    assert seen + rest + flat(second) == flat(reference) + flat(reference)


class Uneven(Items):
    def __getitem__(self, index):
        time.sleep(0.2 * (index == 0))
        return index


@pytest.mark.parametrize("sampler", [None, list(range(40))])
def test_out_of_order_resumes_with_nothing_lost_or_doubled(sampler):
    first, second = (DataLoader(Uneven(40), 2, sampler=sampler, num_workers=2, in_order=False) for _ in range(2))
    seen = flat(islice(first, 6))
    assert 0 not in seen
    second.load_state_dict(through_json(first))
    assert sorted(seen + flat(second)) == list(range(40))


def test_two_iterators_at_once():
    def run(library):
        loader = library(Items(12, "random"), 2, True, num_workers=2, generator=seeded())
        return exactly(list(zip(loader, loader, strict=True)))

    assert run(DataLoader) == run(data.DataLoader)


def test_an_iterable_without_a_state_says_once_that_it_replays(caplog):
    loader = DataLoader(Stream(20), 2)
    next(iter(loader))
    state = loader.state_dict()
    with caplog.at_level(logging.WARNING, "feedline"):
        for _ in range(2):
            loader.load_state_dict(state)
            assert len(flat(loader)) == 18
    assert ["replaying" in message for message in caplog.messages] == [True]


def test_an_iterable_saved_before_its_end_was_seen_says_that_the_pass_is_the_next_epoch(caplog):
    loader = DataLoader(StatefulStream(4), 2)
    states = [loader.state_dict() for _ in loader]
    for state, is_behind in (states[0], False), (loader.state_dict(), False), (states[1], True):
        loader.load_state_dict(state)
        assert flat(loader)
        assert ("one behind" in caplog.text) == is_behind


def test_an_iterable_takes_another_world_size_only_between_epochs(monkeypatch):
    loader = DataLoader(Stream(8), 2)
    with monkeypatch.context() as patch:
        patch.setattr("feedline.torch.loader.data_parallel", lambda: (0, 2))
        within, *_ = [loader.state_dict() for _ in loader]
        between = loader.state_dict()
    with pytest.raises(fl.StateError, match="world size of 2, which is now 1"):
        loader.load_state_dict(within)
    loader.load_state_dict(between)
    assert sorted(flat(loader)) == list(range(8))


@pytest.mark.parametrize(
    "make", [StatefulStream, lambda n: data.datapipes.iter.IterableWrapper(range(n)).sharding_filter()]
)
def test_threads_shard_and_resume_as_processes_do(make):
    first, second = (DataLoader(make(30), 4, num_workers=3, parallelism_mode="thread") for _ in range(2))
    seen = flat(islice(first, 3))
    second.load_state_dict(through_json(first))
    assert seen + flat(second) == flat(data.DataLoader(make(30), 4, num_workers=3))
    assert data.get_worker_info() is None


@pytest.mark.parametrize("mode", ["mp", "thread"])
def test_batching_outside_leaves_only_the_last_batch_short(mode):
    batches = list(DataLoader(Stream(30), 4, num_workers=3, batch_outside_worker=True, parallelism_mode=mode))
    assert list(map(len, batches)) == [4] * 7 + [2] and sorted(flat(batches)) == list(range(30))


def test_what_works_under_fork_works(tmp_path):
    class Local(Items):
        def __getitem__(self, index):
            with lock:
                return scale * len(handle.name) * index

    with open(tmp_path / "file", "w") as handle:
        lock, scale = threading.Lock(), 1
        loader, scale = DataLoader(Local(3), 3, num_workers=1), 2
        assert flat(loader) == [2 * len(handle.name) * index for index in range(3)]


@pytest.mark.parametrize(("chosen", "is_forked"), [(None, True), ("forkserver", True), ("spawn", False)])
def test_workers_are_forked_unless_the_program_spawns(chosen, is_forked, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: chosen)
    loader = DataLoader([1], num_workers=1, collate_fn=lambda batch: batch)  # a lambda travels only by a fork
    with nullcontext() if is_forked else pytest.raises(Exception, match="lambda"):
        assert list(loader) == [[1]]


def test_spawned_workers_are_seeded_alike(platform):
    def run(library, **options):
        seed_all(0)
        return exactly(list(library(Items(6, "random"), 2, num_workers=1, **options)))

    assert run(DataLoader, multiprocessing_context="spawn") == run(data.DataLoader)


def test_odd_batches_travel_unchanged(platform):
    from torchvision import tv_tensors

    batch = [
        torch.empty(0, 3),
        torch.tensor(1.5),
        torch.ones(3).to(torch.float8_e4m3fn),
        torch.rand(8, 3, 64, 64).to(memory_format=torch.channels_last),
        torch.arange(100_000)[::7],
        tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(4, 4)),
    ]
    (got,) = DataLoader([0], num_workers=1, collate_fn=lambda _: batch)
    assert exactly(got) == exactly(batch) and got[3].stride() == batch[3].stride() and got[5].canvas_size == (4, 4)


class WithObjects(StatefulStream):
    def state_dict(self):
        return {**super().state_dict(), "recent": deque([self.at])}

    def load_state_dict(self, state):
        assert state["recent"] == deque([state["at"]])
        super().load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dataset", [CountingItems(20, "random"), WithObjects(20, "random")])
def test_the_state_goes_through_torchs_checkpoints(dataset, tmp_path):
    first, second = (DataLoader(dataset, 2, num_workers=2) for _ in range(2))
    list(islice(batches := iter(first), 3))
    dcp.save({"data": first}, checkpoint_id=tmp_path)
    dcp.load({"data": second}, checkpoint_id=tmp_path)
    if isinstance(dataset, CountingItems):
        torch.save(second.state_dict(), tmp_path / "state")
        second.load_state_dict(torch.load(tmp_path / "state"))
    assert exactly(list(second)) == exactly(list(batches))


def test_other_states_are_refused():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = DataLoader(range(60))
    for count in (0, 1):
        with pytest.raises(fl.StateError, match="saved by torchdata"):
            loader.load_state_dict(StatefulDataLoader(range(60), num_workers=count).state_dict())
    with pytest.raises(fl.StateError, match="length was 100 and is now 60"):
        loader.load_state_dict(DataLoader(range(100)).state_dict())
    with pytest.raises(fl.StateError, match="damaged"):
        loader.load_state_dict({**loader.state_dict(), "ranks": {"0": {"epoch": 0, "place": '["list", 3'}}})
    with pytest.raises(fl.StateError, match=r"num_workers .* was 2 and is now 0"):
        DataLoader(Stream(5)).load_state_dict(DataLoader(Stream(5), num_workers=2).state_dict())


def test_a_sampler_that_cannot_be_repeated_is_an_error():
    class Unseeded(data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(99, generator=seeded(time.time_ns())).tolist())

    loader = DataLoader(range(99), 9, sampler=Unseeded())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(fl.StateError, match="Unseeded does not repeat"):
        list(loader)


def test_with_no_workers_the_sampler_is_never_read_ahead():
    asked = []
    loader = DataLoader(range(9), sampler=(asked.append(index) or index for index in range(9)))
    assert [len(asked) for _ in loader] == list(range(1, 10))


def test_a_loader_can_be_copied_in_the_middle_of_a_pass():
    loader = DataLoader(Items(4), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(copy.deepcopy(loader)) == [0, 1, 2, 3]


def test_workers_draws_go_on_after_a_resume_whatever_the_caller_has_drawn():
    first, second = (DataLoader(Items(20, "random"), 2, True, num_workers=2) for _ in range(2))
    list(islice(batches := iter(first), 3))
    second.load_state_dict(through_json(first))
    draws()
    assert exactly(list(second)) == exactly(list(batches))


@pytest.mark.parametrize("after", [{"num_workers": 1}, {"num_workers": 2, "prefetch_factor": 1}, {}])
def test_batches_that_were_under_way_come_again_with_fewer_workers(after):
    first = DataLoader(range(100), sampler=list(range(100)), num_workers=4, prefetch_factor=4)
    next(iter(first))
    second = DataLoader(range(100), sampler=list(range(100)), **after)
    second.load_state_dict(through_json(first))
    assert flat(second) == list(range(1, 100))


def test_out_of_order_keeps_every_worker_busy():
    last = list(DataLoader(range(4000), num_workers=2, in_order=False, collate_fn=lambda _: whereabouts()))[-1000:]
    assert {batch[0] for batch in last} == {0, 1}


def test_a_batch_is_not_held_back_by_the_next_one():
    class Fed(data.IterableDataset):
        def __iter__(self):
            return iter(queue.get, None)

    queue = multiprocessing.SimpleQueue()
    for number in range(501):
        queue.put(number)
    batches = iter(DataLoader(Fed(), None, num_workers=1, timeout=10))
    assert list(islice(batches, 501)) == list(range(501))
    queue.put(None)


def test_a_slow_loop_is_read_no_further_ahead_than_by_torch():
    step = multiprocessing.Value("i", 0)
    loader = DataLoader(range(30), num_workers=1, collate_fn=lambda _: step.value)
    for step.value, made_at in enumerate(loader):
        assert step.value - made_at <= 3
        time.sleep(0.03)


def test_a_subclass_may_keep_one_iterator_and_its_own_epoch():
    class Keeping(DataLoader):
        def __init__(self):
            super().__init__(range(6))
            self.epoch = self._epoch = "mine"
            self.kept = super().__iter__()

        def __iter__(self):
            yield from self.kept

    first, second = Keeping(), Keeping()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert flat(second) == [1, 2, 3, 4, 5] and second.epoch == "mine"


def test_a_dropped_iterator_closes_the_datasets_and_keeps_the_state():
    class Closing(StatefulStream):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                self.at = "closed"

    loader = DataLoader(Closing(8), 2)
    start, seen = DataLoader(Closing(8), 2).state_dict(), flat(islice(loader, 1))
    assert loader.dataset.at == "closed"
    loader.load_state_dict(loader.state_dict())
    seen += flat(loader)
    loader.load_state_dict(start)
    assert flat(loader) == seen == flat(DataLoader(StatefulStream(8)))


def test_another_ranks_state_serves_only_where_a_sampler_deals_the_indices():
    def as_rank_3(loader):
        next(iter(loader))
        state = loader.state_dict()
        return {**state, "ranks": {"3": state["ranks"]["0"]}}

    other, ours = (DataLoader(range(12), sampler=data.DistributedSampler(range(12), 4, rank)) for rank in (3, 0))
    ours.load_state_dict(as_rank_3(other))
    assert flat(ours) == list(ours.sampler)[1:]
    with pytest.raises(fl.StateError, match="rank 3's, and this is rank 0"):
        DataLoader(StatefulStream(9)).load_state_dict(as_rank_3(DataLoader(StatefulStream(9))))

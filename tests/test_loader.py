"""Epochs and state."""

import collections
import copy
import json
import pickle
import threading

import numpy as np
import psutil
import pytest
from helpers import INLINE, epochs, numbered_tar, plain, restored, saved, state_after, take

import feedline as fl


def test_case_1_two_epochs_a_new_loader_and_two_more(settings):
    dataset = fl.range(100).shuffle(0)
    reference = epochs(dataset, 4)
    with fl.Loader(dataset, **settings) as first:
        seen = [list(first), list(first)]
    with restored(dataset, saved(first), **settings) as second:
        seen += [list(second), list(second)]
    assert seen == reference
    assert len(set(map(tuple, reference))) == 4


@pytest.mark.parametrize("as_stream", [False, True])
def test_case_2_a_save_after_the_last_batch_is_the_start_of_the_next_epoch(settings, as_stream):
    dataset = fl.range(9).shuffle(0).filter(bool).batch(2) if as_stream else fl.range(8).shuffle(0).batch(2)
    loader = restored(dataset, state_after(dataset, 4, **settings))
    assert loader.epoch == 1
    assert plain(list(loader)) == epochs(dataset, 2)[1]


def test_case_3_resumes_in_a_row(settings):
    dataset = fl.range(30).map(abs)
    with restored(dataset, state_after(dataset, 7, **settings), **settings) as second:
        take(second, 5)
    third = restored(dataset, saved(second))
    with restored(dataset, saved(third), **settings) as fourth:
        assert take(fourth, 1) == [12]


def test_case_5_restore_at_every_step_into_the_same_loader_and_a_new_one(settings):
    dataset = fl.range(50).shuffle(1).filter(lambda x: x % 3)
    reference = list(dataset)
    with fl.Loader(dataset, **settings) as loader:
        states = [saved(loader)] + [saved(loader) for _ in loader]
        for step, state in enumerate(states[:-1]):
            loader.load_state_dict(state)
            assert list(loader) == list(restored(dataset, state)) == reference[step:]


def test_case_6_a_first_state_loads_has_the_same_keys_and_starts_nothing(settings):
    dataset = fl.range(9).filter(bool).batch(2)
    threads = threading.active_count()
    loader = fl.Loader(dataset, **settings)
    iter(loader)
    first = saved(loader)
    assert (threading.active_count(), psutil.Process().children()) == (threads, [])
    later = state_after(dataset, 2)
    assert {key: type(value) for key, value in first.items()} == {key: type(value) for key, value in later.items()}
    assert plain(list(restored(dataset, first))) == plain(list(dataset))


def test_case_9_another_pipeline_is_refused_with_the_difference(tmp_path):
    with pytest.raises(fl.StateError, match=r"(?s)100 elements.*60 elements"):
        restored(fl.source([0] * 60), state_after(fl.source([0] * 100), 3))
    with pytest.raises(fl.StateError, match=r"(?s)seed=0.*seed=1"):
        restored(fl.range(9).shuffle(1), state_after(fl.range(9).shuffle(0), 3))
    with pytest.raises(fl.StateError, match=r"(?s)no further stage.*filter"):
        restored(fl.range(9).filter(bool), state_after(fl.range(9), 3))
    a, b, c = (numbered_tar(tmp_path / f"{name}.tar", range(4)) for name in "abc")
    for open_files in (fl.read, fl.stream):
        with pytest.raises(fl.StateError, match=r"(?s)a.tar to b.tar.*a.tar to c.tar"):
            restored(open_files([a, c]), state_after(open_files([a, b]), 3))


def test_moving_the_files_and_editing_late_maps_is_fine(tmp_path):
    (tmp_path / "old").mkdir()
    numbered_tar(tmp_path / "old" / "a.tar", range(6))
    states = {opener: state_after(opener(tmp_path / "old"), 4) for opener in (fl.read, fl.stream)}
    (tmp_path / "old").rename(tmp_path / "new")
    for opener, state in states.items():
        edited = opener(tmp_path / "new").map(fl.decode).random_map(lambda sample, rng: sample["cls"], 0)
        assert list(restored(edited, state)) == [4, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade feedline"),
        ({"version": None}, "not a state"),
        ({"epoch": "1"}, "not a state"),
        ({"position": "[1,"}, "damaged"),
        ({"position": "-3"}, "damaged"),
        ({"position": "10"}, "damaged"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(change, message):
    loader = fl.Loader(fl.range(9), **INLINE)
    take(loader, 2)
    state = loader.state_dict()
    with pytest.raises(fl.StateError, match=message):
        loader.load_state_dict({**state, **change})
    assert loader.state_dict() == state


def test_case_10_resuming_far_in_reads_nothing_earlier():
    class Far:
        read = []  # noqa: RUF012

        def __len__(self):
            return 2 * 10**9

        def __getitem__(self, index):
            self.read.append(index)
            return index

    state = state_after(fl.source(Far()).batch(10), 1) | {"position": str(10**9)}
    Far.read.clear()
    assert take(restored(fl.source(Far()).batch(2), state), 1) == [[10**9, 10**9 + 1]]
    assert min(Far.read) == 10**9
    assert len(json.dumps(state)) < 2000


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
@pytest.mark.parametrize("method", ["auto", "thread", "process"])
def test_case_17_batch_sizes_and_an_abandoned_pass(workers, method):
    dataset = fl.range(34).shuffle(0).batch(16)
    with fl.Loader(dataset, workers, method) as loader:
        assert [len(batch) for batch in loader] == [16, 16, 2]
        take(loader, 1)
        assert plain(list(loader)) == epochs(dataset, 3)[2]


def test_the_epoch_is_fixed_at_the_first_next(settings):
    dataset = fl.range(20).shuffle(0)
    with fl.Loader(dataset, **settings) as loader:
        loader.start_prefetch()
        batches = iter(loader)
        loader.set_epoch(3)
        assert list(batches) == epochs(dataset, 4)[3]
        assert list(batches) == []
        assert loader.epoch == 4


def test_set_epoch_keeps_a_restored_position_and_ignores_earlier_epochs():
    dataset = fl.range(10).shuffle(0)
    reference = epochs(dataset, 4)
    loader = fl.Loader(dataset, **INLINE)
    loader.set_epoch(2)
    take(loader, 4)
    resumed = restored(dataset, saved(loader))
    resumed.set_epoch(0)
    resumed.set_epoch(2)
    assert [list(resumed), list(resumed)] == [reference[2][4:], reference[3]]


def test_a_peek_does_not_cost_the_epoch_that_is_then_asked_for():
    dataset = fl.range(10).shuffle(0)
    loader = fl.Loader(dataset, **INLINE)
    take(loader, 1)
    loader.set_epoch(0)
    assert list(loader) == list(dataset)


def test_seek_and_next_index(settings):
    dataset = fl.range(50).shuffle(0).shard(1, 2, "drop").batch(4)
    reference = epochs(dataset, 2)
    with fl.Loader(dataset, **settings) as loader:
        for index in (5, 0, 2):
            loader.seek(index)
            assert (loader.next_index, take(loader, 1), loader.next_index) == (index, [reference[0][index]], index + 1)
        loader.seek(len(loader))
        assert plain(list(loader)) == reference[1]
        with pytest.raises(IndexError):
            loader.seek(8)
    stream = fl.Loader(fl.range(50).filter(bool).skip(3).batch(4), workers=0)
    assert (len(take(stream, 3)), stream.next_index) == (3, 3)
    with pytest.raises(TypeError, match="state_dict"):
        stream.seek(1)


def test_a_new_pass_over_endless_data_goes_on(settings):
    dataset = fl.range(5).shuffle(0).repeat().batch(3)
    with fl.Loader(dataset, **settings) as loader:
        assert take(loader, 4) + take(loader, 4) == take(dataset, 8)
        assert loader.epoch == 0
        with pytest.raises(TypeError, match="endless"):
            len(loader)


def test_an_older_pass_never_takes_batches_from_a_newer_one():
    loader = fl.Loader(fl.range(1000), **INLINE)
    older = iter(loader)
    next(older)
    newer = iter(loader)
    assert next(newer) == 0
    with pytest.raises(RuntimeError, match="newer pass"):
        next(older)
    assert list(newer) == list(range(1, 1000))


def test_an_empty_epoch_ends(settings):
    with fl.Loader(fl.range(3).batch(4, drop_remainder=True), **settings) as loader:
        assert (list(loader), list(loader), loader.epoch, len(loader)) == ([], [], 2, 0)


def test_closing_mid_pass_keeps_the_position(settings):
    with fl.Loader(fl.range(500).map(abs), **settings) as loader:
        batches = iter(loader)
        seen = [next(batches) for _ in range(9)]
        loader.close()
        assert seen + list(batches) == list(range(500))


def test_a_loader_can_be_copied_or_pickled_while_it_runs():
    with fl.Loader(fl.range(9).shuffle(0).map(abs)) as loader:
        take(loader, 4)
        for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            assert twin.state_dict() == loader.state_dict()
            assert sorted(twin) == list(range(9))
            twin.close()


def test_start_prefetch_computes_before_the_first_next():
    called = threading.Event()
    with fl.Loader(fl.range(4).map(lambda x: called.set() or x), method="thread") as loader:
        loader.start_prefetch()
        assert called.wait(10)
        assert list(loader) == [0, 1, 2, 3]


def test_torch_output_keeps_the_type_of_a_custom_batch():
    pytest.importorskip("torch")
    dataset = fl.range(2).batch(2, collate=lambda xs: collections.UserDict(x=np.array(xs)))
    (batch,) = fl.Loader(dataset, output="torch")
    assert (type(batch), batch["x"].numel()) == (collections.UserDict, 2)


def test_torch_output_shares_memory_and_keeps_the_rest(settings):
    torch = pytest.importorskip("torch")

    def sample(x):
        return {"image": np.full((200, 200), x, np.float32), "pair": (x, str(x))}

    def with_address(batch):
        return {**batch, "address": batch["image"].ctypes.data, "reversed": batch["pair"][0][::-1]}

    dataset = fl.range(4).map(sample).batch(4).map(with_address)
    with fl.Loader(dataset, output="torch", device="cpu", **settings) as loader:
        (batch,) = loader
    assert torch.equal(batch["image"][:, 7, 7], torch.arange(4.0))
    assert (batch["reversed"].tolist(), batch["pair"][1]) == ([3, 2, 1, 0], ["0", "1", "2", "3"])
    if settings.get("method") != "process":
        assert batch["image"].data_ptr() == batch["address"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": -1}, "at least 0"),
        ({"workers": "many"}, "whole number"),
        ({"method": "fork"}, "'thread', 'process'"),
        ({"memory_limit": "lots"}, "2GB"),
        ({"output": "tf"}, "'torch'"),
        ({"device": "cuda"}, 'output="torch"'),
        ({"timeout": 0}, "or None"),
        ({"worker_init": 3}, "function"),
    ],
)
def test_bad_arguments_name_the_remedy(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.Loader(fl.range(3), **arguments)

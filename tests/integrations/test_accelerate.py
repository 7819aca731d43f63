"""accelerate, and the transformers Trainer that is built on it. They share child processes, since imports are slow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl

pytestmark = pytest.mark.timeout(400)
JOBS = ["with_accelerate", "with_trainer"]
LOADERS = ["indexed", "per_rank", "drop_in", "drop_in_stream"]
BATCHES_BEFORE = {4: 10, 6: 14}  # for each optimizer step that was saved


def results(folder, phase, world):
    return [json.loads((folder / f"{phase}-{rank}.json").read_text()) for rank in range(world)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each world size: the folder, and each rank's results of the whole run and of the resumed one."""
    root = tmp_path_factory.mktemp("runs")
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, Path(__file__).with_name("hugging_face_jobs.py"), root], env=offline, check=True)
    folders = {world: root / str(world) for world in (1, 2)}
    return {n: (folder, results(folder, "whole", n), results(folder, "resumed", n)) for n, folder in folders.items()}


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("loader", LOADERS)
def test_a_resumed_run_equals_the_whole_one_and_replays_nothing(runs, world, job, loader):
    for whole, resumed in zip(*runs[world][1:], strict=True):
        expected = whole[f"{job} {loader} None"]
        assert len(expected["seen"]) == 21
        assert expected["seen"][7:14] != expected["seen"][:7]
        for stop, done in BATCHES_BEFORE.items():
            got = resumed[f"{job} {loader} {stop}"]
            assert got["seen"] == expected["seen"][done:]
            assert got["weights"] == expected["weights"]
            to_come = [number for batch in got["seen"] for number in batch]
            assert got["first_reads"] == to_come[: len(got["first_reads"])]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_each_sample_comes_once_and_the_end_of_an_epoch_syncs(runs, world, loader):
    ranks = [whole[f"with_accelerate {loader} None"] for whole in runs[world][1]]
    for first in 0, 7, 14:
        numbers = [number for rank in ranks for batch in rank["seen"][first : first + 7] for number in batch]
        assert len(set(numbers)) == len(numbers) == (27 if (loader, world) == ("per_rank", 2) else 28)
    for rank in ranks:
        assert rank["syncs"] == [False, False, True, False, False, True, True] * 3
        assert rank["weights"] == ranks[0]["weights"]


def test_two_ranks_go_on_as_one(runs):
    folder, wholes, _ = runs[2]
    (resized,) = results(folder, "resized", 1)
    for job in JOBS:
        first, second = (whole[f"{job} indexed None"]["seen"][10:] for whole in wholes)
        expected = [sorted(one + other) for one, other in zip(first, second, strict=True)]
        assert list(map(sorted, resized[f"{job} indexed 4"]["seen"])) == expected


def test_what_would_repeat_or_lose_samples_is_refused(runs):
    assert runs[1][2][0]["unsharded"] == [None, None]
    native, drop_in = runs[2][2][0]["unsharded"]
    assert ".shard(" in native and "DistributedSampler" in drop_in
    assert "had 3 optimizer steps and now has 7" in runs[1][2][0]["other steps"]


@pytest.fixture
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


def test_the_drop_in_is_not_replaced_unnoticed(accelerator):
    from feedline.torch import DataLoader

    with pytest.warns(UserWarning, match="feedline.integrations.accelerate.prepare"):
        assert not isinstance(accelerator.prepare(DataLoader(range(4))), DataLoader)


def test_a_stream_that_is_split_by_node_counts_as_sharded():
    import datasets
    from datasets.distributed import split_dataset_by_node

    from feedline.integrations.accelerate import require_sharding

    rows = datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset(2)
    require_sharding(fl.Loader(fl.iterate(split_dataset_by_node(rows, 0, 2))))
    with pytest.raises(ValueError, match="the same samples"):
        require_sharding(fl.Loader(fl.iterate(rows)))


def test_a_pass_over_endless_data_goes_on_where_the_last_was_left(accelerator):
    from feedline.integrations.accelerate import prepare

    loader = prepare(accelerator, fl.Loader(fl.range(3).repeat(), workers=0))
    assert [next(iter(loader)) for _ in range(5)] == [0, 1, 2, 0, 1]


def test_several_loaders_keep_their_own_states(accelerator, tmp_path):
    from feedline.integrations.accelerate import prepare

    one, other = prepare(accelerator, fl.Loader(fl.range(4)), fl.Loader(fl.iterate("abc")))
    with pytest.raises(fl.StateError, match="holds no state"):
        accelerator.load_state(tmp_path)
    assert (next(iter(one)), next(iter(other))) == (0, "a")
    accelerator.save_state(tmp_path)
    assert list(one) == [0, 1, 2, 3]
    accelerator.load_state(tmp_path)
    assert (list(one), list(other)) == ([1, 2, 3], ["b", "c"])

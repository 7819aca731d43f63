import pytest
from helpers import numbered_tar, plain, restored, state_after

import feedline as fl


def global_batches(ranks):
    return [[x for turn in zip(*step, strict=True) for x in turn] for step in zip(*ranks, strict=True)]


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("as_stream", [False, True])
def test_case_7_the_same_global_batches_on_another_number_of_ranks(world_size, as_stream):
    def build(rank, world):
        dataset = fl.range(97).shuffle(0).filter(bool) if as_stream else fl.range(96).shuffle(0)
        return dataset.shard(rank, world, "drop").batch(8 // world)

    state = state_after(build(0, 2), 3)
    assert state == state_after(build(1, 2), 3)
    rest = [plain(list(restored(build(rank, world_size), state))) for rank in range(world_size)]
    assert global_batches(rest) == plain(list(build(0, 1)))[3:]


def test_case_18_padding_gives_equal_steps_and_marks_the_real_samples():
    ranks = [plain(list(fl.range(10).shard(r, 4, "pad").map(lambda x: {"x": x}).batch(2))) for r in range(4)]
    assert [[len(batch["x"]) for batch in rank] for rank in ranks] == [[2, 1]] * 4
    real = [x for rank in ranks for b in rank for x, valid in zip(b["x"], b["valid"], strict=True) if valid]
    assert sorted(real) == list(range(10))


def test_padding_needs_batches_that_are_dicts():
    with pytest.raises(TypeError, match="must be a dict"):
        list(fl.range(10).shard(0, 4, "pad").batch(2))
    (batch,) = fl.range(3).shard(1, 2, "pad").batch(2, collate=lambda xs: {"xs": xs})
    assert plain(batch) == {"xs": [1, 2], "valid": [True, False]}


@pytest.mark.parametrize("open_files", [fl.read, fl.stream])
def test_case_19_one_tar_serves_two_ranks(tmp_path, open_files):
    dataset = open_files(numbered_tar(tmp_path / "a.tar", range(20))).map(lambda sample: int(sample["cls"]))
    ranks = [list(fl.Loader(dataset.shard(rank, 2, "drop"), workers=4, method="thread")) for rank in range(2)]
    assert ranks == [list(range(0, 20, 2)), list(range(1, 20, 2))]


def test_maps_run_only_on_this_ranks_elements():
    seen = []
    list(fl.range(30).filter(bool).map(seen.append).shard(1, 3, "drop"))
    assert seen == list(range(2, 28, 3))


@pytest.mark.parametrize("after", [lambda ds: ds, lambda ds: ds.filter(bool)])
def test_a_state_of_one_rank_is_refused_on_another(after):
    def build(rank, world):
        return after(fl.range(30).shard(rank, world, "uneven"))

    state = state_after(build(1, 2), 3)
    assert list(restored(build(1, 2), state)) == list(range(7, 30, 2))
    for other in (build(0, 2), build(1, 3)):
        with pytest.raises(fl.StateError, match=r"rank 1 of 2.*lanes"):
            restored(other, state)

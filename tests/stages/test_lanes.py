import json

import pytest
from helpers import numbered_tar, plain, restored, saved, state_after, take

import feedline as fl

CORPORA = {"a": fl.range(500), "b": fl.range(1000, 1200)}


def tokenize(n):
    return {"ids": [n + 1] * (n % 7 + 1)}


def lane(part):
    sources = {name: part(ds).shuffle(seed=0).repeat().map(tokenize) for name, ds in CORPORA.items()}
    return fl.mix(sources, {"a": 2, "b": 1}, seed=0, by=lambda s: len(s["ids"])).pack({"ids": 16}, window=20)


def with_draw(row, rng):
    return {"ids": row["ids"], "draw": rng.random()}


def in_lanes(rank, world, size):
    rows = fl.lanes(8, lane).random_map(with_draw, 0).shard(rank, world)
    return rows.map_with_index(lambda at, row: {**row, "at": at}).batch(size)


def before_shard(rank, world, size):
    rows = lane(lambda ds: ds).filter(lambda row: row["ids"][0] % 5).shard(rank, world).random_map(with_draw, 0)
    return rows.batch(size)


def in_turn(loaders, steps):
    """The rows of all ranks in their global order."""
    ranks = [[row for b in take(one, steps) for row in zip(*b.values(), strict=True)] for one in loaders]
    return [row for turn in zip(*ranks, strict=True) for row in turn]


@pytest.mark.parametrize("build", [in_lanes, before_shard])
@pytest.mark.parametrize("layouts", [[(2, 4), (1, 8), (4, 2)], [(1, 3), (4, 1), (2, 5), (8, 1)]])
def test_case_7_mixed_and_packed_rows_go_on_under_any_world_size(build, layouts, settings):
    state, seen = None, []
    for world, size in layouts:
        ways = [settings if rank == 0 else {"workers": 0} for rank in range(world)]
        loaders = [fl.Loader(build(rank, world, size), **way) for rank, way in enumerate(ways)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        seen += in_turn(loaders, 7)
        state = json.loads(json.dumps(fl.merge_states(map(saved, loaders))))
    assert seen == in_turn([build(0, 1, 1)], len(seen))


def test_a_rank_resumes_from_its_own_state_only():
    state = state_after(in_lanes(1, 2, 3), 5)
    assert take(restored(in_lanes(1, 2, 3), state), 4) == take(in_lanes(1, 2, 3), 9)[5:]
    for other in (in_lanes(0, 2, 3), in_lanes(0, 1, 3)):
        with pytest.raises(fl.StateError, match="merge_states"):
            restored(other, state)
    with pytest.raises(fl.StateError, match="0/2"):
        fl.merge_states([state])


def test_a_rank_builds_and_reads_only_its_own_lanes():
    built, read = [], set()

    def build(part):
        built.append(part(fl.range(1024))[0])
        return part(fl.range(4096)).repeat().filter(lambda n: read.add(n % 1024) or True)

    loader = fl.Loader(fl.lanes(1024, build).shard(3, 256), workers=0)
    assert take(loader, 6) == [3, 259, 515, 771, 1027, 1283]
    assert set(built) - {0, 1023} == read == {3, 259, 515, 771}
    assert len(json.dumps(loader.state_dict())) < 500


@pytest.mark.parametrize("steps", [(0, 3), (2, 2), (5, 1), (6, 9), (7, 7)])
@pytest.mark.parametrize("world", [1, 2, 4])
def test_finite_lanes_lose_nothing_whenever_the_ranks_are_merged(steps, world):
    def build(rank, world):
        lanes = fl.lanes(4, lambda part: part(fl.range(24).shuffle(0)).filter(lambda n: n % 3))
        return lanes.shard(rank, world, "uneven")

    loaders = [fl.Loader(build(rank, 2), workers=0) for rank in range(2)]
    seen = [n for loader, count in zip(loaders, steps, strict=True) for _, n in zip(range(count), loader, strict=False)]
    state = fl.merge_states(map(saved, loaders))
    seen += [n for rank in range(world) for n in restored(build(rank, world), state)] if not state["epoch"] else []
    assert sorted(seen) == [n for n in range(24) if n % 3]


def test_lanes_never_share_draws():
    draws = fl.lanes(4, lambda part: part(fl.range(40)).random_map(lambda n, rng: rng.random(), 0))
    assert len(set(draws)) == 40


def test_a_stream_is_divided_by_file(tmp_path):
    for at in range(5):
        numbered_tar(tmp_path / f"{at}.tar", [10 * at, 10 * at + 1])
    labels = fl.stream(tmp_path, parallel=1).map(lambda sample: int(sample["cls"]))
    assert list(fl.lanes(2, lambda part: part(labels)).shard(1, 2, "uneven")) == [10, 11, 30, 31]
    with pytest.raises(ValueError, match="5 files"):
        fl.lanes(6, lambda part: part(labels))


def test_a_function_that_every_lane_uses_is_sent_once():
    class Tokenizer:
        copies = 0

        def __reduce__(self):
            self.copies += 1
            return int, ()

    tokenizer = Tokenizer()
    lanes = fl.lanes(32, lambda part: part(fl.range(320)).map(lambda n: (n, tokenizer)[0]).filter(lambda n: True))
    with fl.Loader(lanes, workers=2, method="process") as loader:
        assert list(loader) == list(range(320))
        assert tokenizer.copies == 1


def test_stages_after_shard_merge_but_refuse_another_world_size():
    def build(rank, world):
        return fl.range(99).repeat().shard(rank, world).map(tokenize).pack({"ids": 16}, window=9)

    state = fl.merge_states([state_after(build(rank, 2), 3 + rank) for rank in (1, 0)])
    for rank in range(2):
        assert take(restored(build(rank, 2), state), 4) == take(build(rank, 2), 7 + rank)[3 + rank :]
    with pytest.raises(fl.StateError, match=r"2 ranks.*lanes"):
        restored(build(0, 4), state)


def test_uneven_ranks_in_step_may_change_the_world_size():
    state = fl.merge_states([state_after(fl.range(11).shard(rank, 2, "uneven"), 2) for rank in range(2)])
    assert plain([list(restored(fl.range(11).shard(r, 3, "uneven"), state)) for r in range(3)]) == [
        [4, 7, 10],
        [5, 8],
        [6, 9],
    ]


def test_shared_states_merge_only_when_they_agree():
    one, other = (state_after(fl.range(9), step) for step in (2, 3))
    assert fl.merge_states([one, one]) == one
    with pytest.raises(fl.StateError, match="same step"):
        fl.merge_states([one, other])


def test_the_count_of_a_lane_that_has_ended_survives_a_resume():
    lanes = fl.lanes(2, lambda part: part(fl.range(40)).filter(lambda n: n % 2 or n < 10))
    fl.testing.assert_resumable(lanes.take(18).batch(2).random_map(lambda batch, rng: rng.random(), 0), ways=[])


def test_case_9_every_lanes_files_are_in_the_fingerprint(tmp_path):
    a, b, c = (numbered_tar(tmp_path / f"{name}.tar", range(9)) for name in "abc")
    state = state_after(fl.lanes(2, lambda part: part(fl.stream([a, b]))), 5)
    with pytest.raises(fl.StateError, match=r"c\.tar"):
        restored(fl.lanes(2, lambda part: part(fl.stream([a, c]))), state)


def test_a_source_too_small_for_the_lanes_fails_on_every_rank():
    with pytest.raises(ValueError, match="lane 7 of 8"):
        fl.lanes(8, lambda part: part(fl.range(6)).repeat())

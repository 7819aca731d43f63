from collections import Counter

import numpy as np
import pytest
from helpers import epochs, plain, restored, saved, state_after, take

import feedline as fl
from feedline.order.mixture import whole_weights


def labelled(name, count=10**6, as_stream=False):
    dataset = fl.range(count).map(lambda n: (name, n))
    return dataset.filter(bool) if as_stream else dataset


def of(name, elements):
    return [n for source, n in elements if source == name]


@pytest.mark.parametrize("weights", [[1, 1], [0.7, 0.2, 0.1], [1 / 3, 2 / 3], [0.61803, 0.0004, 2**0.5], [5, 0, 1]])
def test_shares_are_exact_and_each_input_keeps_its_order(weights):
    names = "abc"[: len(weights)]
    mixed = fl.mix([labelled(name) for name in names], weights, seed=0)
    elements = list(mixed.take(7680))
    for name, weight in zip(names, weights, strict=True):
        assert of(name, elements) == list(range(len(of(name, elements))))
        assert abs(len(of(name, elements)) - 7680 * weight / sum(weights)) < 1.01
    assert [mixed[at] for at in (0, 17, 300, 7679)] == [elements[at] for at in (0, 17, 300, 7679)]


def test_weights_are_read_as_they_were_meant():
    assert whole_weights([0.7, 0.2, 0.1]) == whole_weights([14, 4, 2]) == [7, 2, 1]
    assert whole_weights([1, 1e-15])[1] > 0


@pytest.mark.parametrize("by", [None, len])
def test_the_order_has_no_period_and_changes_with_seed_and_epoch(by):
    def patterns(seed):
        mixed = fl.mix([labelled("a", 400), labelled("b", 400)], seed=seed, by=by)
        return ["".join(name for name, _ in epoch) for epoch in epochs(mixed, 2)]

    found = patterns(0) + patterns(1)
    assert len(set(found)) == 4
    assert all(found[0][:400] != found[0][period : period + 400] for period in range(1, 300))


@pytest.mark.parametrize("tail", [lambda ds: ds, lambda ds: ds.shard(0, 1), lambda ds: ds.take(999).repeat()])
@pytest.mark.parametrize(("as_stream", "by"), [(False, None), (True, None), (False, len)])
def test_case_8_inputs_and_weights_change_at_a_restore(as_stream, by, tail):
    def build(**weights):
        return tail(fl.mix({name: labelled(name, as_stream=as_stream) for name in weights}, weights, seed=0, by=by))

    before = take(build(a=1, b=1), 20)
    loader = restored(build(c=1, a=2, b=1), state_after(build(a=1, b=1), 20))
    after = take(loader, 400)
    for name, share in zip("abc", (200, 100, 100), strict=True):
        assert of(name, before + after) == list(range(len(of(name, before + after))))
        assert abs(len(of(name, after)) - share) <= 1
    retired = restored(build(a=0, b=1), saved(loader))
    assert take(retired, 5) == [["b", len(of("b", before + after)) + n] for n in range(5)]
    assert take(restored(build(a=1, b=0), saved(retired)), 1) == [["a", len(of("a", before + after))]]


@pytest.mark.parametrize("by", [None, len])
@pytest.mark.parametrize("step", [3, 50, 73, 100])
@pytest.mark.parametrize("windows", [[50], [7, 50], [50, 7]])
def test_a_change_of_weights_waits_for_the_next_window(step, windows, by):
    def build(**weights):
        mixed = fl.mix({name: labelled(name, 300) for name in weights}, weights, seed=0, stop="all", by=by)
        mixed = mixed.filter(lambda element: element[1] % 5)
        for window in windows:
            mixed = mixed.shuffle(0, window)
        return mixed

    old, new = build(a=1, b=1), build(a=1, b=9, c=1)
    reference, loader = take(old, 150), restored(new, state_after(old, step))
    states, rest = zip(*((saved(loader), list(element)) for element in loader), strict=True)
    assert list(rest[: -step % windows[-1]]) == reference[step : step + -step % windows[-1]]
    assert Counter(name for name, _ in rest[110:160])["b"] > 35
    assert sorted(reference[:step] + list(rest)) == [[name, n] for name in "abc" for n in range(300) if n % 5]
    for at in range(0, 130, 9):
        assert take(restored(new, states[at]), 120) == list(rest[at + 1 : at + 121])


def tokens(element):
    return [f"{element[0]}{element[1]}.{at}" for at in range(1 + element[1] % 3)]


def through_concat(mixed):
    rows = mixed.map(lambda e: {"x": [ord(e[0]) * 10**6 + e[1] * 10 + at for at in range(1 + e[1] % 3)]})
    packed = rows.pack({"x": 4}, "concat").flat_map(lambda row: row["x"].tolist())
    return packed.map(lambda n: f"{chr(n // 10**6)}{n % 10**6 // 10}.{n % 10}")


def nested(mixed):
    outer = fl.mix([mixed, labelled("z").repeat()], by=lambda e: 1 + e[1] ** 2 * 31 % 97)
    return outer.shuffle(0, 8).filter(lambda e: e[0] != "z").flat_map(tokens)


@pytest.mark.parametrize("by", [None, lambda element: 1 + element[1] % 5])
@pytest.mark.parametrize(
    "tail",
    [
        lambda mixed: mixed.flat_map(tokens),
        through_concat,
        nested,
        lambda mixed: mixed.group(lambda e: e[0]).shuffle(0, 3).unbatch().flat_map(tokens),
    ],
)
def test_no_token_is_lost_or_doubled_by_a_change_of_weights(tail, by):
    def build(*weights):
        return tail(fl.mix([labelled(name).repeat() for name in "ab"], weights, by=by))

    loader, before = fl.Loader(build(1, 1), workers=0), []
    for _ in range(90):
        before += take(loader, 1)
        seen = before + take(restored(build(1, 3), saved(loader)), 500)
        assert len(set(seen)) == len(seen)
        assert {token for name in "ab" for n in range(35) for token in tokens((name, n))} <= set(seen)


def test_a_mix_that_ended_in_the_open_window_goes_on_under_new_weights():
    def build(*weights):
        return fl.mix([labelled("a", 10, as_stream=True), labelled("b", 50)], weights).shuffle(0, 64)

    seen = take(build(1, 1), 5) + plain(list(restored(build(0, 1), state_after(build(1, 1), 5))))
    assert sorted(seen) == [[name, n] for name, count in (("a", 10), ("b", 50)) for n in range(count)]


def test_zipped_mixes_keep_their_own_weights():
    mixes = [fl.mix([labelled("a", as_stream=True).repeat(), labelled("b").repeat()], [1, n]) for n in (1, 3)]
    fl.testing.assert_resumable(fl.zip(mixes).shuffle(0, 8), steps=20, ways=[])


@pytest.mark.parametrize("at", range(0, 30, 3))
def test_a_state_taken_after_an_input_failed_resumes_exactly(at):
    def build(bad):
        return fl.mix([labelled("a", 40).filter(lambda e: 1 / (e[1] != bad)), labelled("b", 40)])

    loader, seen = fl.Loader(build(at), workers=0), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    assert seen + list(restored(build(-1), saved(loader))) == list(build(-1))


def test_changes_that_cannot_be_exact_are_refused():
    def build(tail, size=100, **weights):
        return tail(fl.mix({name: labelled(name, size) for name in weights}, weights))

    def shuffled(ds):
        return ds.shuffle(0)

    def windowed(ds):
        return ds.filter(bool).shuffle(0, 20)

    with pytest.raises(fl.StateError, match="weights"):
        restored(build(shuffled, a=1, b=2), state_after(build(shuffled, a=1, b=1), 5))
    for again in (lambda ds: windowed(ds.repeat()), lambda ds: windowed(fl.concatenate(ds.filter(bool), fl.range(9)))):
        with pytest.raises(fl.StateError, match="weights"):
            restored(build(again, a=1, b=2), state_after(build(again, a=1, b=1), 5))
    with pytest.raises(fl.StateError, match="weight 0"):
        take(restored(build(windowed, a=1), state_after(build(windowed, a=1, b=1), 5)), 1)
    with pytest.raises(fl.StateError, match="input 'a'"):
        restored(build(windowed, 60, a=1), state_after(build(windowed, a=1), 5))


def test_case_16_each_rank_sees_both_inputs():
    for rank in range(2):
        seen = Counter(name for name, _ in fl.mix([labelled("a", 200), labelled("b", 200)]).shard(rank, 2, "drop"))
        assert min(seen["a"], seen["b"]) > 70


@pytest.mark.parametrize("by", [None, lambda x: 1])
@pytest.mark.parametrize("make", [fl.source, fl.iterate])
def test_case_20_until_all_end(make, by):
    assert sorted(fl.mix([make([]), make([0, 1]), make([10])], [1, 1, 1], stop="all", by=by)) == [0, 1, 10]
    assert list(fl.mix([make([]), make([0, 1])], by=by)) == []


def test_case_21_each_pass_over_a_small_input_is_a_new_permutation():
    mixed = list(fl.mix([labelled("a", 8).shuffle(0).repeat(), labelled("b", 800)], [1, 1], seed=0))
    passes = np.reshape(of("a", mixed)[:800], (100, 8))
    assert (np.sort(passes) == np.arange(8)).all()
    assert len(np.unique(passes, axis=0)) > 95
    assert of("b", mixed) == list(range(800))


def test_two_inputs_never_share_an_order():
    mixed = list(fl.mix([labelled(name, 50).shuffle(0) for name in "ab"]))
    assert of("a", mixed) != of("b", mixed)


def test_mixing_by_size_shares_out_tokens():
    sizes = {"a": 1000, "b": 7}
    mixed = fl.mix({name: labelled(name) for name in sizes}, {"a": 1, "b": 3}, by=lambda element: sizes[element[0]])
    counts = Counter(name for name, _ in mixed.take(20_000))
    assert counts["b"] * 7 / (counts["a"] * 1000) == pytest.approx(3, rel=0.03)


def test_seeking_far_into_an_endless_mix():
    mixed = fl.mix([labelled("a", 99).shuffle(0).repeat(), labelled("b", 500)], [3, 1], stop="all").batch(4)
    loader = fl.Loader(mixed.map(lambda batch: (batch[0], batch[1].tolist())), workers=0)
    for index in (10**9, 3, 499):
        loader.seek(index)
        assert loader.next_index == index
        assert take(loader, 6) == [[mixed[at][0], mixed[at][1].tolist()] for at in range(index, index + 6)]
        assert loader.next_index == index + 6


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "b": -1}, "0 to retire"),
        ({"a": 1, "b": float("nan")}, "above 0"),
        ({"a": 1}, r"\['b'\]"),
        ({"a": 1, "b": 1, "c": 1}, r"\['c'\]"),
        ({"a": 0, "b": 0}, "at least one"),
        ([1, 1], "same form"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.mix({"a": fl.range(3), "b": fl.range(3)}, weights)

import threading

import pytest
from helpers import epochs, plain

import feedline as fl


@pytest.mark.parametrize("window", [None, 7])
def test_zipped_inputs_with_one_seed_stay_paired(window):
    images = fl.range(50).random_map(lambda n, rng: n, 0).shuffle(1, window)
    for epoch in epochs(fl.zip({"image": images, "label": fl.range(50).shuffle(1, window)}), 2):
        assert [pair["image"] for pair in epoch] == [pair["label"] for pair in epoch] != list(range(50))


def test_zip_loses_nothing_quietly():
    assert list(fl.zip(fl.iterate("ab"), fl.range(5).repeat())) == [("a", 0), ("b", 1)]
    with pytest.raises(ValueError, match="one length"):
        fl.zip(fl.range(2), fl.range(3))
    with pytest.raises(ValueError, match="input 1 goes on"):
        list(fl.zip(fl.iterate("ab"), fl.range(3)))


def test_interleaved_sources_are_opened_and_read_side_by_side():
    everyone = threading.Barrier(6, timeout=10)

    def source(name):
        def generate():
            for n in range(3):
                everyone.wait()
                yield f"{name}{n}"

        return fl.iterate(generate).map(str.upper)

    with fl.Loader(fl.interleave([source(name) for name in "abcdef"]), workers=2) as loader:
        assert list(loader) == [f"{name}{n}" for n in range(3) for name in "ABCDEF"]


@pytest.mark.parametrize("make", [fl.source, fl.iterate])
def test_join_pairs_by_key_and_names_what_it_cannot_pair(make):
    def keyed(keys):
        return [{"__key__": key, "at": at} for at, key in enumerate(keys)]

    pairs = fl.join(fl.source(keyed("cac")), make(keyed("abc")))
    assert [(left["at"], right["at"]) for left, right in pairs] == [(0, 2), (1, 0), (2, 2)]
    with pytest.raises(KeyError, match=r"'z'.*element 1 "):
        list(fl.join(fl.source(keyed("az")), make(keyed("abc"))))
    with pytest.raises(ValueError, match=r"'a' twice.*element 2 "):
        list(fl.join(fl.source(keyed("a")), make(keyed("aba"))))


@pytest.mark.parametrize("make", [fl.source, fl.iterate])
def test_zip_stops_where_it_is_told(make):
    short, long = make(["a"]), make([0, 1, 2])
    assert list(fl.zip(short, long, stop="first")) == [("a", 0)]
    filled = fl.zip({"s": short, "n": long, "none": make([])}, stop="all", fill="-")
    assert list(filled.batch(3).map(plain)) == [{"s": ["a", "-", "-"], "n": [0, 1, 2], "none": ["-", "-", "-"]}]
    fl.testing.assert_resumable(filled.repeat(2).shuffle(0, window=4))
    endless = fl.zip(short, long.repeat(), stop="all")
    assert list(endless.take(4)) == [("a", 0), (None, 1), (None, 2), (None, 0)]
    with pytest.raises(ValueError, match="fill only"):
        fl.zip(short, long, fill=0)


def test_zip_does_not_fill_in_for_an_input_that_failed():
    def broken():
        yield "a"
        raise OSError("gone")

    pairs = iter(fl.zip(fl.iterate(broken), fl.range(3), stop="all"))
    assert next(pairs) == ("a", 0)
    with pytest.raises(OSError, match="gone"):
        next(pairs)


def test_a_fill_that_a_map_edits_stays_as_it_was():
    def mark(pair):
        pair[0]["seen"] = pair[1]
        return pair[0]

    pairs = fl.zip(fl.source([{}]), fl.range(3), stop="all", fill={})
    assert list(pairs.map(mark)) == [{"seen": 0}, {"seen": 1}, {"seen": 2}]

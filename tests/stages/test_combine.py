import threading

import pytest
from helpers import epochs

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

"""Indexing, and what is refused where a pipeline is built."""

import doctest
import importlib

import numpy as np
import pytest
from helpers import run_script

import feedline as fl


def test_none_is_a_value_and_an_index_out_of_range_an_error():
    dataset = fl.source([None, 1, None]).map(lambda x: x)
    assert (list(dataset), dataset[-1], dataset[np.int64(1)]) == ([None, 1, None], None, 1)
    for index in (3, -4, 10**30, [0, 3]):
        with pytest.raises(IndexError):
            dataset[index]


def test_an_endless_dataset_has_indices_but_no_length():
    endless = fl.range(3).repeat()
    assert (endless[10**15 + 1], list(endless[2:9:3]), list(endless[1::2].take(3))) == (
        2,
        [2, 2, 2],
        [1, 0, 2],
    )
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    with pytest.raises(IndexError):
        endless[-1]


@pytest.mark.parametrize("arguments", [(0,), (9, 2, -3), (2**63 - 2, 2**63 + 2), (-(10**30), 10**30, 7), (10**19,)])
def test_range_is_as_the_builtin_at_any_size(arguments):
    ours, builtin = fl.range(*arguments), range(*arguments)
    for which in (slice(5), slice(-3, None), slice(None, -4, -1)):
        assert list(ours[which]) == list(builtin[which])
    assert [type(x) for x in ours.take(2)] == [int] * len(builtin[:2])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.range(9).shuffle(0)[:4], "split.*shard"),
        (lambda: fl.range(9).shuffle(0).map(abs).skip(4), "split.*shard"),
        (lambda: fl.range(9).shuffle(0).repeat(2)[[1, 2]], "split.*shard"),
        (lambda: fl.range(9).shuffle(0).filter(bool).skip(4), "split.*shard"),
        (lambda: fl.range(9).repeat().shuffle(0), "before repeat"),
        (lambda: fl.range(9).shuffle(0.5), "whole number"),
        (lambda: fl.range(9).random_map(min, None), "seed"),
        (lambda: fl.range(0).repeat(), "empty"),
        (lambda: fl.range(9).batch(0), "at least 1"),
        (lambda: fl.range(9).take(-1), "at least 0"),
        (lambda: fl.range(9).map("f"), "needs a function"),
        (lambda: fl.range(9).shard(2, 2, "drop"), "below world_size"),
        (lambda: fl.range(9).shard(0, 2), "'drop', 'pad', 'uneven'"),
        (lambda: fl.range(9).shard(0, 2, "drop").filter(bool), "uneven"),
        (lambda: fl.range(9).shard(0, 2, "pad").map(abs).shuffle(0), "before shard"),
        (lambda: fl.range(9).batch(2).shard(0, 2, "pad"), "before batch"),
        (lambda: fl.range(9).shuffle(0, window=0), "window must be at least 1"),
        (lambda: fl.iterate([1]).shuffle(0), "window"),
        (lambda: fl.range(9).pack({"ids": 8}, window=0), "window must be at least 1"),
        (lambda: fl.range(9).pack({"ids": 8}, "worst_fit"), "best_fit"),
        (lambda: fl.range(9).pack({"ids": 8}, fill={"labels": -100}), "packed fields"),
        (lambda: fl.range(9).pack(8), "for each field"),
        (lambda: fl.range(9).shuffle(0).pack({"ids": 8}, sizes=[1] * 9), "Pack first"),
        (lambda: fl.range(9).pack({"ids": 8}, sizes=[1] * 8), "each of the 9"),
        (lambda: fl.range(9).bucket(abs), "size="),
        (lambda: fl.range(9).shuffle(0).cache(), "before every random stage"),
        (lambda: fl.range(9).random_map(min, 0).cache(), "before every random stage"),
        (lambda: fl.concatenate(fl.range(2).repeat(), fl.range(2)), "take"),
        (lambda: fl.lanes(6, lambda part: part(fl.range(9)).repeat()).shard(0, 4), "divides"),
        (lambda: fl.lanes(6, lambda part: part(fl.range(9))).shard(0, 2, "drop"), "uneven"),
        (lambda: fl.lanes(6, lambda part: fl.range(9)), "must call part"),
        (lambda: fl.range(9).split([4, 4], 0), "add up to 9"),
        (lambda: fl.range(9).split([1.5, -0.5], 0), "add up to 1"),
        (lambda: fl.range(2)[[True, False]], "flatnonzero"),
        (lambda: fl.source(iter([1])), "fl.iterate"),
        (lambda: fl.source("data.tar"), "fl.read"),
        (lambda: fl.source({"x": np.ones(2), "y": np.ones(3)}), "lengths differ"),
        (lambda: fl.iterate(3), "iterable"),
        (lambda: fl.Loader([1, 2]), "fl.source"),
    ],
)
def test_mistakes_are_refused_at_once_with_the_remedy(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_element_spec():
    spec = fl.range(4).map(lambda n: {"x": np.ones(3, np.uint8), "name": "a"}).batch(2).element_spec()
    assert {name: (leaf.shape, leaf.dtype) for name, leaf in spec.items()} == {
        "x": ((2, 3), np.uint8),
        "name": ((2,), str),
    }


def test_pipe_passes_its_arguments():
    assert list(fl.range(9).pipe(lambda ds, count: ds.take(count), count=2)) == [0, 1]


@pytest.mark.parametrize(
    "module", ["dataset", "loader", "sources", "combinations", "building.packing", "stages.pack_rows"]
)
def test_the_examples_in_docstrings_hold(module):
    result = doctest.testmod(importlib.import_module(f"feedline.{module}"), extraglobs={"fl": fl, "np": np})
    assert result.attempted and not result.failed


def test_importing_feedline_loads_no_extra(tmp_path):
    loaded = run_script(tmp_path, "import sys; from feedline import *; print(*sys.modules)").split()
    assert not {"torch", "cv2", "PIL", "simplejpeg", "jax", "pyarrow", "ray", "asyncio"} & set(loaded)

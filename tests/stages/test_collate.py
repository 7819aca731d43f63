from collections import defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import plain

import feedline as fl

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    x: int
    name: str

    def __post_init__(self):
        assert isinstance(self.x, int)


def batch(samples):
    (result,) = fl.source(list(samples)).batch(len(samples))
    return result


@pytest.mark.parametrize(
    "samples",
    [
        ["a", "a much longer string"],
        [b"a\0", b"longer\0\0"],
        [1, 2.5],
        [2.5, 1],
        [True, 7],
        [2**53 + 1, 0.5],
        [2**63 + 1, -1],
        [2**70, 1],
        [np.uint8(3), 1000],
        [np.float32(0.5), 2**24 + 1],
        [np.uint64(2**63 + 1), np.int64(-1)],
        [None, 1],
        [1, "a"],
        [[1, 2], [0.5, 2**53 + 1]],
        [["a", "bb"], ["ccc"]],
        [np.array(["a"]), np.array(["longer"])],
        [np.array([1], np.uint8), np.array([300.5])],
        [np.array([2**53 + 1]), np.array([0.5])],
        [np.array([1]), np.array(["a"])],
    ],
)
def test_case_25_nothing_is_cut_or_rounded(samples):
    assert plain(batch(samples)) == plain(samples)


def test_structures_are_kept_and_their_leaves_stacked():
    result = batch([{"pair": Pair(n, [n, n]), "sample": Sample(n, "s"), "both": (0.5, True)} for n in range(3)])
    assert (result["pair"].left.dtype, result["pair"].right.shape) == (np.int64, (3, 2))
    assert (result["sample"].x.tolist(), result["sample"].name) == ([0, 1, 2], ["s"] * 3)
    assert [column.dtype for column in result["both"]] == [np.float64, np.bool_]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"ids": [1]}, {"ids": [1, 2]}], r"\['ids'\].*\(1,\).*\(2,\).*collate"),
        ([np.ones((2, 3)), np.ones(3)], r"\(2, 3\).*\(3,\)"),
        ([{"a": 1}, {"a": 1, "b": 2}], r"\['a'\].*\['a', 'b'\]"),
        ([{"__key__": "p", "a": 1}, {"__key__": "q", "b": 2}], "key 'q'"),
        ([defaultdict(int, a=1), defaultdict(int, b=2)], r"\['a'\].*\['b'\]"),
        ([(1, 2), (1, 2, 3)], "tuple of 2.*tuple of 3"),
        ([{"a": 1}, None], "NoneType"),
    ],
)
def test_samples_that_do_not_fit_together_are_an_error(samples, message):
    with pytest.raises(ValueError, match=message):
        batch(samples)


def test_columns_batch_exactly_as_their_rows_do():
    columns = {
        "image": np.arange(5 * 40_000, dtype=np.float32).reshape(5, 200, 200),
        "strided": np.arange(10, dtype=np.int16)[::2],
        "text": np.array(["a", "bb", "", "d", "e"]),
        "objects": np.array([1, 2, 3, 4, 5], object),
        "nested": (np.ones(5, bool), np.arange(5.0)),
        "names": list("vwxyz"),
    }
    source = fl.source(columns).shuffle(0)
    for fast, slow in zip(source.batch(2), source.map(lambda x: x).batch(2), strict=True):
        assert repr(fast) == repr(slow)
        assert np.array_equal(fast["image"], slow["image"])


def test_writing_to_a_batch_never_changes_the_source():
    array = np.zeros((8, 30_000))
    for source in (array, list(array)):
        for rows in fl.source(source).batch(4):
            rows += 1
    assert not array.any()


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16):
        tensors = torch.arange(6, dtype=dtype).reshape(3, 2)
        assert torch.equal(batch(tensors), tensors)
        assert torch.equal(fl.source((tensors, tensors)).batch(3)[0][1], tensors)


class InPlace:
    def for_chunk(self, count, allocate):
        rows = iter(allocate((count, 100), np.int64))

        def fill(x):
            row = next(rows)
            row[:] = x
            return {"row": row, "address": row.ctypes.data}

        return fill

    __call__ = print


def test_rows_written_into_the_batch_are_not_copied(tmp_path):
    for source in (fl.range(300), fl.range(300).filter(lambda x: True)):
        for at, result in enumerate(source.map(InPlace()).map(dict).batch(7)):
            assert result["row"].ctypes.data == result["address"][0]
            assert result["row"][:, 5].tolist() == list(range(300))[at * 7 : at * 7 + 7]
    (mirrored,) = fl.range(3).map(InPlace()).map(lambda s: s["row"][::-1]).batch(3)
    assert mirrored[:, 0].tolist() == [0, 1, 2]


def test_what_is_not_plainly_numbers_is_left_alone():
    torch, pillow = pytest.importorskip("torch"), pytest.importorskip("PIL.Image")
    for sample in ([pillow.new("L", (2, 2))], [torch.ones(2, dtype=torch.bfloat16)], []):
        assert all(one is sample for one in batch([sample, sample]))
    assert batch([np.ma.array([1, 2], mask=[0, 1])] * 2).mask.tolist() == [[False, True]] * 2

import numpy as np
import pytest
from helpers import plain, restored, state_after

import feedline as fl

METHODS = ["best_fit", "first_fit", "concat"]


def documents(sizes, **more):
    return fl.source([{"ids": [n + 1] * size, **{k: f(n) for k, f in more.items()}} for n, size in enumerate(sizes)])


def segments(rows, field="ids"):
    """The sequences of each row, after checking its ids, positions and padding."""
    found = []
    for row in rows:
        ids, positions = row[f"{field}_segment_ids"], row[f"{field}_positions"]
        assert not row[field][ids == 0].any() and not positions[ids == 0].any()
        assert (np.diff(ids[ids > 0]) >= 0).all() and not ids[np.count_nonzero(ids) :].any()
        found.append([row[field][ids == n].tolist() for n in np.unique(ids[ids > 0])])
        assert positions[ids > 0].tolist() == [at for part in found[-1] for at in range(len(part))]
    return found


@pytest.mark.parametrize("method", ["best_fit", "first_fit"])
def test_case_4_a_restore_after_the_first_row(method, settings):
    packed = documents([5, 5, 5]).pack({"ids": 8}, method)
    with restored(packed, state_after(packed, 1, **settings), **settings) as loader:
        assert sorted(segments([next(iter(packed)), *loader])) == [[[n] * 5] for n in (1, 2, 3)]


def test_case_22_concat_keeps_every_token_in_order():
    rows = list(fl.range(10, 20).map(lambda n: {"ids": [n] * n}).pack({"ids": 7}, "concat"))
    assert len(rows) == 21
    assert [t for row in segments(rows) for part in row for t in part] == [n for n in range(10, 20) for _ in range(n)]


@pytest.mark.parametrize("method", METHODS)
def test_case_9_another_tokenizer_is_caught(method):
    def build(extra):
        return fl.range(3, 60).map(lambda n: {"ids": [n] * (n % 9 + extra)}).pack({"ids": 16}, method, window=20)

    for step in (1, 7):
        with pytest.raises(fl.StateError, match="tokenizer"):
            list(restored(build(2), state_after(build(1), step)))


def test_first_fit_takes_the_first_row_with_room_and_best_fit_is_tight():
    assert segments(documents([5, 6, 2, 2]).pack({"ids": 8}, "first_fit")) == [[[1] * 5, [3] * 2], [[2] * 6, [4] * 2]]
    sizes = np.random.default_rng(0).lognormal(4, 1, 4096).astype(int).clip(1, 512)
    rows = segments(documents(sizes).pack({"ids": 512}))
    assert sizes.sum() / (512 * len(rows)) > 0.995
    assert abs(np.corrcoef(range(200), [max(map(len, row)) for row in rows[:200]])[0, 1]) < 0.3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("most", [None, 1, 3])
def test_known_sizes_give_the_same_rows_by_index(method, most):
    sizes = np.random.default_rng(1).integers(0, 30, 200)
    options = {"window": 64, "overflow": "split", "max_sequences_per_bin": most}
    streamed = documents(sizes).pack({"ids": 16}, method, **options)
    indexed = documents(sizes).pack({"ids": 16}, method, sizes=sizes, **options)
    assert plain(list(streamed)) == plain(list(indexed)) == [plain(indexed[at]) for at in range(len(indexed))]
    rows = segments(indexed.shuffle(0))
    assert max(map(len, rows)) <= (most or 16)
    assert np.bincount([t for row in rows for part in row for t in part], minlength=201)[1:].tolist() == sizes.tolist()


def test_wrong_sizes_are_an_error_that_names_the_sample():
    with pytest.raises(ValueError, match=r"(?s)sizes=.*element 1 "):
        list(documents([2, 3, 2]).pack({"ids": 8}, sizes=[2, 2, 2]))


@pytest.mark.parametrize(
    ("overflow", "expected"),
    [("split", [[1], [2], [2] * 4, [2] * 4]), ("truncate", [[1], [2] * 4]), ("drop", [[1]])],
)
def test_overflow(overflow, expected, caplog):
    rows = segments(documents([1, 9]).pack({"ids": 4}, overflow=overflow))
    assert sorted(part for row in rows for part in row) == expected
    assert ("element 1 " in caplog.text) == (overflow == "drop")
    with pytest.raises(ValueError, match=r"element 1 .*overflow="):
        list(documents([1, 9]).pack({"ids": 4}))


@pytest.mark.parametrize("method", ["best_fit", "first_fit"])
def test_several_fields_with_their_own_lengths_and_trailing_dimensions(method):
    dataset = documents([3, 1, 2, 3, 1, 1], audio=lambda n: np.full((n + 1, 2), n + 1, np.float32))
    rows = list(dataset.pack({"ids": 4, "audio": 7}, method))
    assert {(row["audio"].shape, row["audio"].dtype.name) for row in rows} == {((7, 2), "float32")}
    ids, audio = segments(rows), segments(rows, "audio")
    assert [[part[0] for part in row] for row in ids] == [[part[0][0] for part in row] for row in audio]
    assert sorted(len(part) for row in audio for part in row) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("method", METHODS)
def test_carried_fields_and_fills(method):
    dataset = documents([2, 2, 2], labels=lambda n: np.full(2, n, np.uint16), domain=lambda n: n + 5, name=str)
    lengths, fill = {"ids": 5, "labels": 5, "domain": 2}, {"labels": -100, "domain": -1}
    (batch,) = dataset.pack(lengths, method, fill=fill, meta_features=["labels", "domain", "name"]).batch(2)
    assert set(batch) == {"ids", "ids_segment_ids", "ids_positions", "labels", "domain", "name"}
    assert sorted(zip(batch["name"], plain(batch["domain"]), plain(batch["labels"]), strict=True)) == [
        (["0", "1"], [5, 6], [0, 0, 1, 1, -100]),
        (["2"], [7, -1], [2, 2, -100, -100, -100]),
    ]


def test_rows_of_mixed_types_keep_their_values():
    dataset = fl.source([{"x": np.array([1], np.uint8)}, {"x": [300.5]}, {"x": []}, {"x": [7, 7]}])
    rows = list(dataset.pack({"x": 2}, "first_fit"))
    assert [(row["x"].tolist(), row["x"].dtype.kind) for row in rows] == [([1, 300.5], "f"), ([7, 7], "i")]


@pytest.mark.parametrize(
    ("sample", "message"),
    [({"ids": [1], "extra": 1}, "meta_features"), ({}, "ids"), ({"ids": "text"}, "Tokenise"), ([1], "dict")],
)
def test_samples_that_cannot_be_packed_are_named(sample, message):
    with pytest.raises((TypeError, ValueError), match=rf"(?s){message}.*element 1 "):
        list(fl.source([{"ids": [1]}, sample]).pack({"ids": 4}))


def test_cumulative_lengths():
    ids = np.array([[1, 1, 2, 0, 0], [1, 1, 1, 1, 1]])
    assert fl.cumulative_lengths(ids).tolist() == [0, 2, 3, 5, 10]
    assert fl.cumulative_lengths(ids, include_padding=False).tolist() == [0, 2, 3, 8]

import numpy as np
import pytest
from helpers import plain

import feedline as fl

SAMPLES = [
    {"ids": [1, 2, 3], "labels": np.array([4], np.uint8), "n": 5, "text": "a", "image": np.ones((2, 2))},
    {"ids": [], "labels": np.array([6, 7], np.uint8), "n": 8, "text": "b", "image": np.ones((2, 2))},
]


def test_ragged_fields_get_a_fill_and_a_mask():
    batch = fl.pad(fill={"labels": -100})(SAMPLES)
    assert plain(batch) == {
        "ids": [[1, 2, 3], [0, 0, 0]],
        "ids_mask": [[True] * 3, [False] * 3],
        "labels": [[4, -100], [6, 7]],
        "labels_mask": [[True, False], [True, True]],
        "n": [5, 8],
        "text": ["a", "b"],
        "image": [[[1, 1], [1, 1]]] * 2,
    }
    assert batch["ids"].dtype == np.int64


def test_lengths_can_be_fixed_or_rounded():
    assert fl.pad(multiple_of=4)(SAMPLES)["labels"].shape == (2, 4)
    assert fl.pad(length={"ids": 9})(SAMPLES)["ids_mask"].shape == (2, 9)
    with pytest.raises(ValueError, match="length=2"):
        fl.pad(length=2)(SAMPLES)
    with pytest.raises(KeyError, match="lables"):
        fl.pad(fill={"lables": -100})(SAMPLES)


def test_the_last_batch_is_padded_and_marked_together_with_a_padded_shard():
    (batch,) = fl.source(SAMPLES + SAMPLES[:1]).shard(1, 2, "pad").batch(4, collate=fl.pad(batch_size=4))
    assert batch["valid"].tolist() == [True, False, False, False]
    assert {len(field) for field in batch.values()} == {4}


def test_further_dimensions_tuples_and_tensors():
    torch = pytest.importorskip("torch")
    frames, labels = fl.pad(fill=-1)([(torch.ones(1, 2), 0), (torch.ones(2, 1), 1)])
    assert (frames.tolist(), labels.tolist()) == ([[[1, 1], [-1, -1]], [[1, -1], [1, -1]]], [0, 1])


def test_buckets_hold_like_lengths_within_their_budget_in_no_order():
    sizes = np.random.default_rng(0).integers(1, 100, 2000).tolist()
    dataset = fl.source(sizes).map(lambda size: {"ids": [1] * size})
    masks = [batch["ids_mask"] for batch in dataset.bucket(lambda s: len(s["ids"]), max_tokens=400, window=1000)]
    assert sorted(np.concatenate([mask.sum(axis=1) for mask in masks])) == sorted(sizes)
    assert max(mask.size for mask in masks) <= 400
    assert sum(sizes) / sum(mask.size for mask in masks) > 0.97
    assert abs(np.corrcoef(range(100), [mask.shape[1] for mask in masks[:100]])[0, 1]) < 0.3
    with pytest.raises(ValueError, match="max_tokens=50"):
        list(dataset.bucket(lambda s: len(s["ids"]), max_tokens=50))
    with pytest.raises(ValueError, match=r"(?s)whole number.*element 2 "):
        list(fl.source([1, 2, 0.5]).bucket(abs, size=2))

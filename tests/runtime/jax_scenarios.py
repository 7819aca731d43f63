"""Run by test_jax_arrays.py in a process of their own: JAX's threads would be in the way of tests that fork."""

import dataclasses
import gc

import jax
import numpy as np
import pytest
from helpers import THREADS, saved, state_after
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl

DEVICES = jax.local_devices()
MESH = Mesh(np.array(DEVICES), ("data",))
ROWS, WHOLE = NamedSharding(MESH, PartitionSpec("data")), NamedSharding(MESH, PartitionSpec())


def sample(x):
    return {"image": np.full((256, 256), x, np.float32), "pair": (x, str(x))}


def converted(batch, **options):
    (result,) = fl.Loader(fl.range(1).map(lambda _: batch), output="jax", **THREADS, **options)
    return result


@pytest.mark.parametrize("device", [None, DEVICES[-1], ROWS], ids=["default", "device", "sharding"])
def test_kept_batches_are_never_overwritten(settings, device):
    with fl.Loader(fl.range(160).map(sample).batch(4), output="jax", device=device, **settings) as loader:
        kept = [batch for n, batch in enumerate(loader) if n % 3 == 0]  # the others' memory is reused
    gc.collect()
    assert len(kept) == 14
    for n, batch in enumerate(kept):
        numbers = np.arange(12 * n, 12 * n + 4)
        assert (np.asarray(batch["image"]) == numbers[:, None, None]).all()
        assert (batch["pair"][0].tolist(), batch["pair"][1]) == (numbers.tolist(), list(map(str, numbers)))
        assert batch["image"].devices() == (set(DEVICES) if device is ROWS else {device or DEVICES[0]})


def test_queued_work_on_a_dropped_batch_sees_its_values():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jax.numpy.maximum(y, x), x).mean(axis=(1, 2)))
    with fl.Loader(fl.range(120).map(sample).batch(4), output="jax", device=ROWS, **THREADS) as loader:
        means = [slow(batch["image"]) for batch in loader]
    assert np.concatenate(means).round().tolist() == list(range(120))


def test_donating_a_batch_leaves_the_source_alone():
    memory = np.zeros(1 << 18, np.float32)
    source = memory[-memory.ctypes.data % 64 // 4 :]  # aligned, so that JAX may share it
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(converted(source)).min() == 1
    assert not memory.any()


def test_a_tree_of_places():
    @dataclasses.dataclass
    class Extra:
        scale: np.ndarray

    four = np.arange(4)
    batch = {"x": {"a": four, "b": four}, "pair": (four, four << 40), "extra": Extra(four), "names": ["a"]}
    got = converted(batch, device={"extra": {"scale": WHOLE}, "x": ROWS, "pair": (DEVICES[-1], None)})
    assert (got["x"]["a"].sharding, got["x"]["b"].sharding, got["extra"].scale.sharding) == (ROWS, ROWS, WHOLE)
    assert (got["pair"][0].devices(), type(got["pair"][1]), got["names"]) == ({DEVICES[-1]}, np.ndarray, ["a"])
    with pytest.raises(ValueError, match=r"no entry for the array batch\['pair'\]\[0\]"):
        converted(batch, device={"x": ROWS})


def test_odd_arrays():
    bfloat = np.arange(3).astype(jax.numpy.bfloat16)
    arrays = [np.arange(3, dtype=">i4"), np.arange(3, dtype=">i8"), np.arange(3.0)[::-1], bfloat, np.array(True)]
    for got, original in zip(converted(arrays), arrays, strict=True):
        assert isinstance(got, jax.Array)
        assert got.tolist() == original.tolist()
    assert type(converted(np.array(["a"]))) is np.ndarray


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32), 1e300, 1_700_000_001.0, 1e300j])
def test_64_bit_values_are_refused_or_kept(value):
    batch = {"id": np.array([value])}
    with pytest.raises(OverflowError, match=r"batch\['id'\] holds .*jax_enable_x64"):
        converted(batch)
    with jax.enable_x64(True):  # on this thread alone
        assert converted(batch)["id"].tolist() == [value]


def test_64_bit_values_that_fit_are_narrowed():
    floats = np.array([0.1, np.nan, -np.inf, 2.0**40])
    integers, rounded = converted((np.array([2**31 - 1, -(2**31)]), floats))
    assert (integers.dtype, integers.tolist()) == (np.int32, [2**31 - 1, -(2**31)])
    np.testing.assert_array_equal(rounded, floats.astype(np.float32))


def test_the_callers_default_device_counts():
    with jax.default_device(DEVICES[-1]):
        assert converted(np.arange(3)).devices() == {DEVICES[-1]}


def test_a_short_last_batch_is_an_error_in_its_turn(settings):
    dataset = fl.range(10).map(lambda x: {"x": x})
    loader = fl.Loader(dataset.batch(4), output="jax", device=ROWS, **settings)
    batches = iter(loader)
    assert [next(batches)["x"].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match=r"batch\['x'\], of shape \(2,\).*drop_remainder=True"):
        next(batches)
    assert saved(loader) == state_after(dataset.batch(4), 2)
    *_, last = fl.Loader(dataset.batch(4, collate=fl.pad(batch_size=4)), output="jax", device=ROWS)
    assert last["valid"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("device", ["cuda", PartitionSpec("data"), {"x": 0}, MESH])
def test_a_wrong_device_is_refused_at_once(device):
    with pytest.raises(TypeError, match="NamedSharding"):
        fl.Loader(fl.range(3), output="jax", device=device)

import errno

import pytest
from helpers import epochs, numbered_tar, plain, restored, saved

import feedline as fl


def fragile(n):
    if n in (3, 7):
        raise ValueError(f"bad {n}")
    return n


GOOD = [n for n in range(20) if n not in (3, 7)]


@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds.map(fragile),
        lambda ds: ds.map(fragile).filter(lambda n: True).map(abs),
        lambda ds: ds.flat_map(lambda n: [fragile(n)]).filter(lambda n: True),
    ],
)
def test_case_23_skip_errors(tmp_path, settings, build, caplog):
    dataset = build(fl.read(numbered_tar(tmp_path / "a.tar", range(20))).map(lambda sample: int(sample["cls"])))
    with fl.Loader(dataset.skip_errors(2), **settings) as loader:
        seen, states = zip(*((n, saved(loader)) for n in loader), strict=True)
    assert list(seen) == GOOD
    assert all(text in caplog.text for text in ("'k3'", "'k7'", "bad 7", "2 of at most 2"))
    for step, state in enumerate(states[:-1], 1):
        assert list(restored(dataset.skip_errors(2), state)) == GOOD[step:]
    for start in (saved(fl.Loader(dataset.skip_errors(1))), states[3]):  # the count survives a resume
        with restored(dataset.skip_errors(1), start, **settings) as loader:
            with pytest.raises(ValueError, match=r"(?s)bad 7.*map\(.*'k7' in .*a\.tar.*skip_errors\(1\)"):
                list(loader)


@pytest.mark.parametrize("method", ["skip_errors", "replace_errors"])
@pytest.mark.parametrize("error", [fl.StorageError("x"), TimeoutError(), MemoryError(), OSError(errno.EIO, "x")])
def test_faults_of_the_system_are_never_hidden(method, error):
    def fail(n):
        raise error

    with pytest.raises(type(error)):
        list(getattr(fl.range(5).map(fail), method)(99))


@pytest.mark.parametrize("method", ["skip_errors", "replace_errors"])
def test_a_dead_worker_is_never_hidden(method):
    import os

    dataset = getattr(fl.range(9).map(lambda n: n == 4 and os._exit(1)), method)(99)
    with fl.Loader(dataset, workers=1, method="process") as loader, pytest.raises(fl.WorkerError):
        list(loader)


def test_replace_errors_keeps_lengths_and_ranks_in_step(settings, caplog):
    def fails(n):
        return 1 // (n not in (3, 4, 19)) * n

    dataset = fl.range(20).map(fails).replace_errors(3)
    expected = [{3: 5, 4: 5, 19: 0}.get(n, n) for n in range(20)]
    assert [dataset[at] for at in range(20)] == expected
    assert epochs(dataset, 2, **settings) == [expected] * 2
    assert "element 19 " in caplog.text
    for rank in range(2):
        ours = epochs(dataset.shuffle(0).shard(rank, 2, "drop").batch(5), 1, **settings)
        assert ours == epochs(fl.source(expected).shuffle(0).shard(rank, 2, "drop").batch(5), 1)
    seen = []
    with pytest.raises(ZeroDivisionError, match=r"replace_errors\(2\)"):
        seen.extend(fl.range(20).map(fails).replace_errors(2))
    assert plain(seen) == expected[:19]


def test_replace_errors_ends_when_nothing_is_good():
    with pytest.raises(ZeroDivisionError):
        list(fl.range(3).map(lambda n: n / 0).replace_errors(99))

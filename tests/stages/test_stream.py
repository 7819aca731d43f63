import pytest
from helpers import epochs, numbered_tar, restored, saved, write_tar

import feedline as fl


def numbers(*arguments, **options):
    return fl.stream(*arguments, **options).map(lambda sample: int(sample["cls"]))


def test_a_file_that_ends_gives_its_turn_to_the_next(tmp_path):
    for at, part in enumerate([[0], [10, 11, 12, 13], [], [30, 31], [40]]):
        numbered_tar(tmp_path / f"{at}.tar", part)
    assert list(numbers(tmp_path, parallel=2)) == [0, 10, 30, 11, 31, 12, 40, 13]


def test_a_seed_reorders_the_files_in_each_epoch(tmp_path):
    for at in range(9):
        numbered_tar(tmp_path / f"{at}.tar", [at])
    seen = epochs(numbers(tmp_path, seed=0), 3)
    assert len(set(map(tuple, seen))) == 3
    assert all(sorted(epoch) == list(range(9)) for epoch in seen)


@pytest.mark.parametrize(("suffix", "mode"), [("tar", "w"), ("tar.gz", "w:gz")])
def test_restore_at_every_step_with_samples_of_very_different_sizes(tmp_path, suffix, mode, settings):
    for at, (count, size) in enumerate([(9, 400_000), (14, 10), (3, 1_500_000), (7, 200_000)]):
        samples = [{"__key__": str(n), "cls": b"%d" % (100 * at + n), "bin": bytes(size)} for n in range(count)]
        write_tar(tmp_path / f"{at}.{suffix}", samples, mode)
    dataset = numbers(tmp_path, seed=3, parallel=3)
    reference = list(dataset)
    with fl.Loader(dataset, **settings) as loader:
        states = [saved(loader) for _ in loader]
    inline = fl.Loader(dataset, workers=0)
    assert states == [saved(inline) for _ in inline]
    for step, state in enumerate(states[:-1], 1):
        assert list(restored(dataset, state)) == reference[step:]


def test_case_36_a_cut_shard_is_an_error_at_the_same_step_however_it_runs(tmp_path, settings):
    numbered_tar(tmp_path / "a.tar", range(50))
    cut = numbered_tar(tmp_path / "b.tar", range(100, 150))
    cut.write_bytes(cut.read_bytes()[: 20 * 1024 + 513])
    seen, inline = [], []
    with fl.Loader(numbers(tmp_path), **settings) as loader, pytest.raises(fl.StorageError, match=r"b\.tar"):
        seen.extend(loader)
    with pytest.raises(fl.StorageError):
        inline.extend(numbers(tmp_path))
    assert seen == inline
    assert seen[:38] == [n + base for n in range(19) for base in (0, 100)]

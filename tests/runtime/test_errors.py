import threading
import traceback

import pytest
from helpers import PROCESSES, numbered_tar, restored, saved

import feedline as fl


def failing_at(bad, error):
    def fragile(x):
        if x == bad:
            raise error
        return x

    return fragile


@pytest.mark.parametrize(("raised", "seen"), [(IndexError, IndexError), (StopIteration, RuntimeError)])
@pytest.mark.parametrize("stage", ["map", "filter", "source", "collate"])
def test_case_24_an_error_is_never_a_short_epoch(settings, raised, seen, stage):
    fragile = failing_at(3, raised)

    class Source:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return fragile(index)

    dataset = {
        "map": fl.range(9).map(fragile),
        "filter": fl.range(9).filter(lambda x: fragile(x) + 1),
        "source": fl.source(Source()),
        "collate": fl.range(9).batch(1, collate=lambda xs: fragile(xs[0])),
    }[stage]
    with fl.Loader(dataset, **settings) as loader:
        for batches in (dataset, loader):
            before = []
            with pytest.raises(seen, match="element 3 "):
                before.extend(batches)
            assert before == [0, 1, 2]


def test_the_earliest_failure_wins_and_a_state_taken_then_resumes(settings):
    def build(*bad):
        first, second = (failing_at(n, KeyError) for n in bad)
        return fl.range(3000).map(first).map(second).batch(10)

    seen = []
    with fl.Loader(build(2005, 1995), **settings) as loader, pytest.raises(KeyError, match="element 1995 "):
        seen.extend(loader)
    assert len(seen) == 199
    assert next(iter(restored(build(-1, -1), saved(loader))))[0] == 1990


def test_a_pass_that_failed_does_not_pretend_to_have_ended():
    batches = iter(fl.Loader(fl.range(3).map(failing_at(0, KeyError))))
    for _ in range(2):
        with pytest.raises(KeyError):
            next(batches)


@pytest.mark.parametrize("open_files", [fl.read, fl.stream])
def test_errors_keep_the_users_frames_and_name_stage_file_and_key(tmp_path, settings, open_files):
    numbered_tar(tmp_path / "a.tar", range(20))
    numbered_tar(tmp_path / "b.tar", range(20, 40))
    labels = open_files(tmp_path).map(lambda sample: int(sample["cls"])).filter(bool)
    dataset = labels.map(failing_at(27, ZeroDivisionError)).batch(4)
    with fl.Loader(dataset, **settings) as loader, pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert caught.value.__notes__ == [f"In map(fragile), at key 'k27' in {tmp_path / 'b.tar'}."]
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert [frame.filename for frame in frames] == [__file__] * 2
    assert frames[-1].line == "raise error"


def test_our_frames_are_shown_on_request(monkeypatch, settings):
    monkeypatch.setenv("FEEDLINE_TRACEBACK", "full")
    with fl.Loader(fl.range(3).map(lambda x: 1 / x), **settings) as loader:
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
    assert "apply" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]


@pytest.mark.parametrize("baggage", [lambda: 7, threading.Lock])
def test_awkward_exceptions_keep_their_type_across_processes(baggage):
    class Awkward(Exception):
        def __init__(self, one, *, other):
            super().__init__(f"{one} and {other}")
            self.baggage = baggage()

    def fail(x):
        raise Awkward(1, other=2)

    with fl.Loader(fl.range(3).map(fail), **PROCESSES) as loader, pytest.raises(Awkward, match="1 and 2"):
        list(loader)


def test_a_function_may_change_the_dict_that_it_is_given(settings):
    def relabel(sample):
        sample["y"] = int(sample.pop("cls"))
        return sample

    samples = [{"cls": "bad" if n == 150 else str(n)} for n in range(200)]
    for _ in range(2):
        seen = []
        with fl.Loader(fl.source(samples).map(relabel), **settings) as loader:
            with pytest.raises(ValueError, match="element 150 "):
                seen.extend(loader)
        assert seen == [{"y": n} for n in range(150)]

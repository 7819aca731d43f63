import queue

import numpy as np
import pytest
from helpers import INLINE, epochs, restored, saved, state_after, take

import feedline as fl


class Shuffling:
    """Keeps its own epoch, in a state that JSON alone would change."""

    def __init__(self):
        self.state = {0: (0, 0), "noise": np.arange(3, dtype=np.uint8), "tag": b"\xff"}
        self.read = 0

    def __iter__(self):
        epoch, at = self.state[0]
        order = np.random.default_rng(epoch).permutation(10).tolist()
        for index in range(at, 10):
            self.state[0], self.read = (epoch, index + 1), self.read + 1
            yield order[index]
        self.state[0] = (epoch + 1, 0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert (type(state[0]), state["noise"].dtype, state["tag"]) == (tuple, np.uint8, b"\xff")
        self.state = state


class Letters:
    """Its iterator keeps the state."""

    def __iter__(self):
        return LetterIterator()


class LetterIterator:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 4:
            raise StopIteration
        self.at += 1
        return "abcd"[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_source_with_a_state_resumes_at_every_step_and_between_epochs(settings, caplog):
    reference = epochs(fl.iterate(Shuffling()), 4)
    everything, states = [x for epoch in reference for x in epoch], []
    with fl.Loader(fl.iterate(Shuffling()), **settings) as loader:
        for epoch in range(2):
            states += [(10 * epoch + step, saved(loader)) for step, _ in enumerate(loader, 1)]
            states.append((10 * epoch + 10, saved(loader)))
    for step, state in states:
        source = Shuffling()
        resumed = restored(fl.iterate(source), state)
        rest = list(resumed) + list(resumed)
        assert rest == everything[step : step // 10 * 10 + 20]
        assert source.read == len(rest)
    assert not caplog.records


def test_the_iterator_may_keep_the_state(caplog):
    assert list(restored(fl.iterate(Letters()), state_after(fl.iterate(Letters()), 1))) == ["b", "c", "d"]
    assert not caplog.records


def test_without_a_state_it_replays_and_says_so_once(caplog):
    dataset = fl.iterate(lambda: (n for n in range(6)))
    state = state_after(dataset, 4)
    assert list(restored(dataset, state)) == list(restored(dataset, state)) == [4, 5]
    assert ["replaying 4" in record.message for record in caplog.records] == [True]
    with pytest.raises(fl.StateError, match="only 2"):
        list(restored(fl.iterate([0, 1]), state))


def test_an_abandoned_pass_loses_nothing_of_the_next(settings):
    with fl.Loader(fl.iterate(Shuffling()), **settings) as loader:
        take(loader, 2)
        assert sorted(loader) == list(range(10))


def test_inline_nothing_is_read_before_it_is_needed():
    source = Shuffling()
    batches = iter(fl.Loader(fl.iterate(source).batch(2), **INLINE))
    for step in range(1, 6):
        next(batches)
        assert source.read == 2 * step


@pytest.mark.parametrize("spent", [lambda: (n for n in range(4)), LetterIterator])
def test_a_second_epoch_of_a_spent_iterator_is_an_error(spent, settings):
    with fl.Loader(fl.iterate(spent()), **settings) as loader:
        assert len(list(loader)) == 4
        with pytest.raises(ValueError, match="only once"):
            list(loader)


def test_elements_before_a_failure_come_out(settings):
    def failing():
        yield from range(1000)
        raise KeyError("gone")

    seen = []
    with fl.Loader(fl.iterate(failing), **settings) as loader, pytest.raises(KeyError, match="element 1000 "):
        seen.extend(loader)
    assert seen == list(range(1000))


@pytest.mark.parametrize("steps", [4, 10])
def test_the_pass_after_a_break_does_not_depend_on_how_far_was_read_ahead(steps, settings):
    reference = epochs(fl.iterate(Shuffling()), 3)
    with fl.Loader(fl.iterate(Shuffling()), **settings) as loader:
        list(loader)
        loader.start_prefetch()
        loader.close()
        assert take(loader, steps) == reference[1][:steps]
        assert list(loader) == reference[2 if steps == 10 else 0]


def test_take_does_not_wait_for_more_of_a_live_source(settings):
    live = queue.SimpleQueue()
    for n in range(100):
        live.put(n)
    with fl.Loader(fl.iterate(lambda: iter(live.get, None)).take(100), timeout=5, **settings) as loader:
        assert list(loader) == list(range(100))

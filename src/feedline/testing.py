"""Checks that a pipeline, with any stages of your own, keeps its order and resumes exactly."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from feedline.dataset import Dataset
from feedline.loader import Loader
from feedline.stages.values import detached, same

_WAYS: tuple[dict[str, Any], ...] = ({"workers": 3, "method": "thread"}, {"workers": 2, "method": "process"})
_AFTER_A_RESTORE = 50


def assert_resumable(
    dataset: Dataset[Any], steps: int = 100, epochs: int = 2, ways: Iterable[dict[str, Any]] = _WAYS
) -> None:
    """Raises AssertionError unless all `ways` to run `dataset` agree, and a restore at every step goes on exactly.

    It looks at the first `steps` batches, over `epochs` epochs at most. `ways` are arguments for the loader.
    """
    inline = Loader(dataset, workers=0)
    batches, states = [], [_saved(inline)]
    for batch in islice(_passes(inline, epochs), steps):
        batches.append(detached(batch))
        states.append(_saved(inline))

    def check(loader: Loader[Any], step: int, count: int, what: str) -> None:
        loader.load_state_dict(states[step])
        expected = batches[step : step + count]
        found = list(map(detached, islice(_passes(loader, epochs), len(expected))))
        for at, (one, other) in enumerate(zip(found, expected, strict=False), step):
            if not same(one, other):
                raise AssertionError(f"{what}, batch {at} is {one!r} and should be {other!r}.")
        if len(found) < len(expected):
            raise AssertionError(f"{what}, the batches end at {step + len(found)} and should go on.")

    for step in range(len(batches)):
        check(Loader(dataset, workers=0), step, _AFTER_A_RESTORE, f"After a restore at step {step}")
    for way in ways:
        with Loader(dataset, **way) as loader:
            check(loader, 0, steps, f"With {way}")
            check(loader, len(batches) // 2, steps, f"With {way}, after a restore at step {len(batches) // 2}")


def _saved(loader: Loader[Any]) -> Any:
    return json.loads(json.dumps(loader.state_dict()))


def _passes(loader: Loader[Any], epochs: int) -> Iterator[Any]:
    while loader.epoch < epochs:
        yield from loader

import asyncio

import pytest
from helpers import epochs

import feedline as fl


async def late_first(n):
    await asyncio.sleep((3 - n % 4) / 1000)
    return -n


def test_results_keep_their_order_and_their_draws(settings):
    async def draw(n, rng):
        await asyncio.sleep((3 - n % 4) / 1000)
        return rng.random()

    dataset = fl.range(300).map(late_first)
    assert epochs(dataset, 1, **settings) == [[-n for n in range(300)]]
    assert epochs(dataset.random_map(draw, 0), 1, **settings) == epochs(
        dataset.random_map(lambda n, r: r.random(), 0), 1
    )


@pytest.mark.parametrize("way", [{"workers": 0}, {"workers": 2, "method": "thread"}])
def test_concurrency_is_reached_and_never_passed(way):
    waiting, counts = set(), []

    async def call(n):
        waiting.add(n)
        counts.append(len(waiting))
        await asyncio.sleep(0.005)
        waiting.remove(n)

    with fl.Loader(fl.iterate(range(400)).map(call, concurrency=10).batch(100), **way) as loader:
        list(loader)
    assert max(counts) == 10


def test_the_first_failure_in_order_is_the_one_raised(settings):
    async def call(n):
        await asyncio.sleep(0.02 if n == 5 else 0)
        return 1 // (n not in (5, 9))

    seen = []
    with fl.Loader(fl.range(50).map(call), **settings) as loader, pytest.raises(ZeroDivisionError, match="element 5 "):
        seen.extend(loader)
    assert len(seen) == 5


def test_it_works_where_a_loop_is_running_already():
    async def notebook():
        return list(fl.range(3).map(late_first))

    assert asyncio.run(notebook()) == [0, -1, -2]

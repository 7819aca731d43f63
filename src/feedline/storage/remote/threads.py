"""Blocking work on many remote files at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

_AT_ONCE = 16


def side_by_side[T, R](work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`. Its threads are daemons, so that an error or an interrupt does not wait for the other files."""

    def run(item: T, result: Future[R]) -> None:
        try:
            result.set_result(work(item))
        except BaseException as error:
            result.set_exception(error)

    under_way: deque[Future[R]] = deque()
    for item in items:
        under_way.append(Future())
        threading.Thread(target=run, args=(item, under_way[-1]), name="feedline-fetcher", daemon=True).start()
        if len(under_way) == _AT_ONCE:
            yield under_way.popleft().result()
    yield from map(Future.result, under_way)

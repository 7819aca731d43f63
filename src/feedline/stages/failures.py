"""A failed element as a chunk, so that it can flow on to a stage that skips it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.stages.chunks import Applied, Chunk, Op, Ready, Work
from feedline.stages.values import Values


@dataclass(frozen=True)
class _Held:
    error: BaseException | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (None,)  # the error stays with the loader


class _Fail(Op):
    label = "an earlier stage"
    runs_user_code = False

    def apply(self, values: Values, extras: Sequence[Any], done: list[Any], work: Work) -> Values:
        raise RuntimeError("This element failed in an earlier stage.")


_FAIL = _Fail()


def failed(error: BaseException, name: str) -> Chunk:
    return Applied(_FAIL, Ready([_Held(error)], lambda index: name))


def failure_in(chunk: Chunk, index: int = 0) -> BaseException | None:
    if isinstance(chunk, Applied) and chunk.op is _FAIL:
        error: BaseException = chunk.inner.compute(Work())[index].error
        return error
    return None

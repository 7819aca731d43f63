"""Several datasets in set proportions, counted in samples or in tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, cast

import numpy as np

from feedline.errors import StateError
from feedline.order.mixture import Mixture, virtual_times
from feedline.order.seeds import Indices, Scope, Seed, combine, digest
from feedline.stages.chunks import Chunk, route
from feedline.stages.horizon import TAG, horizon_of
from feedline.stages.measure import Measured, Size
from feedline.stages.pieces import Cursor, Piece, Position, weave
from feedline.stages.stage import Context, Stage

# The weights of an epoch so far: `[first element, [[name, weight], ...]]` for each time that they were set.
type Schedule = list[list[Any]]

_LARGEST_PIECE = 8192


@dataclass(frozen=True)
class _Phase:
    """A stretch of an indexed mix in which no input ends."""

    start: int
    size: int | None
    mixture: Mixture
    offsets: tuple[int, ...]


@dataclass
class _Input:
    name: str
    weight: int  # 0 once it has ended
    spent: int  # samples or tokens in this phase
    saved: Position
    cursor: Cursor | None = None


@dataclass(frozen=True, eq=False)
class Mix(Stage):
    """Its position keeps each input's by name, so that inputs and weights may change at a restore."""

    sources: dict[str, Stage]
    weights: tuple[int, ...]
    seed: Seed
    drains: bool  # stop="all"
    size: Size | None

    @property
    def branches(self) -> dict[str, Stage]:
        return self.sources

    @cached_property
    def indexed(self) -> bool:
        return self.size is None and all(stage.indexed for stage in self.sources.values())

    @property
    def scans(self) -> bool:
        return False

    @cached_property
    def endless(self) -> bool:
        ends = [stage.endless for stage, weight in zip(self.sources.values(), self.weights, strict=True) if weight]
        return any(ends) if self.drains else all(ends)

    @cached_property
    def length(self) -> int | None:
        return sum(phase.size or 0 for phase in self._phases) if self.indexed and not self.endless else None

    @property
    def rereads(self) -> bool:
        return self.size is not None

    @property
    def reshuffles(self) -> bool:
        return True

    def signature(self) -> str:
        stop, by = "all" if self.drains else "first", "size" if self.size else "sample"
        return f"mix(seed={self.seed.value}, stop={stop!r}, by {by})"

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        owners, inner = np.empty_like(indices), np.empty_like(indices)
        phases = np.searchsorted([phase.start for phase in self._phases], indices, "right") - 1
        for number in np.unique(phases).tolist():
            phase, at = self._phases[number], np.flatnonzero(phases == number)
            key = self._key(scope.select(at), phase.start)
            owners[at], before = phase.mixture.look_up(indices[at] - phase.start, phase.size, key)
            inner[at] = before + np.array(phase.offsets)[owners[at]]
        inputs = list(self.sources.items())
        return route(owners, lambda n, at: inputs[n][1].get(inner[at], scope.select(at).inside(inputs[n][0])))

    def locate(self, index: int, scope: Scope) -> Position:
        phase = next(phase for phase in reversed(self._phases) if phase.start <= index)
        block, column = divmod(index - phase.start, phase.mixture.block)
        owners, before = phase.mixture.deal(np.array([block]), phase.size, self._key(scope, phase.start))
        spent = (before[0] + np.bincount(owners[0, :column], minlength=len(self.weights))).tolist()
        inputs = [
            [name, weight, taken, stage.locate(offset + taken, scope.inside(name))]
            for (name, stage), weight, taken, offset in zip(
                self.sources.items(), phase.mixture.weights, spent, phase.offsets, strict=True
            )
        ]
        return [index, TAG, [[0, self._recipe]], phase.start, inputs, {}]

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        scope = context.scope
        count, _, schedule, start, saved, horizon = position or (0, None, [], 0, [], {})
        context = context.reaching(horizon)
        schedule = self._schedule(schedule, count, context)
        inputs = {name: _Input(name, *rest) for name, *rest in saved}
        changes = {first: recipe for first, recipe in schedule if first >= count}
        while True:
            if (recipe := changes.pop(count, None)) is not None:
                # Inputs that are gone are forgotten; those with weight 0 keep their place.
                inputs = {
                    name: replace(inputs.get(name) or _Input(name, 0, 0, None), weight=w, spent=0) for name, w in recipe
                }
                start = count
            active = [self._opened(one, context) for one in inputs.values() if one.weight]
            if not active:
                return
            plan = self._by_size if self.size else self._by_sample
            owners, ended = plan(active, count - start, self._key(scope, start))
            if len(owners) > (room := min(changes, default=count + len(owners) + 1) - count) - 1:
                owners, ended = owners[:room], []
            if len(owners):
                head = [TAG + context.path, schedule, start]
                yield self._piece(list(inputs.values()), active, owners, count, head)
                count += len(owners)
            for one in ended:
                assert one.cursor
                one.cursor.raise_if_failed()
                if not self.drains:
                    return
                one.weight = 0
            if ended and not self.size:
                inputs, start = {name: replace(one, spent=0) for name, one in inputs.items()}, count

    @cached_property
    def _sees_into_mixes(self) -> bool:
        return self.rereads and sum(isinstance(stage, Mix) for stage in self.walk()) > 1

    @cached_property
    def _recipe(self) -> list[list[Any]]:
        return [[name, weight] for name, weight in zip(self.sources, self.weights, strict=True)]

    @cached_property
    def _phases(self) -> list[_Phase]:
        phases: list[_Phase] = []
        start, weights, offsets = 0, self.weights, (0,) * len(self.weights)
        while any(weights) and (self.drains or not phases):
            mixture = Mixture(weights)
            lengths = [
                stage.length if weight else None for stage, weight in zip(self.sources.values(), weights, strict=True)
            ]
            supply = [
                length if length is None else length - used for length, used in zip(lengths, offsets, strict=True)
            ]
            size = None if all(have is None for have in supply) else mixture.reach(supply)
            phases.append(_Phase(start, size, mixture, offsets))
            if size is None:
                break
            ended = mixture.lacking(supply, size + 1)
            weights = tuple(0 if number in ended else weight for number, weight in enumerate(weights))
            start, offsets = start + size, tuple(map(sum, zip(offsets, mixture.shares(size), strict=True)))
        return phases

    def _key(self, scope: Scope, start: int) -> Any:
        return combine(scope.order_key(self.seed), start)

    def _schedule(self, saved: Schedule, count: int, context: Context) -> Schedule:
        """The saved weights as far as any later stage has read, and this mix's own after that."""
        reached, used = max(context.horizon.get(TAG + context.path, [0, []]), [count, saved], key=itemgetter(0))
        schedule = [entry for entry in used if entry[0] < reached]
        return schedule if schedule and schedule[-1][1] == self._recipe else [*schedule, [reached, self._recipe]]

    def _opened(self, one: _Input, context: Context) -> _Input:
        if one.name not in self.sources:
            raise StateError(
                f"The state needs the mix's input {one.name!r} to finish a window that is open. "
                "To retire an input, keep it in the mix with weight 0."
            )
        if one.cursor is None:
            stage, inner = self.sources[one.name], replace(context.inside(one.name), needed=0)
            pieces = partial(Measured, stage, self.size, one.saved, inner) if self.size else None
            one.cursor = pieces() if pieces else Cursor(stage.open(one.saved, inner), one.saved)
        return one

    def _by_sample(self, active: list[_Input], done: int, key: int) -> tuple[Indices, list[_Input]]:
        """The inputs of the next places, in whole blocks, and those that end the phase there."""
        mixture = Mixture(tuple(one.weight for one in active))
        first = done // mixture.block
        low, wanted = first * mixture.block, mixture.shares((first + 1) * mixture.block)
        supply = [one.spent + _topped_up(one, share - one.spent) for one, share in zip(active, wanted, strict=True)]
        for number in mixture.lacking(supply, low + mixture.block):  # only an end may shorten a block
            cast(Cursor, active[number].cursor).raise_if_failed()
        stop = mixture.reach(supply, low, low + _LARGEST_PIECE)
        whole = stop - stop % mixture.block > low
        stop -= stop % mixture.block if whole else 0
        owners, _ = mixture.deal(np.arange(first, stop // mixture.block + (not whole)), stop, key)
        ended = [] if whole else [active[number] for number in mixture.lacking(supply, stop + 1)]
        return owners.ravel()[done - low : stop - low], ended

    def _by_size(self, active: list[_Input], done: int, key: int) -> tuple[Indices, list[_Input]]:
        """Merges the inputs by when their elements are due, until one input has no more at hand."""
        if ended := [one for one in active if not _topped_up(one, 1)]:
            return np.empty(0, np.int64), ended
        times = [virtual_times(_sizes(one), one.spent, one.weight, combine(key, digest(one.name))) for one in active]
        order = np.argsort(np.concatenate(times), kind="stable")
        counts = np.array(list(map(len, times)))
        stop = np.flatnonzero(np.isin(order, counts.cumsum() - 1))[0] + 1
        return np.arange(len(active)).repeat(counts)[order[:stop]], []

    def _piece(self, inputs: list[_Input], active: list[_Input], owners: Indices, count: int, head: list[Any]) -> Piece:
        cursors = [one.cursor for one in active if one.cursor]
        totals = [np.append(0, _sizes(one).cumsum()) if self.size else range(len(owners) + 1) for one in active]
        busy = [(one.name, one.weight, one.spent, total) for one, total in zip(active, totals, strict=True)]
        idle = [(one.name, one.cursor or one.saved) for one in inputs if not one.weight]
        resting = [[name, 0, 0, at.position() if isinstance(at, Cursor) else at] for name, at in idle]
        peeks = [cursor.peek(cursor.available).mark for cursor in cursors] if self._sees_into_mixes else []
        chunk, progress = weave(cursors, owners)
        for one, total, taken in zip(active, totals, np.bincount(owners, minlength=len(active)), strict=True):
            one.spent += int(total[taken])

        def mark(k: int) -> Position:
            moved = progress(k)
            places = [
                [name, weight, spent + int(total[taken]), position]
                for (name, weight, spent, total), (taken, position) in zip(busy, moved, strict=True)
            ]
            # The last element was chosen over the next of each other input.
            passed = [peek(moved[n][0] + 1) for n, peek in enumerate(peeks) if n != owners[k - 1]]
            return [count + k, *head, places + resting, horizon_of(passed)]

        return Piece(chunk, count, mark)


def _topped_up(one: _Input, least: int) -> int:
    assert one.cursor
    return one.cursor.top_up(least)


def _sizes(one: _Input) -> Indices:
    assert isinstance(one.cursor, Measured)
    return np.asarray(np.maximum(one.cursor.measures, 1))  # or an input of empty samples would keep the turn

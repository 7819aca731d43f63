"""A fixed number of independent pipelines that take turns. Any world size that divides it can run them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.order.seeds import Indices, Scope
from feedline.stages.chunks import Chunk
from feedline.stages.expand import Expand
from feedline.stages.map import Map
from feedline.stages.pieces import Cursor, Piece, Position, weave
from feedline.stages.select import Slice
from feedline.stages.stage import Context, Stage
from feedline.stages.stream import Stream

ENDED = "ended"  # as a lane's position
_LARGEST_PIECE = 8192


@dataclass(frozen=True, eq=False)
class Lanes(Stage):
    """Its position is `[offset, lanes, [[lane, turns taken, position], ...]]`, for this rank's lanes only.

    Rank `r` has the lanes `offset + r`, `offset + r + world_size` and so on: as under `shard`, the deal
    begins at the position from which the ranks set out together.
    """

    lanes: int
    build: Callable[[int], Stage]
    rank: int = 0
    world_size: int = 1
    _built: dict[int, Stage] = field(default_factory=dict, compare=False)

    def lane(self, number: int) -> Stage:
        if number not in self._built:
            self._built[number] = self.build(number)
        return self._built[number]

    @property
    def branches(self) -> dict[str, Stage]:
        return {"lane": self.lane(0)}

    @property
    def indexed(self) -> bool:
        return False

    @cached_property
    def endless(self) -> bool:
        return self.lane(0).endless

    @property
    def skips_indices(self) -> bool:
        return self.world_size > 1 or not self.endless

    def signature(self) -> str:
        return f"lanes({self.lanes})"

    def count(self, position: Position) -> int:
        return sum(turns for _, turns, _ in self._own(position)[1])

    def open(self, position: Position, context: Context) -> Iterator[Piece]:
        offset, own = self._own(position)
        count = self.count(position)
        turns = {number: taken for number, taken, saved in own if saved != ENDED}
        ended = {number: taken for number, taken, saved in own if saved == ENDED}
        inner = replace(context, stride=1, needed=0)
        cursors = {
            number: Cursor(self.lane(number).open(saved, inner.inside(number)), saved)
            for number, _, saved in own
            if saved != ENDED
        }
        while turns:
            least = min(turns.values())
            due = [number for number, taken in turns.items() if taken == least]
            if not cursors[due[0]].fill(1):
                cursors.pop(due[0]).raise_if_failed()
                ended[due[0]] = turns.pop(due[0])
                continue
            # Lanes are filled as their turn comes, so that the first batch does not wait for all of them.
            ready = next((at for at, number in enumerate(due) if not cursors[number].available), len(due))
            rounds = 1
            if ready == len(turns):
                rounds = min(max(1, _LARGEST_PIECE // ready), *(cursor.available for cursor in cursors.values()))
            due = due[:ready]
            idle = [(n, turns[n], cursors[n].position) if n in turns else (n, ended[n], None) for n, _, _ in own]
            chunk, progress = weave([cursors[number] for number in due], np.tile(np.arange(ready), rounds))
            ids = ((least + np.arange(rounds))[:, None] * self.lanes + due).ravel()
            yield Piece(chunk, count, partial(_mark, [offset, self.lanes], idle, due, progress), ids)
            count += len(ids)
            turns.update(dict.fromkeys(due, least + rounds))

    def _own(self, position: Position) -> tuple[int, list[Any]]:
        position = position or (0, 0, [[number, 0, None] for number in range(self.lanes)])
        offset, _, lanes = position
        if len(lanes) < self.lanes:
            return offset, lanes
        offset = sum(turns for _, turns, _ in lanes) % self.world_size
        return offset, [lane for lane in lanes if (lane[0] - offset) % self.world_size == self.rank]


def _mark(head: list[int], before: list[Any], due: list[int], progress: Callable[[int], Any], k: int) -> Position:
    moved = dict(zip(due, progress(k), strict=True))
    lanes = [
        [number, turns + moved[number][0], moved[number][1]]
        if number in moved
        else [number, turns, at() if at else ENDED]
        for number, turns, at in before
    ]
    return [*head, lanes]


@dataclass(frozen=True, eq=False)
class _Part(Slice):
    """All lanes see the parent in one order, or their parts would overlap."""

    @property
    def scans(self) -> bool:
        return True

    @property
    def blocks(self) -> Indices | None:
        blocks = self.parent.blocks
        return None if blocks is None else np.maximum(-((self.start - blocks) // self.step), 0)

    def get(self, indices: Indices, scope: Scope) -> Chunk:
        return super().get(indices, replace(scope, salt=0))


def part_of(stage: Stage, lane: int, lanes: int) -> Stage:
    if stage.indexed:
        return _Part(stage, lane, None, lanes)
    if isinstance(stage, (Map, Expand)):
        return replace(stage, parent=part_of(stage.parent, lane, lanes))
    if not isinstance(stage, Stream):
        raise TypeError(
            "part() divides a MapDataset by index, or fl.stream by file, with only maps and filters after it. "
            "Apply it to the source, and add the other stages afterwards."
        )
    if len(stage.files) < lanes:
        raise ValueError(f"{len(stage.files)} files cannot feed {lanes} lanes. Use fewer lanes, more files or fl.read.")
    # The lanes read side by side already, and a rank may have hundreds.
    return replace(stage, share=slice(lane, None, lanes), parallel=-(-stage.parallel // lanes))

"""What a pipeline's shape means for its state, and the state's format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from feedline.errors import StateError
from feedline.stages.batch import Batch
from feedline.stages.chunks import Op
from feedline.stages.iterate import Iterate
from feedline.stages.map import Map
from feedline.stages.pieces import Position
from feedline.stages.shard import Shard
from feedline.stages.stage import Stage, chain

VERSION = 1
_KEYS = {"version": int, "epoch": int, "position": str, "pipeline": str, "rank": str}
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Point(NamedTuple):
    epoch: int
    # At an epoch's start this is None, or for fl.iterate {"after": the last position of the epoch before}.
    position: Position = None

    @property
    def begun(self) -> bool:
        return self.position is not None and not isinstance(self.position, dict)


@dataclass(frozen=True)
class Plan:
    stage: Stage
    fingerprint: str
    rank: str  # "3/8" if the state is that rank's alone, else empty
    last_index: int | None  # the most that a position can be, where it is a number
    iterates: bool
    ops: list[Op]

    @property
    def seeds_globals(self) -> bool:
        return any(op.seeds_globals for op in self.ops)

    def next_epoch(self, point: Point) -> Point:
        """The start of the epoch after `point`'s."""
        own_state = any(isinstance(step, Iterate) and step.history.has_state for step in self.stage.walk())
        return Point(point.epoch + 1, {"after": point.position} if own_state and point.begun else None)

    def dump(self, point: Point) -> dict[str, Any]:
        """Flat, with text for the parts that vary, so that checkpoint libraries see the same keys at every step."""
        epoch, position = point
        return {
            "version": VERSION,
            "epoch": epoch,
            "position": str(position) if type(position) is int else _encode(position),
            "pipeline": self.fingerprint,
            "rank": self.rank,
        }

    def load(self, state: Mapping[str, Any]) -> Point:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise StateError(f"The state has format {version}; this feedline reads {VERSION}. Upgrade feedline.")
        if version != VERSION or not all(isinstance(state.get(key), kind) for key, kind in _KEYS.items()):
            raise StateError(f"This is not a state from fl.Loader.state_dict(), which has the keys {list(_KEYS)}.")
        try:
            saved, point = json.loads(state["pipeline"]), Point(state["epoch"], json.loads(state["position"]))
        except (ValueError, RecursionError) as error:
            raise StateError(f"The state is damaged ({error}). Load an earlier checkpoint.") from None
        for then, now in zip_longest(saved, json.loads(self.fingerprint), fillvalue="no further stage"):
            if then != now:
                raise StateError(
                    f"The state was saved from another pipeline.\n  It had:   {then}\n  This has: {now}\n"
                    "Build the pipeline as it was, or start without the state."
                )
        self._check_rank(state["rank"])
        index = point.position if isinstance(point.position, int) else 0
        if point.epoch < 0 or not 0 <= index <= (index if self.last_index is None else self.last_index):
            raise StateError("The state is damaged (a place outside the data). Load an earlier checkpoint.")
        return point

    def _check_rank(self, saved: str) -> None:
        if saved == self.rank:
            return
        then, now = (f"rank {tag.replace('/', ' of ')}" if tag else "all ranks" for tag in (saved, self.rank))
        raise StateError(
            f"The state belongs to {then}, and this loader to {now}. Ranks keep their own states under "
            'remainder="uneven", or when more than maps and batch follow shard: give each rank its own. '
            "To change the world size, put those stages before shard, or use fl.lanes."
        )


def plan_for(stage: Stage) -> Plan:
    steps = list(chain(stage))
    # The position passes unchanged through the last maps and batches and the shard before them.
    while isinstance(steps[0], (Map, Batch)):
        del steps[0]
    last = steps.pop(0) if isinstance(steps[0], Shard) else None
    shards = [shard for shard in steps[0].walk() if isinstance(shard, Shard)]
    if isinstance(last, Shard) and last.remainder == "uneven" and last.world_size > 1 and not last.endless:
        shards.append(last)
    return Plan(
        stage,
        _encode([signature for step in reversed(steps) if (signature := step.signature())]),
        ", ".join(dict.fromkeys(f"{shard.rank}/{shard.world_size}" for shard in shards)),
        last_index=steps[0].length,
        iterates=any(isinstance(step, Iterate) for step in stage.walk()),
        ops=[part for step in stage.walk() for part in vars(step).values() if isinstance(part, Op)],
    )

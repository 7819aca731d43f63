"""What a pipeline's shape means for its state, and the state's format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from feedline.errors import StateError
from feedline.order.seeds import digest
from feedline.stages.batch import Batch
from feedline.stages.chunks import Op
from feedline.stages.iterate import Iterate
from feedline.stages.map import Map
from feedline.stages.mix import Mix
from feedline.stages.pieces import Position
from feedline.stages.repeat import Repeat
from feedline.stages.shard import Shard
from feedline.stages.stage import Stage, chain

VERSION = 1
ALL_RANKS = ""
_MOST_LISTED = 4
encode = json.JSONEncoder(separators=(",", ":")).encode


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
    any_world_size: bool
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
        return make_state(self.fingerprint, {self.rank: point})

    def load(self, state: Mapping[str, Any]) -> Point:
        points = parse_state(state)
        _compare(json.loads(state["pipeline"]), json.loads(self.fingerprint))
        point = self._own_point(points)
        index = point.position if isinstance(point.position, int) else 0
        if point.epoch < 0 or not 0 <= index <= (index if self.last_index is None else self.last_index):
            raise StateError("The state is damaged (a place outside the data). Load an earlier checkpoint.")
        return point

    def _own_point(self, points: dict[str, Point]) -> Point:
        if self.rank in points:
            return points[self.rank]
        (saved, first), *others = points.items()
        is_whole = saved == ALL_RANKS or saved.endswith(f"/{len(points)}")
        if self.any_world_size and is_whole and all(other == first for _, other in others):
            return first
        then = f"{len(points)} ranks" if others else _ranks(saved)
        raise StateError(
            f"The state belongs to {then}, and this loader to {_ranks(self.rank)}. Give each rank its own state, or "
            'what fl.merge_states makes of all. The world size cannot change under remainder="uneven" at an epoch\'s '
            "end, or when more than maps and batch follow shard: put those stages before shard, or use fl.lanes."
        )


def _ranks(tag: str) -> str:
    return f"rank {tag.replace('/', ' of ')}" if tag else "all ranks"


def make_state(pipeline: str, points: Mapping[str, Point]) -> dict[str, Any]:
    """What varies is text, so that checkpoint libraries see the same keys at every step.

    They keep one copy of a key that ranks share, so what is one rank's alone stands under that rank's name.
    """
    places = {
        rank: {"epoch": epoch, "position": str(position) if type(position) is int else encode(position)}
        for rank, (epoch, position) in points.items()
    }
    return {"version": VERSION, "pipeline": pipeline, **(places.get(ALL_RANKS) or {"ranks": places})}


def parse_state(state: Mapping[str, Any]) -> dict[str, Point]:
    """By rank."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise StateError(f"The state has format {version}; this feedline reads {VERSION}. Upgrade feedline.")
    places = state.get("ranks", {ALL_RANKS: state}) if version == VERSION else None
    if not (isinstance(places, Mapping) and places and all(map(_is_place, places, places.values(), strict=True))):
        raise StateError("This is not a state from fl.Loader.state_dict(), or some of its keys are missing.")
    try:
        json.loads(state["pipeline"])
        return {rank: Point(place["epoch"], json.loads(place["position"])) for rank, place in places.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"The state is damaged ({error}). Load an earlier checkpoint.") from None


def _is_place(rank: Any, place: Any) -> bool:
    match rank, place:
        case str(), {"epoch": int(), "position": str()}:
            return True
    return False


def _fingerprint(stage: Stage, fixed: bool = False, reread: bool = False) -> list[Any]:
    """Each stage's signature, from the source on; with other inputs, `[signature, {name: fingerprint}]`."""
    steps: list[Any] = []
    for step in chain(stage):
        fixed, signature = fixed or step.scans, step.signature()
        if fixed and isinstance(step, Mix):
            signature += f" with the weights {dict(zip(step.sources, step.weights, strict=True))}, which are fixed here"
        # Under an index, a mix has no position. One that ends inside a stretch that is read again leaves none.
        reread = reread or step.rereads
        inner = {n: _fingerprint(b, fixed or (reread and not b.endless), reread) for n, b in step.branches.items()}
        fixed = fixed or (reread and isinstance(step, Repeat))
        if len(inner) > _MOST_LISTED and not any(isinstance(other, Mix) for other in step.walk()):
            inner = {"all": [f"inputs with the listing {digest(encode(inner)):016x}"]}
        steps += [[signature, inner]] if inner else [signature] if signature else []
    return steps[::-1]


def _compare(saved: list[Any], current: list[Any], where: str = "") -> None:
    for then, now in zip_longest(saved, current, fillvalue="no further stage"):
        (then, its_inputs), (now, inputs) = (step if isinstance(step, list) else (step, {}) for step in (then, now))
        if then != now:
            raise StateError(
                f"The state was saved from another pipeline{where}.\n  It had:   {then}\n  This has: {now}\n"
                "Build the pipeline as it was, or start without the state."
            )
        for name in its_inputs.keys() & inputs.keys():  # only a mix's names can differ
            _compare(its_inputs[name], inputs[name], f", in input {name!r} of {now}")


def plan_for(stage: Stage) -> Plan:
    # The position passes unchanged through the last maps and batches and the shard before them.
    base = next(step for step in chain(stage) if not isinstance(step, (Map, Batch)))
    last = base if isinstance(base, Shard) else None
    base = last.parent if last else base
    shards = [(step.rank, step.world_size) for step in base.walk() if isinstance(step, Shard)]
    shards += [step.share for step in base.walk() if isinstance(step, Iterate) and step.share]
    any_world_size = not shards
    if last and last.world_size > 1 and (last.dealt or (last.remainder == "uneven" and not last.endless)):
        shards.append((last.rank, last.world_size))
    return Plan(
        stage,
        encode(_fingerprint(base)),
        ", ".join(dict.fromkeys(f"{rank}/{size}" for rank, size in shards)),
        any_world_size,
        last_index=base.length,
        iterates=any(isinstance(step, Iterate) for step in stage.walk()),
        ops=[part for step in stage.walk() for part in vars(step).values() if isinstance(part, Op)],
    )

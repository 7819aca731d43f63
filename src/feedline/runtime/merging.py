"""Joins the states of all ranks into one."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.errors import StateError
from feedline.runtime.plan import ALL_RANKS, Point, make_state, parse_state
from feedline.stages.lanes import ENDED

DROP_IN = "feedline.torch"  # the key that holds the version of that loader's states


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state, which any rank can load, from every rank's `state_dict()` at the same step."""
    given = list(states)
    if not given:
        raise StateError("merge_states needs the state of every rank, and was given none.")
    if all(isinstance(state, Mapping) and DROP_IN in state for state in given):
        return {**given[0], "ranks": {rank: own for state in given for rank, own in state["ranks"].items()}}
    parsed = [parse_state(state) for state in given]
    pipeline = given[0]["pipeline"]
    if any(state["pipeline"] != pipeline for state in given):
        raise StateError("These states are from different pipelines. Merge those of one job's ranks.")
    # Ranks that read the same data, as under tensor parallelism, have the same name.
    points = {rank: point for each in parsed for rank, point in each.items()}
    if any(points[rank] != point for each in parsed for rank, point in each.items()):
        raise StateError("These states should be alike, and are not. Take every rank's at the same step.")
    first = next(iter(points))
    if "," in first:  # sharded more than once
        return make_state(pipeline, dict(sorted(points.items())))
    size = int(first.rpartition("/")[2] or 0)
    expected = [f"{rank}/{size}" for rank in range(size)] or [ALL_RANKS]
    if odd := sorted(points.keys() ^ set(expected)):
        raise StateError(f"merge_states needs one state from each of {size} ranks; these differ by {odd[:8]}.")
    last = json.loads(pipeline)[-1]
    if size and isinstance(last, list) and last[0].startswith("lanes("):
        epoch = min(point.epoch for point in points.values())
        return make_state(pipeline, {ALL_RANKS: Point(epoch, _merge_lanes([points[rank] for rank in expected], epoch))})
    return make_state(pipeline, {rank: points[rank] for rank in expected})


def _merge_lanes(points: list[Point], epoch: int) -> Any:
    if any(point.epoch > epoch + (not point.begun) for point in points):
        raise StateError("These states are from different epochs. Take every rank's at the same step.")
    if all(point.epoch == epoch and not point.begun for point in points):
        return None
    begun = [point.position for point in points if point.begun]
    if not begun or len({position[0] for position in begun}) > 1:
        raise StateError("These states are not of one step of one run. Take every rank's at the same step.")
    offset, count, _ = begun[0]
    lanes = {lane[0]: lane for position in begun for lane in position[2]}
    # A rank without a position has finished the epoch, or has not begun it.
    rests = [ENDED if point.epoch > epoch else None for point in points]
    return [0, count, [lanes.get(n) or [n, 0, rests[(n - offset) % len(points)]] for n in range(count)]]

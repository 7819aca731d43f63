"""Joins the states of all ranks into one."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from feedline.errors import StateError
from feedline.runtime.plan import EVERY_RANK, Point, encode, parse_state
from feedline.stages.lanes import ENDED


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state, which any rank can load, from every rank's `state_dict()` at the same step."""
    given = list(states)
    points = [parse_state(state) for state in given]
    if not given:
        raise StateError("merge_states needs the state of every rank, and was given none.")
    first, epoch = dict(given[0]), min(point.epoch for point in points)
    if any(state["pipeline"] != first["pipeline"] for state in given):
        raise StateError("These states are from different pipelines. Merge those of one job's ranks.")
    if all(state["rank"] in ("", EVERY_RANK) for state in given):
        if any(point != points[0] for point in points):
            raise StateError("These states should be alike, and are not. Take every rank's at the same step.")
        return first
    by_rank = {state["rank"]: point for state, point in zip(given, points, strict=True)}
    size = first["rank"].rpartition("/")[2] or "0"
    expected = [f"{rank}/{size}" for rank in range(int(size))]
    if len(by_rank) < len(given) or ("," not in first["rank"] and by_rank.keys() != set(expected)):
        odd = sorted(by_rank.keys() ^ set(expected)) or "one rank twice"
        raise StateError(f"merge_states needs one state from each of {size} ranks; these differ by {odd}.")
    last = json.loads(first["pipeline"])[-1]
    if isinstance(last, list) and last[0].startswith("lanes(") and "," not in first["rank"]:
        position = _merge_lanes([by_rank[rank] for rank in expected], epoch)
        return {**first, "epoch": epoch, "position": encode(position), "rank": ""}
    return {**first, "epoch": epoch, "position": encode(by_rank), "rank": EVERY_RANK}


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

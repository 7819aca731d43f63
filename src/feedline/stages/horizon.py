"""How far open windows have reached into the mixes before them.

A resume reads those windows again, so up to there a mix must keep the weights that it had.
"""

from typing import Any, TypeAlias

from feedline.stages.pieces import Position

# For each mix, by its tag: the elements that it has given, its epoch, and the weights that it has used.
Horizon: TypeAlias = dict[str, list[Any]]

TAG = "mix:"


def horizon_of(position: Position) -> Horizon:
    """From a position of any stage. A mix's own begins `[count, tag, epoch, schedule]`."""
    if isinstance(position, dict):  # that of a window further up
        return position
    if not isinstance(position, list):
        return {}
    found = [horizon_of(part) for part in position if isinstance(part, (list, dict))]
    if len(position) > 3 and isinstance(position[1], str) and position[1].startswith(TAG):
        found.append({position[1]: [position[0], position[2], position[3]]})
    return merge_horizons(*found)


def merge_horizons(*horizons: Horizon) -> Horizon:
    merged: Horizon = {}
    for horizon in horizons:
        for tag, (count, epoch, schedule) in horizon.items():
            if tag not in merged or (epoch, count) > (merged[tag][1], merged[tag][0]):
                merged[tag] = [count, epoch, schedule]
    return merged

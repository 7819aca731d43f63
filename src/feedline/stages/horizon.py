"""How far stages have read into the mixes before them, beyond the position that they would resume from.

A resume reads that stretch again, so up to its end a mix must keep the weights that it had.
"""

from typing import Any

from feedline.stages.pieces import Position

# For each mix, by its tag: the elements that it has given, and the weights that it has used.
type Horizon = dict[str, list[Any]]

TAG = "mix:"


def horizon_of(position: Position) -> Horizon:
    """From a position of any stage. A mix's own begins `[count, tag, schedule]`."""
    if isinstance(position, dict):  # that of a stage further up
        return position
    if not isinstance(position, list):
        return {}
    found = [horizon_of(part) for part in position if isinstance(part, (list, dict))]
    if len(position) > 2 and isinstance(position[1], str) and position[1].startswith(TAG):
        found.append({position[1]: [position[0], position[2]]})
    return merge_horizons(*found)


def merge_horizons(*horizons: Horizon) -> Horizon:
    entries = sorted((entry for horizon in horizons for entry in horizon.items()), key=lambda entry: entry[1][0])
    return dict(sorted(dict(entries).items()))

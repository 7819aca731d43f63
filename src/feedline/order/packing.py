"""Which samples share a row or a batch, from their lengths alone."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from feedline.order.permutation import permute
from feedline.order.ranges import spread
from feedline.order.seeds import Indices


@dataclass(frozen=True)
class Layout:
    """Row `r` holds the stretches `bounds[r]` to `bounds[r + 1]`. Each is part of a sample, field by field."""

    bounds: Indices
    samples: Indices
    starts: Indices  # stretches x fields, as is `stops`
    stops: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows(self, which: Indices) -> Layout:
        stretches, bounds = spread(self.bounds[which], self.bounds[which + 1] - self.bounds[which])
        return Layout(bounds, self.samples[stretches], self.starts[stretches], self.stops[stretches])


def fit(sizes: Indices, room: Indices, most: int, best: bool, overflow: str, key: int) -> Layout:
    """Whole samples (samples x fields) in rows that have `room` for each field and hold `most` at most."""
    parts = np.maximum(-(-sizes // room), 1).max(axis=1)
    if overflow != "split":
        parts = np.where(parts > 1, int(overflow == "truncate"), 1)
    part, _ = spread(np.zeros_like(parts), parts)
    samples = np.arange(len(sizes)).repeat(parts)
    starts = np.minimum(part[:, None] * room, sizes[samples])
    stops = np.minimum(starts + room, sizes[samples])
    # Fields that always have the same length, such as ids and labels, are one constraint.
    distinct = {
        (int(space), column.tobytes()): at
        for at, (space, column) in enumerate(zip(room, (stops - starts).T, strict=True))
    }
    needs, room = (stops - starts)[:, list(distinct.values())], room[list(distinct.values())]
    order = np.argsort(-(needs * 2**20 // room).sum(axis=1), kind="stable") if best else np.arange(len(needs))
    rows = np.empty_like(order)
    if best and len(room) == 1:
        rows[order] = _best_fit(needs[order, 0].tolist(), int(room[0]), most)
    else:
        rows[order] = _fit_by_search(needs[order], room, most, best)
    if best and len(rows):  # or the rows would come sorted by length
        rows = permute(np.arange(rows.max() + 1), int(rows.max()) + 1, key)[rows]
    by_row = np.argsort(rows, kind="stable")
    bounds = np.concatenate([[0], np.bincount(rows).cumsum()])
    return Layout(bounds, samples[by_row], starts[by_row], stops[by_row])


def _best_fit(needs: list[int], room: int, most: int) -> list[int]:
    open_rows: list[int] = []  # sorted; the free space in the high bits and the row's number in the low ones
    counts: list[int] = []
    rows = []
    for need in needs:
        at = bisect_left(open_rows, need << 32)
        if at == len(open_rows):
            entry = room << 32 | len(counts)
            counts.append(0)
        else:
            entry = open_rows.pop(at)
        rows.append(row := entry & 0xFFFFFFFF)
        counts[row] += 1
        if counts[row] < most:
            insort(open_rows, entry - (need << 32))
    return rows


def _fit_by_search(needs: Indices, room: Indices, most: int, best: bool) -> list[int]:
    free = np.tile(room[:, None], len(needs))
    fields, weights = list(free), 2**20 / room
    counts, rows, used = [0] * len(needs), [], 0
    for need in needs.tolist():
        fits = fields[0][: used + 1] >= need[0]  # the last is a new row, so there is always one
        for field, size in zip(fields[1:], need[1:], strict=True):
            fits &= field[: used + 1] >= size
        if best:
            left = sum(field[: used + 1] * weight for field, weight in zip(fields, weights, strict=True))
            row = int(np.where(fits, left, np.inf).argmin())
        else:
            row = int(fits.argmax())
        for field, size in zip(fields, need, strict=True):
            field[row] -= size
        counts[row] += 1
        if counts[row] == most:
            fields[0][row] = -1
        rows.append(row)
        used += row == used
    return rows


def end_to_end(sizes: list[int], offset: int, room: int, most: int, last: bool) -> Layout:
    """Samples cut to fill each row, from `offset` in the first. Unless `last`, only full rows are given."""
    bounds, samples, starts, stops, free = [0], [], [], [], room
    for sample, size in enumerate(sizes):
        while offset < size:
            stop = min(size, offset + free)
            samples.append(sample)
            starts.append(offset)
            stops.append(stop)
            free, offset = free - (stop - offset), stop
            if not free or len(samples) - bounds[-1] == most:
                bounds.append(len(samples))
                free = room
        offset = 0
    if last and bounds[-1] < len(samples):
        bounds.append(len(samples))
    columns = (np.array(column[: bounds[-1]], np.int64) for column in (samples, starts, stops))
    return Layout(np.array(bounds), next(columns), next(columns)[:, None], next(columns)[:, None])


def buckets(sizes: Indices, most: int, most_tokens: int | None, key: int) -> tuple[Indices, Indices]:
    """Batches of like length in a hashed order: their members end to end, and their bounds.

    A batch costs as much as it does padded: its count times its longest.
    """
    order = np.argsort(-sizes, kind="stable")
    longest, starts = sizes[order].tolist(), [0]
    while starts[-1] < len(order):
        count = most if most_tokens is None else min(most, most_tokens // max(longest[starts[-1]], 1))
        starts.append(min(starts[-1] + count, len(order)))
    shuffled, edges = permute(np.arange(len(starts) - 1), len(starts) - 1, key), np.array(starts)
    members, bounds = spread(edges[shuffled], np.diff(edges)[shuffled])
    return order[members], bounds

"""Runs a row: screens the peers' settings, then alternates the best of them with feedline."""

import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.contest import Contender, Effort, Row
from benchmarks.isolation import RunFailed

FINALISTS = 2
WITHIN_REACH = 0.7  # of the best screening score: noise cannot explain a wider gap
SCREENING_SHARE = 0.5  # of the time of a full run


@dataclass(frozen=True)
class Outcome:
    row: Row
    screened: dict[Contender, float] = field(default_factory=dict)
    runs: dict[Contender, list[float]] = field(default_factory=dict)
    failures: dict[Contender, str] = field(default_factory=dict)

    def median(self, contender: Contender) -> float | None:
        if contender in self.failures or contender not in self.runs:
            return None
        return statistics.median(self.runs[contender])

    def fastest_peer(self) -> Contender | None:
        return max(filter(self.median, self.row.peers), key=self.median, default=None)


def race(row: Row, corpus: Path, runs: int, seconds: float) -> Outcome:
    outcome = Outcome(row)
    peers = row.peers
    if len(peers) > 1:
        for peer in peers:
            if score := attempt(outcome, peer, corpus, Effort(seconds * SCREENING_SHARE)):
                outcome.screened[peer] = score
        peers = finalists(outcome.screened)
    for run in range(runs):
        for contender in (*(line.contender for line in row.lines), *peers):
            if contender in outcome.failures:
                continue
            if score := attempt(outcome, contender, corpus, Effort(seconds, check_whole_epoch=run == 0)):
                outcome.runs.setdefault(contender, []).append(score)
    return outcome


def finalists(scores: dict[Contender, float]) -> tuple[Contender, ...]:
    best = sorted(scores, key=scores.get, reverse=True)[:FINALISTS]
    return tuple(peer for peer in best if scores[peer] >= WITHIN_REACH * scores[best[0]])


def attempt(outcome: Outcome, contender: Contender, corpus: Path, effort: Effort) -> float | None:
    row = outcome.row
    try:
        score = row.workload.measure(contender, corpus, effort)
    except RunFailed as failure:
        outcome.failures[contender] = str(failure)
        print(f"{failure.output}row {row.number}: {contender} FAILED: {failure}", file=sys.stderr)
        return None
    print(f"row {row.number}: {contender}: {row.workload.show(score)}", file=sys.stderr)
    return score

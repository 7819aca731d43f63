"""Times the table of operators. Importing a peer takes longer than a run, so one process serves many runs."""

import gc
import logging
import sys
import tempfile
import traceback
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import feedline as fl
from benchmarks.contest import Contender, Effort
from benchmarks.isolation import isolated
from benchmarks.operators.cases import CASES, Case
from benchmarks.report import show_ratio, table
from benchmarks.throughput import Throughput, Truth

NAMES = list(dict.fromkeys(case.name for case in CASES))
LOADER, INLINE = "`fl.Loader`", "`iter`"
SHARE_OF_SECONDS = 0.15  # there are well over a hundred runs
SHORTEST_SECONDS = 0.1

# By contender: samples a second, or why there is no figure.
Rates = dict[str, float | str]


@dataclass(frozen=True)
class Result:
    case: Case
    large: bool
    rates: Rates

    @property
    def failed(self) -> bool:
        return any(isinstance(rate, str) for rate in self.rates.values())


def checked_rate(case: Case, contender: str, data: list, seconds: float) -> float:
    expected = case.expected(data)
    truth = Truth(len(expected), partial(case.check, expected))
    workload = Throughput(list, case.size, stride=16 if case.size else 256)
    with ExitStack() as stack:
        pipeline = case.peers.get(contender, case.ours)(data)
        if contender == LOADER:
            pipeline = stack.enter_context(fl.Loader(pipeline))
        return workload.run(Contender(contender, lambda _: pipeline), Path(), Effort(seconds, case.fills_first), truth)


def time_side(jobs: list[tuple[int, bool]], ours: bool, seconds: float, folder: str) -> list[Rates]:
    logging.disable()
    tempfile.tempdir = folder
    found: list[Rates] = []
    for index, large in jobs:
        case, rates = CASES[index], {}
        data = case.data(large)
        for contender in (LOADER, INLINE) if ours else case.peers:
            gc.collect()
            gc.freeze()  # or a contender would pay for walking over all that others have imported
            try:
                rates[contender] = checked_rate(case, contender, data, seconds)
            except Exception:
                rates[contender] = traceback.format_exc()
            gc.unfreeze()
        found.append(rates)
    return found


def measure(names: Collection[str], seconds: float) -> list[Result]:
    jobs = [(index, large) for index, case in enumerate(CASES) if case.name in names for large in (False, True)]
    seconds = max(seconds * SHARE_OF_SECONDS, SHORTEST_SECONDS)
    sides = []
    for ours in (True, False):
        print(f"operators: timing {'feedline' if ours else 'the peers'} in {len(jobs)} cases", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="feedline-bench-") as folder:
            sides.append(isolated(time_side, jobs, ours, seconds, folder))
    results = [Result(CASES[index], large, a | b) for (index, large), a, b in zip(jobs, *sides, strict=True)]
    for result in results:
        for contender, rate in result.rates.items():
            if isinstance(rate, str):
                print(f"{rate}operators: {result.case.name}: {contender} FAILED", file=sys.stderr)
    return results


def line(result: Result) -> list[object]:
    case, rates = result.case, result.rates
    head = [f"`{case.name}`, {case.variant}".removesuffix(", "), "large" if result.large else "small"]
    target = f"{case.target:g}x" if case.target else ""
    if result.failed:
        return [*head, "", "", "", "", "", target, "failed"]
    peer, show = max(case.peers, key=rates.get), Throughput(list).show
    ratio = rates[LOADER] / rates[peer]
    verdict = "" if not case.target else "met" if ratio >= case.target else "missed"
    return [
        *head,
        show(rates[LOADER]),
        show(rates[INLINE]),
        peer,
        show(rates[peer]),
        show_ratio(ratio),
        target,
        verdict,
    ]


def report(results: list[Result]) -> str:
    header = ["Operator", "Elements", LOADER, INLINE, "Fastest peer", "Peer", "Ratio", "Target", "Result"]
    return (
        f"{table(header, map(line, results))}\n\n"
        "Rates are samples a second, from one short run each; the ratio is the loader's. Small elements are ints, "
        "or documents of about 8 tokens. Large ones are arrays of 100 kB, or documents of about 4,000 tokens."
    )

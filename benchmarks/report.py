"""Outcomes as Markdown."""

import math
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.contest import CORES, Contender, Line
from benchmarks.race import Outcome

PACKAGES = (
    "feedline numpy pillow simplejpeg cykooz.resizer isal "
    "torch torchvision torchdata nvidia-dali-cuda120 grain webdataset spdl tokenizers"
)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def ratio(outcome: Outcome, line: Line) -> float | None:
    ours, peer = outcome.median(line.contender), outcome.fastest_peer()
    return ours / outcome.median(peer) if ours and peer else None


def verdict(outcome: Outcome, line: Line) -> str:
    if line.contender in outcome.failures:
        return "failed"
    if line.target is None:
        return ""
    if any(peer in outcome.failures for peer in outcome.row.peers):
        return "unknown: a peer failed"  # it may have been the fastest
    return "met" if ratio(outcome, line) >= line.target else "missed"


def show_ratio(value: float | None) -> str:
    if value is None:
        return ""
    # Rounded down, so that a near miss never reads as its target.
    return f"{math.floor(value * 100) / 100:.2f}x" if value < 100 else f"{math.floor(value):,}x"


def show_median(outcome: Outcome, contender: Contender | None) -> str:
    score = outcome.median(contender)
    return outcome.row.workload.show(score) if score else ""


def summary(outcomes: Iterable[Outcome]) -> str:
    header = ["Row", "Workload", "Through", "feedline", "Fastest peer", "Peer", "Ratio", "Target", "Result"]
    return table(header, (summary_line(outcome, line) for outcome in outcomes for line in outcome.row.lines))


def summary_line(outcome: Outcome, line: Line) -> list[object]:
    first = line is outcome.row.lines[0]
    peer = outcome.fastest_peer()
    return [
        outcome.row.number,
        outcome.row.title if first else "",
        line.contender,
        show_median(outcome, line.contender),
        peer if first and peer else "",
        show_median(outcome, peer),
        show_ratio(ratio(outcome, line)),
        f"{line.target:g}x" if line.target else "",
        verdict(outcome, line),
    ]


def details(outcomes: Iterable[Outcome]) -> str:
    lines = (
        detail_line(outcome, contender)
        for outcome in outcomes
        for contender in (*(line.contender for line in outcome.row.lines), *outcome.row.peers)
    )
    return table(["Row", "Contender", "Screening run", "Full runs", "Median"], lines)


def detail_line(outcome: Outcome, contender: Contender) -> list[object]:
    show = outcome.row.workload.show
    return [
        outcome.row.number,
        contender,
        show(outcome.screened[contender]) if contender in outcome.screened else "",
        ", ".join(map(show, outcome.runs.get(contender, []))),
        outcome.failures.get(contender) or show_median(outcome, contender),
    ]


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def environment() -> str:
    versions = [
        f"{name} {found.version}"
        for name in PACKAGES.split()
        if (found := next(iter(metadata.distributions(name=name)), None))
    ]
    return (
        f"{processor()}, {CORES} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}.\n{', '.join(versions)}."
    )

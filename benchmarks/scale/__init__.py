"""Does a rank pay for its own lanes only, and is resuming as quick late in a run as early? Linux only."""

from benchmarks.scale import layouts, ranks, restores


def report(runs: int) -> str:
    return f"{layouts.report()}\n\n{ranks.report(runs)}\n\n{restores.report(runs)}"

"""Does changing the import ever cost time or memory? Both loaders get the same arguments. Linux only."""

from benchmarks.isolation import isolated
from benchmarks.report import table

ALLOWED = 1.05


def measure(runs: int) -> tuple[list, list]:
    from benchmarks.parity import measuring  # it imports torch, which the other benchmarks' parent must not

    return measuring.times(runs), measuring.memories()


def lines(results: list[tuple[str, float, float]], unit: str, scale: float, complaint: str) -> list[list[str]]:
    return [
        [
            title,
            *(f"{figure * scale:,.0f} {unit}" for figure in (ours, stock)),
            f"{ours / stock:.2f}",
            "met" if ours <= ALLOWED * stock else complaint,
        ]
        for title, ours, stock in results
    ]


def report(runs: int) -> str:
    times, memories = isolated(measure, runs)
    columns = ["`feedline.torch`", "torch", "Ours / torch's", f"At most {ALLOWED}"]
    return "\n\n".join(
        [
            table(["Construction and two epochs", *columns], lines(times, "ms", 1e3, "slower")),
            table(["Peak private and shared memory of 2 workers", *columns], lines(memories, "MB", 1e-6, "larger")),
        ]
    )

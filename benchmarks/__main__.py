"""Runs rows of the speed table beside their peers, and prints Markdown. Progress goes to stderr.

The exit status is 1 when a contender failed or gave a wrong result. A missed target shows in the table.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import memory, parity, report, scale
from benchmarks.corpus import PHOTO_SHARDS, PHOTOS, TEXT_SHARDS, make_corpus
from benchmarks.isolation import RunFailed
from benchmarks.operators import timing as operators
from benchmarks.race import race
from benchmarks.rows import all_rows

BUILD_FOLDER = Path(__file__).parents[1] / "build"
ROWS = all_rows()
MEMORY, OPERATORS, PARITY, SCALE = "memory", "operators", "parity", "scale"
TITLES = [
    *((str(row.number), row.title) for row in ROWS),
    (OPERATORS, f"Each operator, or one as operators:NAME: {', '.join(operators.NAMES)}"),
    (SCALE, "One rank of many, merging states, and resuming far into a run"),
    (PARITY, "The drop-in loader's time and memory over torch's, with the same arguments"),
    (MEMORY, "Peak and trend at 1x and 10x the data"),
]
NAMES = list(dict(TITLES))
ONE_OPERATOR = {f"{OPERATORS}:{name}": name for name in operators.NAMES}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="rows:" + "".join(f"\n{name:>9}  {title}" for name, title in TITLES),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", default=NAMES, metavar="ROW", help="default: all")
    parser.add_argument("--corpus", type=Path, metavar="FOLDER", help="default: one made once, in build/")
    parser.add_argument("--seed", type=int, default=0, help="of the corpus that is made (default: 0)")
    parser.add_argument("--runs", type=int, default=3, help="of each finalist (default: 3)")
    parser.add_argument("--seconds", type=float, default=2, help="timed in each run (default: 2)")
    parser.add_argument("--details", action="store_true", help="also print every contender's figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in (*NAMES, *ONE_OPERATOR)]:
        parser.error(f"no row {unknown[0]}; the rows are {', '.join([*NAMES, *ONE_OPERATOR])}")
    if arguments.runs < 1 or arguments.seconds <= 0:
        parser.error("--runs and --seconds must be positive")
    if {MEMORY, PARITY, SCALE} & set(arguments.rows) and sys.platform != "linux":
        parser.error("memory, parity and scale need Linux; name the rows to run")
    for folder in (PHOTOS, PHOTO_SHARDS, TEXT_SHARDS):
        if arguments.corpus and not (arguments.corpus / folder).is_dir():
            parser.error(f"{arguments.corpus} has no folder {folder}; leave --corpus out to have one made")
    return arguments


def own_corpus(seed: int) -> Path:
    corpus = BUILD_FOLDER / f"corpus-{seed}"
    if not corpus.exists():
        print(f"Making a corpus of about 1 GB in {corpus}", file=sys.stderr)
        make_corpus(corpus, seed)
    return corpus


def main() -> int:
    arguments = parse_arguments()
    rows = [row for row in ROWS if str(row.number) in arguments.rows]
    needs_corpus = rows or MEMORY in arguments.rows
    corpus = (arguments.corpus or own_corpus(arguments.seed)).resolve() if needs_corpus else Path()
    outcomes = [race(row, corpus, arguments.runs, arguments.seconds) for row in rows]
    if outcomes:
        print(report.summary(outcomes), end="\n\n")
        print(f"Rates are samples a second. Medians of {arguments.runs} alternating runs.", end="\n\n")
        if arguments.details:
            print(report.details(outcomes), end="\n\n")
    failed = any(outcome.failures for outcome in outcomes)
    chosen = {name for row, name in ONE_OPERATOR.items() if {row, OPERATORS} & set(arguments.rows)}
    try:
        for row in rows:
            if row.appendix:
                print(row.appendix(corpus), end="\n\n")
        if chosen:
            results = operators.measure(chosen, arguments.seconds)
            print(operators.report(results), end="\n\n")
            failed |= any(result.failed for result in results)
        if SCALE in arguments.rows:
            print(scale.report(arguments.runs), end="\n\n")
        if PARITY in arguments.rows:
            print(parity.report(arguments.runs), end="\n\n")
        if MEMORY in arguments.rows:
            print(memory.report(corpus), end="\n\n")
    except RunFailed as failure:
        sys.exit(f"{failure.output}FAILED: {failure}")
    print(report.environment())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

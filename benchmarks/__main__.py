"""Checks each case against the reference, times it, and updates the results and the docs."""

import argparse
from fnmatch import fnmatch

from benchmarks import (
    chart,
    edges,
    grids,
    layers,
    matches,
    measure,
    pairs,
    report,
    search,
    sequences,
    tables,
    tiles,
)

CASES = [
    *tables.CASES,
    *grids.CASES,
    *edges.CASES,
    *matches.CASES,
    *search.CASES,
    *layers.CASES,
    *pairs.CASES,
    *tiles.CASES,
    *sequences.CASES,
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of cases, such as 'K*'")
    parser.add_argument("--quick", action="store_true", help="time only jaxknn, and save nothing")
    parser.add_argument("--docs", action="store_true", help="only rewrite the docs' tables")
    options = parser.parse_args()
    chosen = [x for x in CASES if any(fnmatch(x.name, pattern) for pattern in options.patterns)]
    if not chosen:
        parser.error(f"no case matches; there are {', '.join(case.name for case in CASES)}")
    for case, result in measure.results([] if options.docs else chosen, not options.quick):
        shown = (f"{name}: {text}" for name, text in report.cells(result).items() if text)
        print(case.name, *shown, report.rivals(result), sep=" | ", flush=True)
        if not options.quick:
            report.save(case.name, result)
    if not options.quick:
        report.PAGE.write_text(report.page(CASES))
        report.README.write_text(report.readme(CASES))
        chart.draw(CASES)


if __name__ == "__main__":
    main()

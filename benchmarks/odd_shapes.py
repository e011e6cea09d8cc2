"""Compares each family's time per byte at odd shapes with that at the nearest round one."""

import argparse
import math
from collections.abc import Callable
from fnmatch import fnmatch

import numpy as np

from benchmarks import measure, sweep
from benchmarks.case import Workload

BOUND = 1.2
_ODD = {"dim": (24, 40, 48, 72, 80, 96), "heads": (3, 5, 6, 12)}
# Each family's problem, and the odd values of its other argument.
_FAMILIES: dict[str, tuple[Callable[..., Workload], dict[str, tuple[int, ...]]]] = {
    "table": (sweep.table, {"k": (12, 17, 27)}),
    "edges": (sweep.graph, {"degree": (12, 17, 27)}),
    "window": (sweep.window, {}),
    "match": (sweep.match, {}),
}


def _nearest_round(value: int) -> int:
    return 1 << round(math.log2(value))


def _per_byte(
    build: Callable[..., Workload], varied: str, values: set[int], **fixed: str
) -> dict[int, np.ndarray]:
    """In a unit of the line's own: its pairs, times its `dim` if that varies."""
    cases = sweep.line(build, varied, sorted(values), **fixed)
    times = (np.array(x["ms"]) / x["pairs"] for _, x in measure.results(cases, with_plain=False))
    return {
        value: ms / (value if varied == "dim" else 1)
        for value, ms in zip(sorted(values), times, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.odd_shapes", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="lines, such as 'table dim'")
    parser.add_argument("--dtype", help="in place of each family's 16-bit one")
    options = parser.parse_args()
    fixed = {"dtype": options.dtype} if options.dtype else {}
    if not measure.on_gpu():
        parser.error("it needs a GPU")
    print("point | round value | time per byte, as a multiple of that one's")
    for family, (build, own) in _FAMILIES.items():
        for varied, values in (_ODD | own).items():
            if not any(fnmatch(f"{family} {varied}", pattern) for pattern in options.patterns):
                continue
            times = _per_byte(build, varied, {*values, *map(_nearest_round, values)}, **fixed)
            for value in values:
                ratios = times[value] / times[_nearest_round(value)]
                shown = [_nearest_round(value), " / ".join(f"{x:.2f}" for x in ratios)]
                shown += ["OVER"] * bool(ratios.max() > BOUND)
                print(f"{family} {varied}={value}", *shown, sep=" | ", flush=True)


if __name__ == "__main__":
    main()

"""Looks for cliffs on a GPU: varies one thing at a time around a base case of each family."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from typing import Any

import numpy as np

from benchmarks import (
    edges,
    grids,
    matches,
    measure,
    points,
    search,
    sequences,
    steps,
    tables,
    tiles,
)
from benchmarks.case import Case, Workload
from jaxknn import Window

# Each width that has kernels of its own, and the first past it.
DIMS = (8, 16, 20, 32, 40, 64, 72, 96, 104, 128, 136, 192, 200, 256)
OPTIONS = "", "key_mask", "", "segment_ids", "", "periodic"  # each beside the bare call
HEADS = (1, 2, 3, 7, 16)


@functools.cache
def _nearest(k: int) -> np.ndarray:
    return points.nearest(points.in_morton_order(points.uniform(100_003, 3)), k)


def table(dim: int = 32, heads: int = 4, k: int = 16, dtype: str = "bfloat16") -> Workload:
    return tables.table_workload(_nearest(k), heads, dim, dtype)


def _tiled(dim: int = 32, heads: int = 4, k: int = 33) -> Workload:
    return tiles.tiled_workload(_nearest(k), heads, dim, "bfloat16")


def _grouped(dim: int = 128, group: int = 16, k: int = 257, queries: int = 4099) -> Workload:
    indices = tiles.causal_picks(queries, 8191, k)
    return tiles.picked_workload(indices, 8191, (2 * group, 2), (dim, dim), "bfloat16")


def _blocks(dim: int = 128, query_block: int = 64, key_block: int = 64) -> Workload:
    """Each of 12,288 tokens sees 1,536."""
    shape = 12_288 // query_block, 2, 12_288 // key_block
    indices = np.argsort(np.random.default_rng(0).random(shape))[..., : 1536 // key_block]
    size = query_block, key_block
    return tiles.picked_workload(indices, 12_288, (8, 2), (dim, dim), "bfloat16", size)


def graph(dim: int = 32, heads: int = 4, degree: int = 20, dtype: str = "bfloat16") -> Workload:
    return edges.edge_workload("sorted", (35_003, heads, dim), 35_003 * degree, dtype)


def _table_step(step: str, dim: int) -> Workload:
    return steps.step_workload(step, _nearest(16), 4, dim, "bfloat16", None)


def _window_step(step: str, dim: int) -> Workload:
    seven = Window((7, 7))
    return steps.step_workload(
        step, np.asarray(seven.indices((179, 183))), 4, dim, "bfloat16", seven
    )


def _edge_scores(dim: int) -> Workload:
    return edges.edge_workload(
        "sorted", (35_003, 4, dim), 35_003 * 20, "bfloat16", only_scores=True
    )


def window(
    dim: int = 64,
    heads: int = 8,
    size: int = 9,
    rank: int = 2,
    dtype: str = "bfloat16",
    bias: bool = False,
    option: str = "",
) -> Workload:
    """With an `option`, the plain form is still that of the bare window."""
    grid = [(16_415,), (119, 133), (15, 33, 33)][rank - 1]
    own = Window(
        (size,) * rank,
        periodic=(False,) * (rank - 1) + (option == "periodic",),
        border="clip" if option == "segment_ids" else "shift",
    )
    places = {
        "key_mask": np.random.default_rng(0).random(grid) < 0.9,
        "segment_ids": np.broadcast_to(np.arange(grid[-1], dtype="i") * 3 // grid[-1], grid),
    }
    work = grids.grid_workload((1, *grid, heads, dim), own, dtype, bias)
    return dataclasses.replace(work, fixed={k: x for k, x in places.items() if k == option})


def _decoding(batch: int = 16, queries: int = 1, size: int = 2049) -> Workload:
    return sequences.decoding_workload(batch, queries, size)


def match(dim: int = 32, heads: int = 4, radius: int = 1, dtype: str = "float16") -> Workload:
    return matches.match_workload((1, 129, 129, heads, dim), radius, dtype)


def _knn(dim: int = 3, k: int = 16) -> Workload:
    return search.neighbors_workload(points.uniform(8, 2047, dim), k)


def _unchecked(work: Workload) -> Workload:
    """A sweep only times: the reference would take longest to compile."""
    return dataclasses.replace(work, checked=None)


def line(
    build: Callable[..., Workload], varied: str, values: Sequence[Any], **fixed: Any
) -> list[Case]:
    def case(value: Any) -> Case:
        name = " ".join(
            [build.__name__.strip("_"), *(f"{k}={v}" for k, v in fixed.items()), varied]
        )
        return Case(name, str(value), lambda _: _unchecked(build(**fixed, **{varied: value})))

    return [case(value) for value in values]


CASES = [
    *(
        case
        for build in (table, graph, window, match)
        for case in line(build, "dim", DIMS)
        + line(build, "dim", DIMS, dtype="float32")
        + line(build, "heads", HEADS)
    ),
    *line(window, "dim", DIMS[3:], dtype="float16", bias=True),
    *line(_edge_scores, "dim", DIMS),
    *(
        case
        for build in (_table_step, _window_step)
        for step in ("scores", "aggregate")
        for case in line(build, "dim", DIMS, step=step)
    ),
    *line(table, "k", (3, 7, 16, 33, 64)),
    *(case for build in (_tiled, _grouped, _blocks) for case in line(build, "dim", DIMS[3::2])),
    *line(_tiled, "k", (16, 33, 64, 129)),
    *line(_grouped, "group", (4, 7, 16, 48, 128)),
    *line(_grouped, "k", (33, 257, 2049)),
    *line(_grouped, "queries", (1, 65, 4099), k=2049),
    *line(_blocks, "query_block", (1, 16, 64, 128), key_block=128),
    *line(_blocks, "key_block", (4, 16, 64, 512)),
    *line(graph, "degree", (2, 7, 20, 65)),
    *line(window, "size", (3, 5, 8, 13, 21, 31)),
    *line(window, "size", (15, 64, 257, 1024), rank=1),
    *line(window, "size", (3, 5, 9), rank=3),
    *(
        case
        for dim in (32, 64, 128)
        for rank, size in [(1, 64), (1, 1024), (2, 5), (2, 21), (3, 5)]
        for case in line(window, "option", OPTIONS, dim=dim, rank=rank, size=size)
    ),
    *line(_decoding, "batch", (1, 16, 129)),
    *line(_decoding, "queries", (1, 4, 9, 513)),
    *line(match, "radius", (0, 1, 2, 4)),
    *line(_knn, "dim", (3, 8, 9, 16, 32, 64, 128, 256)),
    *line(_knn, "k", (1, 8, 32, 33, 128, 512)),
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="lines, such as 'window*'")
    patterns = parser.parse_args().patterns
    if not measure.on_gpu():
        parser.error("the sweep needs a GPU")
    chosen = [x for x in CASES if any(fnmatch(x.name, pattern) for pattern in patterns)]
    print("point | ms | speed-up over plain | time per pair, as a multiple of the point before's")
    before: dict[str, np.ndarray] = {}
    for case, result in measure.results(chosen, with_plain=True):
        ms = np.array(result["ms"])
        per_pair, speed_ups = ms / result["pairs"], result["plain_ms"] / ms
        rises, before[case.name] = per_pair / before.get(case.name, per_pair), per_pair
        flags = {"SLOWER THAN PLAIN": speed_ups.min() < 1, "CLIFF": rises.max() > 2}
        shown = [" / ".join(f"{x:.3g}" for x in both) for both in (ms, speed_ups, rises)]
        shown += [flag for flag, holds in flags.items() if holds]
        print(f"{case.name}={case.description}", *shown, sep=" | ", flush=True)


if __name__ == "__main__":
    main()

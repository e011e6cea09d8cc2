"""A window on a particular grid, as the primitives take it."""

import dataclasses
import math
from typing import Any

import jax

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Named, Shape
from jaxknn._neighborhoods import tables
from jaxknn._neighborhoods.windows import Window, axes_on
from jaxknn._runtime.geometry import Geometry, Join, Neighborhood, Pattern


@dataclasses.dataclass(frozen=True)
class GridGeometry(Neighborhood):
    """Its arrays, if any, are labels and frames: see csrc/geometry/window.h."""

    axes: tuple[reference.Axis, ...]

    @property
    def num_keys(self) -> int:
        return math.prod(axis.keys for axis in self.axes)

    def describe(self) -> str:
        axes = (reference.Axis(1, 1, 1),) * (3 - len(self.axes)) + self.axes
        numbers = (int(x or 0) for axis in axes for x in axis._replace(before=axis.keys_before))
        return " ".join(["window", *map(str, numbers)])

    def pair_shape(self, arrays: Arrays) -> Shape:
        return math.prod(self.query_axes(arrays)), math.prod(axis.size for axis in self.axes)

    def query_axes(self, arrays: Arrays) -> Shape:
        return tuple(axis.queries for axis in self.axes)

    def pair_axes(self, arrays: Arrays) -> Shape:
        return *self.query_axes(arrays), self.pair_shape(arrays)[1]

    def joined(self, arrays: Arrays, count: Any, join: Join) -> tuple[Geometry, Arrays] | None:
        """With no frame only extra keys can outnumber the queries, which see all of them."""
        first = self.axes[0]
        if first.keys <= first.queries or "frames" in arrays or jax.export.is_symbolic_dim(count):
            return None
        return GridGeometry((first._replace(queries=count * first.queries),)), {}

    def reference(self, arrays: Arrays) -> reference.WindowNeighbors:
        return reference.WindowNeighbors(self.axes, arrays)


def as_window(window: Any) -> Window:
    return window if isinstance(window, Window) else Window(window)


def same_grid(
    first: tuple[str, Shape],
    second: tuple[str, Shape],
    grids: tuple[Shape, Shape],
    remedy: str = "",
) -> None:
    for axis, (one, other) in enumerate(zip(*grids, strict=True)):
        if one != other:
            rule = (
                f"their grids must be equal, but on axis {axis} the lengths are {one} and {other}."
            )
            raise checks.mismatch(first, second, rule + remedy)


def as_pattern(
    name: str,
    window: Any,
    strict: bool,
    query: jax.Array | None = None,
    keys: Named | None = None,
    pairs: Named | None = None,
) -> Pattern:
    """Checks a window against the arrays that go with it, which set the grid."""
    window = as_window(window)
    rank = len(window.size)
    given = ([] if query is None else [("query", query)]) + [x for x in (keys, pairs) if x]
    first, *others = ((label, x.shape) for label, x in given)
    if len(first[1]) < rank + 2:
        raise ValueError(
            f"{first[0]} has shape {first[1]}; expected [..., *grid, slots, heads] with a grid of "
            f"{rank} axes."
        )
    grid = first[1][-2 - rank : -2]
    if pairs:
        source = first if others else (f"{name} (a window)", window.size)
        checks.pairs(pairs, (*grid, math.prod(window.size) + window.prefix), source)
    for other in others:
        same_grid(first, other, (grid, other[1][-2 - rank : -2]))
    return on_grid(window, grid, f" of {first[0]} {first[1]}", strict)


def on_grid(window: Window, grid: Shape, source: str, strict: bool) -> Pattern:
    """For the steps, to which a window with a prefix is its table."""
    axes = axes_on(window, grid, source)
    if window.prefix:
        return tables.of_indices(window.indices(grid), grid[0], strict)
    return Pattern({}, GridGeometry(axes), strict)

"""Checks for the functions that take any kind of neighborhood."""

from types import ModuleType
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxknn._base import checks
from jaxknn._base.types import Named
from jaxknn._neighborhoods import edge_lists, grids, tables
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window
from jaxknn._runtime.geometry import Pattern

Neighborhood = ArrayLike | Table | Edges | Window | tuple[int, ...]


def kind_of(neighborhood: Any) -> tuple[ModuleType, int]:
    """The module that knows a neighborhood, and the number of axes that its tokens have."""
    is_size = isinstance(neighborhood, tuple) and all(jax.numpy.ndim(x) == 0 for x in neighborhood)
    if is_size or isinstance(neighborhood, Window):
        return grids, len(grids.as_window(neighborhood).size)
    return edge_lists if isinstance(neighborhood, Edges) else tables, 1


def pattern_of(
    neighborhood: Any,
    implementation: checks.Implementation,
    query: jax.Array | None = None,
    keys: Named | None = None,
    pairs: Named | None = None,
) -> Pattern:
    kind, token_axes = kind_of(neighborhood)
    strict = implementation == "kernel"
    pattern = kind.as_pattern("neighborhood", neighborhood, strict, query, keys, pairs)
    rows = dict([keys] if keys else []) | ({} if query is None else {"query": query})
    shapes = {name: (x.shape, token_axes + 2) for name, x in sorted(rows.items(), reverse=True)}
    if pairs:
        shapes[pairs[0]] = pairs[1].shape, len(pattern.geometry.pair_axes(pattern.arrays)) + 1
    checks.batch(shapes | pattern.batch_shapes("neighborhood"))
    return pattern


def check_reduce(reduce: Any, *further: str) -> None:
    allowed = (*further, "max", "min", "mean", "sum")
    if not (isinstance(reduce, str) and reduce in allowed):
        raise ValueError(f"reduce is {reduce!r}; expected one of {allowed}.")

"""Attention in three steps, for dropout, vector attention and anything else in between.

With a `Window`, `queries` and `keys` in the shapes below stand for the grid's axes. With
`Edges`, `queries, slots` stands for one axis of edges, in the caller's order.
"""

from types import ModuleType
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._base.types import Arrays, Named, real_dtype
from jaxknn._neighborhoods import edge_lists, grids, tables
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window
from jaxknn._ops import bilinear, fused
from jaxknn._runtime.geometry import Pattern

Neighborhood = ArrayLike | Table | Edges | Window | tuple[int, ...]


def _kind(neighborhood: Any) -> tuple[ModuleType, int]:
    """The module that knows a neighborhood, and the number of axes that its tokens have."""
    is_size = isinstance(neighborhood, tuple) and all(jax.numpy.ndim(x) == 0 for x in neighborhood)
    if is_size or isinstance(neighborhood, Window):
        return grids, len(grids.as_window(neighborhood).size)
    return edge_lists if isinstance(neighborhood, Edges) else tables, 1


def _pattern(
    neighborhood: Any,
    implementation: checks.Implementation,
    query: jax.Array | None = None,
    keys: Named | None = None,
    pairs: Named | None = None,
) -> Pattern:
    kind, token_axes = _kind(neighborhood)
    strict = implementation == "kernel"
    pattern = kind.as_pattern("neighborhood", neighborhood, strict, query, keys, pairs)
    rows = dict([keys] if keys else []) | ({} if query is None else {"query": query})
    shapes = {name: (x.shape, token_axes + 2) for name, x in sorted(rows.items(), reverse=True)}
    if pairs:
        shapes[pairs[0]] = pairs[1].shape, len(pattern.geometry.pair_axes(pattern.arrays)) + 1
    checks.batch(shapes | pattern.batch_shapes("neighborhood"))
    return pattern


@checks_only_results
@as_one_program
def scores(
    query: ArrayLike,
    key: ArrayLike,
    neighborhood: Neighborhood,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The dot product of each query with each key that it sees, unscaled.

    Args:
      query: `[..., queries, heads, dim]`.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      neighborhood: a `Table` or its indices, an `Edges`, or a `Window` or its size as a tuple.
      implementation: `"kernel"`, `"reference"`, or `None` for the kernels wherever there are any.

    Returns:
      `[..., queries, slots, heads]` in float32 (float64 for float64), with 0 in empty slots.
    """
    checks.implementation(implementation)
    arrays = checks.features(_kind(neighborhood)[1], query=query, key=key)
    query, key = arrays["query"], arrays["key"]
    checks.query_and_key(query, key)
    pattern = _pattern(neighborhood, implementation, query, ("key", key))
    query, key = pattern.flat_tokens(query), pattern.flat_tokens(key)
    run = bilinear.plain_scores if implementation == "reference" else bilinear.scores
    return pattern.user_pairs(run(pattern, query, key))


def _plain_softmax(pattern: Pattern, x: Arrays) -> Arrays:
    return {"pairs": pattern.reference().softmax(x["pairs"])[0]}


@checks_only_results
@as_one_program
def softmax(
    logits: ArrayLike,
    neighborhood: Table | Edges | Window | tuple[int, ...],
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The softmax over each query's slots.

    Args:
      logits: `[..., queries, slots, heads]`. A logit of `-inf` empties its slot.
      neighborhood: as for `scores`, but plain indices are refused, since padding such as scipy's
        (the number of points) cannot be seen without the number of keys.
      implementation: as for `scores`.

    Returns:
      Weights of the logits' shape and dtype: 0 in empty slots, and in a query that has no others.
    """
    checks.implementation(implementation)
    logits = checks.floats("logits", logits)
    pattern = _pattern(neighborhood, implementation, pairs=("logits", logits))
    wide = pattern.flat_pairs(logits).astype(real_dtype(logits.dtype))
    if implementation == "reference":
        weights = pattern.plainly(_plain_softmax, {"pairs": wide})["pairs"]
    else:
        weights = fused.softmax(pattern, wide).weights
    return pattern.user_pairs(weights).astype(logits.dtype)


@checks_only_results
@as_one_program
def aggregate(
    weights: ArrayLike,
    value: ArrayLike,
    neighborhood: Neighborhood,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """The weighted sum of the values that each query sees.

    Args:
      weights: `[..., queries, slots, heads]`, or with 1 head for all of the value's. Those of empty
        slots are ignored, and a weight of exactly 0 hides its value, even a NaN.
      value: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      neighborhood: a `Table` or its indices, an `Edges`, or a `Window` or its size as a tuple.
      implementation: as for `scores`.

    Returns:
      `[..., queries, heads, dim]` in the value's dtype.
    """
    checks.implementation(implementation)
    value = checks.features(_kind(neighborhood)[1], value=value)["value"]
    weights = checks.floats("weights", weights)
    weights = weights if weights.dtype == value.dtype else weights.astype(real_dtype(value.dtype))
    pattern = _pattern(neighborhood, implementation, None, ("value", value), ("weights", weights))
    if weights.shape[-1] == 1:
        weights = jax.numpy.repeat(weights, value.shape[-2], -1)
    heads = weights.shape[-1]
    checks.grouped_heads("weights", weights.shape, heads, "value", value)
    checks.within_limit("heads * dim of the result", heads * value.shape[-1], checks.MAX_FEATURES)
    weights, value = pattern.flat_pairs(weights), pattern.flat_tokens(value)
    run = bilinear.plain_aggregate if implementation == "reference" else bilinear.aggregate
    return pattern.user_queries(run(pattern, weights, value))

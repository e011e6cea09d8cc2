"""Attention in three steps, for whatever must go in between.

With a `Window`, `queries` and `keys` in the shapes below stand for the grid's axes. With
`Edges`, `queries, slots` stands for one axis of edges, in the caller's order.
"""

import jax
from jax.typing import ArrayLike

from jaxknn._api.any_neighborhood import Neighborhood, kind_of, pattern_of
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._base.types import Arrays, real_dtype
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window
from jaxknn._ops import bilinear, fused
from jaxknn._runtime.geometry import Pattern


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
    arrays = checks.features(kind_of(neighborhood)[1], query=query, key=key)
    query, key = arrays["query"], arrays["key"]
    checks.query_and_key(query, key)
    pattern = pattern_of(neighborhood, implementation, query, ("key", key))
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
    pattern = pattern_of(neighborhood, implementation, pairs=("logits", logits))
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
    value = checks.features(kind_of(neighborhood)[1], value=value)["value"]
    weights = checks.floats("weights", weights)
    weights = weights if weights.dtype == value.dtype else weights.astype(real_dtype(value.dtype))
    pattern = pattern_of(neighborhood, implementation, None, ("value", value), ("weights", weights))
    if weights.shape[-1] == 1:
        weights = jax.numpy.repeat(weights, value.shape[-2], -1)
    heads = weights.shape[-1]
    checks.grouped_heads("weights", weights.shape, heads, "value", value)
    checks.within_limit("heads * dim of the result", heads * value.shape[-1], checks.MAX_FEATURES)
    weights, value = pattern.flat_pairs(weights), pattern.flat_tokens(value)
    run = bilinear.plain_aggregate if implementation == "reference" else bilinear.aggregate
    return pattern.user_queries(run(pattern, weights, value))

"""Rows for each pair, and pools over them. Shapes are as for the steps."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._api.any_neighborhood import Neighborhood, check_reduce, kind_of, pattern_of
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods import tables
from jaxknn._ops import bilinear, pooling
from jaxknn._runtime import sharding


@checks_only_results
@as_one_program
def gather(
    x: ArrayLike,
    neighborhood: Neighborhood,
    *,
    of: Literal["keys", "queries"] = "keys",
    implementation: checks.Implementation = None,
) -> jax.Array:
    """Each pair's row of `x`. Unlike every other function, it forms an array of pairs x dim.

    Its gradient sums in float32 or better, in a fixed order.

    Args:
      x: `[..., keys, heads, dim]`, or with `of="queries"`, `[..., queries, heads, dim]`.
      neighborhood: as for `scores`. With `of="queries"`, plain indices are refused.
      of: which end of the pair gives the row.
      implementation: as for `scores`.

    Returns:
      `[..., queries, slots, heads, dim]`, with 0 in empty slots.
    """
    checks.implementation(implementation)
    if not (isinstance(of, str) and of in ("keys", "queries")):
        raise ValueError(f'of is {of!r}; expected "keys" or "queries".')
    x = checks.features(kind_of(neighborhood)[1], x=x)["x"]
    pattern = pattern_of(
        neighborhood, implementation, *((None, ("x", x)) if of == "keys" else (x,))
    )
    checks.within_limit("The number of pairs", pattern.geometry.lengths(pattern.arrays)["pairs"])
    table, x = tables.of_pairs(pattern, of), pattern.flat_tokens(x)
    if implementation == "reference":
        rows = bilinear.plain_aggregate(table, jnp.ones((1, 1, x.shape[-2]), x.dtype), x)
    else:
        rows = bilinear.summed(table, x)
    return sharding.reshape(rows, -3, -2, pattern.geometry.pair_axes(pattern.arrays))


@checks_only_results
@as_one_program
def pool(
    value: ArrayLike,
    neighborhood: Neighborhood,
    reduce: Literal["max", "min", "mean", "sum"] = "max",
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """Reduces the values that each query sees, column by column. It stores nothing for a pair.

    Args:
      value: `[..., keys, heads, dim]`.
      neighborhood: as for `scores`.
      reduce: `"max"`, `"min"`, `"mean"` or `"sum"`. Among equal maxima or minima, the first slot or
        edge takes the whole gradient. A NaN in a slot that counts gives NaN.
      implementation: as for `scores`.

    Returns:
      `[..., queries, heads, dim]` in the value's dtype. A query with no key gets 0.
    """
    checks.implementation(implementation)
    check_reduce(reduce)
    value = checks.features(kind_of(neighborhood)[1], value=value)["value"]
    pattern = pattern_of(neighborhood, implementation, None, ("value", value))
    run = pooling.plain_pool if implementation == "reference" else pooling.pool
    return pattern.user_queries(run(pattern, pattern.flat_tokens(value), reduce))

"""The reference for pools over a query's slots, of rows `[..., queries, slots, heads, dim]`."""

import math

import jax
import jax.numpy as jnp

from jaxknn._base.types import real_dtype
from jaxknn.reference.table import TableNeighbors, keep, lowest

SIGNS = {"max": 1, "min": -1}


def _columns(rows: jax.Array) -> jax.Array:
    return rows.reshape(*rows.shape[:-2], math.prod(rows.shape[-2:]))


def winners(neighbors: TableNeighbors, rows: jax.Array) -> jax.Array:
    """The first slot with the largest number or a NaN, `[..., queries, heads, dim]`."""
    x = keep(neighbors.filled, _columns(jax.lax.stop_gradient(rows)), -jnp.inf)
    is_top = (x == neighbors.owners(neighbors.row_max(x))) | jnp.isnan(x)
    earliness = jnp.where(
        keep(neighbors.filled, is_top, False), ~neighbors.slots(x.ndim), lowest(jnp.int32)
    )
    found = ~neighbors.row_max(earliness)
    return found.reshape(*found.shape[:-1], *rows.shape[-2:])


def picked(neighbors: TableNeighbors, winners: jax.Array, rows: jax.Array) -> jax.Array:
    """The rows, with 0 but where their slot won."""
    slots = neighbors.owners(_columns(winners))
    won = keep(neighbors.filled, slots == neighbors.slots(slots.ndim), False)
    return keep(won.reshape(*won.shape[:-1], *winners.shape[-2:]), rows)


def reduced(neighbors: TableNeighbors, rows: jax.Array, reduce: str) -> jax.Array:
    if reduce in SIGNS:
        return neighbors.to_queries(
            picked(neighbors, winners(neighbors, SIGNS[reduce] * rows), rows)
        )
    filled = neighbors.filled[..., None]
    total = neighbors.to_queries(keep(filled, rows))
    if reduce == "sum":
        return total
    return total / jnp.maximum(
        neighbors.to_queries(keep(filled, jnp.ones_like(rows[..., :1, :1]))), 1
    )


def as_rows(x: jax.Array, heads: int = 1) -> jax.Array:
    """From `[queries, slots, ...]` in any float dtype."""
    return x.astype(real_dtype(x.dtype)).reshape(
        *x.shape[:2], heads, math.prod(x.shape[2:]) // heads
    )


def reduce_messages(
    neighbors: TableNeighbors, results: list[jax.Array], reduce: str
) -> list[jax.Array]:
    """From a function's results for each pair. A softmax's logit comes first."""
    if reduce != "softmax":
        found = [reduced(neighbors, as_rows(x), reduce) for x in results]
    else:
        logit, *results = results
        logits = as_rows(logit)[:, :, 0]
        counts = neighbors.filled & (logits != -jnp.inf)
        # Or XLA would derive both again for each column, which can take ten times as long.
        both = jax.lax.optimization_barrier((neighbors.softmax(logits).weights, counts))
        weights, counts = (x[..., None] for x in both)
        found = [
            neighbors.to_queries(weights * keep(counts, as_rows(x, logits.shape[-1])))
            for x in results
        ]
    return [
        y.reshape(y.shape[0], *x.shape[2:]).astype(x.dtype)
        for x, y in zip(results, found, strict=True)
    ]

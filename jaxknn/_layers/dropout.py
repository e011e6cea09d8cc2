"""The layers' dropout on attention weights. The arguments have been checked."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._api import steps
from jaxknn._base import checks
from jaxknn._base.types import real_dtype


def fused(attend: Callable[..., Any], rate: float, random_key: jax.Array | None) -> Any:
    """Without a key, nothing is dropped. The functions refuse a rate of 1, but Flax does not."""
    if random_key is None:
        return attend()
    if rate == 1:
        return jax.tree.map(jnp.zeros_like, attend())
    return attend(dropout_rate=float(rate), dropout_rng=random_key)


def dropped(weights: jax.Array, rate: float, random_key: jax.Array) -> jax.Array:
    kept = jax.random.bernoulli(random_key, 1.0 - rate, weights.shape)
    return jnp.where(kept, weights / ((1 - rate) or 1), 0)


def match_output(
    weights: jax.Array,
    value: jax.Array,
    centers: Any,
    radius: tuple[int, int],
    rank: int,
    implementation: checks.Implementation,
) -> jax.Array:
    """That of a match with other weights. `rank` is the number of the queries' axes."""
    *batch, rows, columns, key_heads, dim = value.shape
    centers = jnp.asarray(centers, real_dtype(value.dtype))
    pixels, _ = reference.Match("dot", (rows, columns), radius).window(centers)

    # Each head has a table of its own, so heads go into the batch.
    def heads_first(x: jax.Array) -> jax.Array:
        queries = math.prod(x.shape[-2 - rank : -2])
        return jnp.moveaxis(x.reshape(*x.shape[: -2 - rank], queries, *x.shape[-2:]), -1, -3)

    value = value.reshape(*batch, rows * columns, key_heads, dim)
    value = jnp.repeat(value, weights.shape[-1] // key_heads, -2).swapaxes(-2, -3)
    output = steps.aggregate(
        heads_first(weights)[..., None],
        value[..., None, :],
        heads_first(pixels),
        implementation=implementation,
    )
    shape = (*weights.shape[:-2], weights.shape[-1], dim)
    return output[..., 0, :].swapaxes(-2, -3).reshape(shape)

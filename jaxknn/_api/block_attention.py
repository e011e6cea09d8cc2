"""Fused attention over blocks of keys."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api.options import Options
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods.blocks import MOST, BlockGeometry
from jaxknn._ops import fused
from jaxknn._runtime.geometry import Pattern


def _block_size(value: Any) -> tuple[int, int]:
    try:
        first, second = (0 if isinstance(x, bool) else operator.index(x) for x in value)
    except (TypeError, ValueError):
        first = second = 0
    if not (0 < first <= MOST and 0 < second <= MOST):
        raise ValueError(
            f"block_size is {value!r}; expected (query_block, key_block): two positive ints below "
            "2**30 that are known while tracing."
        )
    return first, second


def _indices(value: Any, query: jax.Array, key: jax.Array, size: tuple[int, int]) -> jax.Array:
    """With a list for each key head."""
    indices, (keys, key_heads) = checks.indices("indices", value), key.shape[-3:-1]
    queries = query.shape[-3]
    blocks = -(-queries // size[0])
    if indices.shape[-3:-1] not in ((blocks, key_heads), (blocks, 1)):
        raise ValueError(
            f"indices has shape {indices.shape}; expected [..., query blocks, key_heads or 1, "
            f"slots]. Here {queries} queries are {blocks} blocks of {size[0]}, and the key has "
            f"{key_heads} heads."
            + " Add a heads axis with indices[..., None, :]."
            * (indices.shape[-2:-1] == (blocks,))
        )
    slots = indices.shape[-1]
    for what, count in {
        "queries * key_heads": queries * key_heads,
        "keys * key_heads": keys * key_heads,
        "queries * slots": queries * slots,
        "key_block * slots": size[1] * slots,
        "query blocks * key_heads * slots": blocks * key_heads * slots,
    }.items():
        checks.within_limit(f"In block_attention, {what}", count, MOST)
    return jnp.broadcast_to(indices, (*indices.shape[:-2], key_heads, slots))


@checks_only_results
@as_one_program
def block_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    indices: ArrayLike,
    block_size: tuple[int, int],
    *,
    causal: bool = False,
    query_offset: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    return_logsumexp: bool = False,
    implementation: checks.FusedImplementation = None,
) -> Any:
    """Attention in which each block of queries sees the blocks of keys that `indices` lists.

    The kernels form no table of tokens. Leading batch axes broadcast.

    Args:
      query: `[..., queries, heads, dim]`.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., keys, key_heads, value_dim]`.
      indices: integers, `[..., ceil(queries / query_block), key_heads or 1, slots]`. An entry `b`
        stands for the keys from `b * key_block` up to the next block or the last key. One outside
        `[0, ceil(keys / key_block))` is an empty slot, and a repeated one counts each time.
      block_size: `(query_block, key_block)`. `(1, 1)` is a table for each key head, `(1, 64)`
        NSA's selection, and `(128, 128)` block-sparse attention.
      causal: whether query `i` sees only the keys up to `i + query_offset`.
      query_offset: an int, or integers over the batch, which may be traced. It needs `causal`, and
        is `keys - queries` by default.
      scale: a scalar, `dim ** -0.5` by default. It may be traced, and has a gradient.
      soft_cap: as in `knn_attention`.
      sinks: as in `knn_attention`.
      dropout_rate: as in `knn_attention`, on a table whose slot `slot * key_block + offset` holds
        that key of the block.
      dropout_rng: a JAX random key, which a rate above 0 needs.
      return_logsumexp: whether to return the log of each softmax's sum too.
      implementation: as in `knn_attention`. `"reference"` and `"steps"` form the table of tokens.

    Returns:
      The output, `[..., queries, heads, value_dim]`, and perhaps the log-sum-exp, as
      `knn_attention` does.
    """
    checks.implementation(implementation, "steps")
    inputs = checks.features(1, query=query, key=key, value=value)
    rows, keys, size = inputs["query"], inputs["key"], _block_size(block_size)
    checks.query_and_key(rows, keys)
    checks.key_and_value(("key", keys), ("value", inputs["value"]))
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal is {checks.kind_of(causal)}; expected a bool.")
    if query_offset is not None and not causal:
        raise ValueError("query_offset is given, but places matter only with causal=True.")
    geometry = BlockGeometry(rows.shape[-3], keys.shape[-3], size)
    arrays = {"block_indices": _indices(indices, rows, keys, size)}
    shapes = {name: (x.shape, 3) for name, x in inputs.items()}
    shapes["indices"] = np.shape(indices), 3
    if causal:
        aligned = keys.shape[-3] - rows.shape[-3]
        given = jnp.asarray(aligned) if query_offset is None else query_offset
        offset = checks.clipped("query_offset", given, MOST)
        arrays["last_keys"], shapes["query_offset"] = geometry.last_keys(offset), (offset.shape, 0)
    options = Options.checked(rows, soft_cap, sinks, dropout_rate, dropout_rng)
    batch = checks.batch(shapes | options.batch_shapes())
    inputs |= {"scale": checks.scale(scale, rows)} | options.seeds(batch + rows.shape[-3:-1])
    pattern = Pattern(arrays, geometry, implementation == "kernel", options.hooks)
    found = options.with_sinks(fused.attention(pattern, inputs, implementation))
    return (found["output"], found["logsumexp"]) if return_logsumexp else found["output"]

"""Fused attention over an index table."""

import dataclasses
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxknn._api.options import Options
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods import tables
from jaxknn._neighborhoods.tables import Table
from jaxknn._ops import fused


@checks_only_results
@as_one_program
def knn_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    indices: ArrayLike | Table,
    *,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    return_logsumexp: bool = False,
    implementation: checks.FusedImplementation = None,
) -> Any:
    """Attention in which each query sees the keys that its row of `indices` lists.

    The logit of a slot is `scale * (query . key) + bias`. Leading batch axes broadcast.

    Args:
      query: `[..., queries, heads, dim]`.
      key: `[..., keys, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., keys, key_heads, value_dim]`.
      indices: integers, `[..., queries, slots]`, or a `Table`. An index outside `[0, keys)` is an
        empty slot, and a repeated one counts each time.
      bias: floats, `[..., queries, slots, heads]`; any of those axes may have length 1. A bias of
        `-inf` empties its slot.
      scale: a scalar, `dim ** -0.5` by default. It may be traced, and has a gradient.
      soft_cap: a positive Python number. The scaled score `x` becomes
        `soft_cap * tanh(x / soft_cap)`, before any bias is added.
      sinks: floats, `[..., heads]`: one more logit in each softmax, which has no value.
      dropout_rate: a Python number below 1: the chance that a weight is dropped after the softmax.
        The others are divided by `1 - dropout_rate`. Nothing is stored for a pair.
      dropout_rng: a JAX random key, which a rate above 0 needs.
      return_logsumexp: whether to return the log of each softmax's sum too.
      implementation: `"kernel"`, `"reference"` (plain `jax.numpy`), `"steps"` (unfused kernels,
        which allow forward mode), or `None` for the kernels wherever there are any.

    Returns:
      The output, `[..., queries, heads, value_dim]`, in the features' dtype; with
      `return_logsumexp`, a pair of that and the log-sum-exp, `[..., queries, heads]`, in float32
      (float64 for float64). A query with only empty slots has output 0, and as its
      log-sum-exp `-inf` or its sink.
    """
    checks.implementation(implementation, "steps")
    inputs = checks.features(1, query=query, key=key, value=value)
    query, key = inputs["query"], inputs["key"]
    checks.query_and_key(query, key)
    checks.key_and_value(("key", key), ("value", inputs["value"]))
    pattern = tables.as_pattern("indices", indices, implementation == "kernel", query, ("key", key))
    if bias is not None:
        queries, slots = pattern.pair_shape()
        axes = {"queries": queries, "slots": slots, "heads": query.shape[-2]}
        inputs["bias"] = checks.bias(bias, axes, query.dtype)
    shapes = {name: (x.shape, 3) for name, x in inputs.items()}
    options = Options.checked(query, soft_cap, sinks, dropout_rate, dropout_rng)
    batch = checks.batch(shapes | pattern.batch_shapes("indices") | options.batch_shapes())
    inputs |= {"scale": checks.scale(scale, query)} | options.seeds(batch + query.shape[-3:-1])
    found = fused.attention(
        dataclasses.replace(pattern, hooks=options.hooks), inputs, implementation
    )
    found = options.with_sinks(found)
    return (found["output"], found["logsumexp"]) if return_logsumexp else found["output"]

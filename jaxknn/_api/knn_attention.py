"""Fused attention over an index table."""

from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxknn._api import listed
from jaxknn._api.pair_options import Additive, Projected
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods import tables
from jaxknn._neighborhoods.tables import Table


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
    pair_key: ArrayLike | Projected | None = None,
    pair_value: ArrayLike | Projected | None = None,
    score: Literal["dot"] | Additive = "dot",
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
      pair_key: what each pair adds to its key: features of `[..., queries, slots, key_heads or 1,
        dim]`, or a `Projected`. Whatever lies in an empty slot reaches nothing.
      pair_value: the same for its value.
      score: `"dot"`, or an `Additive`, with which `scale` is 1 by default.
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
    return listed.attention(
        tables.as_pattern,
        "indices",
        indices,
        {"query": query, "key": key, "value": value},
        pair_key=pair_key,
        pair_value=pair_value,
        score=score,
        bias=bias,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        return_logsumexp=return_logsumexp,
        implementation=implementation,
    )

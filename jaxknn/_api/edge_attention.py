"""Fused attention over an edge list."""

import dataclasses
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxknn._api.options import Options
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods import edge_lists
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._ops import fused


@checks_only_results
@as_one_program
def edge_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    edges: Edges,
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
    """Attention in which each receiver sees the senders of its edges.

    Args:
      query: `[..., receivers, heads, dim]`. Leading batch axes broadcast.
      key: `[..., senders, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., senders, key_heads, value_dim]`.
      edges: an `Edges`.
      bias: floats, `[..., edges, heads]` in the caller's order of edges; either axis may have
        length 1. A bias of `-inf` empties its edge.
      scale: as for `knn_attention`, like the remaining arguments.

    Returns:
      The output, `[..., receivers, heads, value_dim]`; with `return_logsumexp`, a pair of that and
      the log-sum-exp, `[..., receivers, heads]`. A receiver with no edges has output 0 and `-inf`.
    """
    checks.implementation(implementation, "steps")
    inputs = checks.features(1, query=query, key=key, value=value)
    query, key = inputs["query"], inputs["key"]
    checks.query_and_key(query, key)
    checks.key_and_value(("key", key), ("value", inputs["value"]))
    pattern = edge_lists.as_pattern("edges", edges, implementation == "kernel", query, ("key", key))
    shapes = {name: (x.shape, 3) for name, x in inputs.items()}
    if bias is not None:
        bias = checks.bias(
            bias, {"edges": edges.senders.shape[-1], "heads": query.shape[-2]}, query.dtype
        )
        inputs["bias"], shapes["bias"] = bias[..., None, :, :], (bias.shape, 2)
    options = Options.checked(query, soft_cap, sinks, dropout_rate, dropout_rng)
    batch = checks.batch(shapes | pattern.batch_shapes("edges") | options.batch_shapes())
    inputs |= {"scale": checks.scale(scale, query)} | options.seeds(batch + query.shape[-3:-1])
    found = fused.attention(
        dataclasses.replace(pattern, hooks=options.hooks), inputs, implementation
    )
    found = options.with_sinks(found)
    return (found["output"], found["logsumexp"]) if return_logsumexp else found["output"]

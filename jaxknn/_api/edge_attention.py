"""Fused attention over an edge list."""

from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxknn._api import listed
from jaxknn._api.pair_options import Additive, Projected
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.eager import as_one_program
from jaxknn._neighborhoods import edge_lists
from jaxknn._neighborhoods.edge_lists import Edges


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
    """Attention in which each receiver sees the senders of its edges.

    Args:
      query: `[..., receivers, heads, dim]`. Leading batch axes broadcast.
      key: `[..., senders, key_heads, dim]`, where `key_heads` divides `heads`.
      value: `[..., senders, key_heads, value_dim]`.
      edges: an `Edges`.
      bias: floats, `[..., edges, heads]` in the caller's order of edges; either axis may have
        length 1. A bias of `-inf` empties its edge.
      scale: as for `knn_attention`, like the remaining arguments. Per-pair arrays have one axis of
        edges in place of queries and slots.

    Returns:
      The output, `[..., receivers, heads, value_dim]`; with `return_logsumexp`, a pair of that and
      the log-sum-exp, `[..., receivers, heads]`. A receiver with no edges has output 0 and `-inf`.
    """
    return listed.attention(
        edge_lists.as_pattern,
        "edges",
        edges,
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

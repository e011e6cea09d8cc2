"""The interface of the PyTorch package `fused_knn_attn`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._api.knn_attention import knn_attention
from jaxknn._base.checks import FusedImplementation
from jaxknn._neighborhoods.tables import Table
from jaxknn.compat._arguments import shaped

__all__ = ["fused_knn_attention"]


def fused_knn_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    idx: ArrayLike | Table,
    scale: ArrayLike | None,
    *,
    implementation: FusedImplementation = None,
) -> jax.Array:
    """`knn_attention` with one head and no batch.

    Args:
      q: queries, `[N, C]`.
      k: keys, `[M, C]`.
      v: values, `[M, C']`.
      idx: each query's neighbors, `[N, K]`.
      scale: the factor on the dot products.
      implementation: as for `knn_attention`.

    Returns:
      `[N, C']`.
    """
    table = idx.indices if isinstance(idx, Table) else idx
    q, k, v, table = shaped(q=(q, "N, C"), k=(k, "M, C"), v=(v, "M, C'"), idx=(table, "int N, K"))
    idx = idx if isinstance(idx, Table) else table
    output = knn_attention(
        q[:, None], k[:, None], v[:, None], idx, scale=scale, implementation=implementation
    )
    return jnp.squeeze(output, 1)

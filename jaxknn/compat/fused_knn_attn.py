"""The interface of the PyTorch package `fused_knn_attn`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn import _checks
from jaxknn._checks import FusedImplementation
from jaxknn._knn_attention import knn_attention
from jaxknn._table import Table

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
    q, k, v = (_checks.floats(name, x) for name, x in {"q": q, "k": k, "v": v}.items())
    idx = idx if isinstance(idx, Table) else _checks.indices("idx", idx)
    table = idx.indices if isinstance(idx, Table) else idx
    shapes = {"q": q.shape, "k": k.shape, "v": v.shape, "idx": table.shape}
    for name, shape in shapes.items():
        if len(shape) != 2:
            raise ValueError(
                f"{name} has shape {shape}; expected {'[N, K]' if name == 'idx' else '[N, C]'}. "
                "For heads or a batch, use jaxknn.knn_attention."
            )
    for first, second, axis in (("q", "k", 1), ("k", "v", 0), ("q", "idx", 0)):
        if shapes[first][axis] != shapes[second][axis]:
            rule = f"their numbers of {'channels' if axis else 'rows'} must be equal."
            raise _checks.mismatch((first, shapes[first]), (second, shapes[second]), rule)
    output = knn_attention(
        q[:, None], k[:, None], v[:, None], idx, scale=scale, implementation=implementation
    )
    return jnp.squeeze(output, 1)

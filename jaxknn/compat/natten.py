"""The interface of the PyTorch package NATTEN: today's functions, and those of 2022.

The modules need Flax. Keywords that only tune NATTEN, such as `backend`, are accepted and ignored.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._api import steps
from jaxknn._api.block_attention import block_attention
from jaxknn._api.merge import merge_attention
from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._base import checks
from jaxknn._neighborhoods.windows import Window, axes_on
from jaxknn.compat._arguments import natten_window, refuse_unless_tuning

__all__ = ["attention", "merge_attentions", "na1d", "na2d", "na3d", "natten_av", "natten_qkrpb"]

if TYPE_CHECKING:
    from jaxknn.compat._natten_module import NeighborhoodAttention as NeighborhoodAttention
    from jaxknn.compat._natten_module import NeighborhoodAttention1D as NeighborhoodAttention1D
    from jaxknn.compat._natten_module import NeighborhoodAttention2D as NeighborhoodAttention2D
    from jaxknn.compat._natten_module import NeighborhoodAttention3D as NeighborhoodAttention3D
else:

    def __getattr__(name: str) -> Any:
        if name not in [f"NeighborhoodAttention{kind}" for kind in ("", "1D", "2D", "3D")]:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from jaxknn.compat import _natten_module  # needs Flax

        return getattr(_natten_module, name)


def with_rank(rank: int) -> Callable[..., Any]:
    def attention(
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: ArrayLike | None = None,
        additional_keys: ArrayLike | None = None,
        additional_values: ArrayLike | None = None,
        return_lse: bool = False,
        *,
        implementation: checks.FusedImplementation = None,
        **tuning: Any,
    ) -> Any:
        """`neighborhood_attention` on `[batch, *grid, heads, dim]`, under NATTEN's names."""
        refuse_unless_tuning(tuning)
        return neighborhood_attention(
            query,
            key,
            value,
            natten_window(rank, kernel_size, stride, dilation, is_causal),
            extra_key=additional_keys,
            extra_value=additional_values,
            scale=scale,
            return_logsumexp=return_lse,
            implementation=implementation,
        )

    attention.__name__ = attention.__qualname__ = f"na{rank}d"
    return attention


na1d, na2d, na3d = with_rank(1), with_rank(2), with_rank(3)


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    is_causal: bool | None = False,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    *,
    implementation: checks.FusedImplementation = None,
    **tuning: Any,
) -> Any:
    """Dense attention on `[batch, tokens, heads, dim]`. If causal, queries are as many as keys."""
    refuse_unless_tuning(tuning)
    query, key = checks.features(1, query=query, key=key).values()
    if is_causal and query.shape[-3] != key.shape[-3]:
        rule = "is_causal needs as many queries as keys."
        raise checks.mismatch(("query", query.shape), ("key", key.shape), rule)
    size = 128  # which Hopper's kernels take
    rows, columns = (-(-x.shape[-3] // size) for x in (query, key))
    return block_attention(
        query,
        key,
        value,
        jax.lax.broadcasted_iota(jnp.int32, (rows, 1, columns), 2),
        (size, size),
        causal=False if is_causal is None else is_causal,
        scale=scale,
        return_logsumexp=return_lse,
        implementation=implementation,
    )


def merge_attentions(
    outputs: Sequence[ArrayLike], lse_tensors: Sequence[ArrayLike], **tuning: Any
) -> tuple[jax.Array, jax.Array]:
    """`merge_attention`: the merged output and its log-sum-exp."""
    refuse_unless_tuning(tuning)
    return merge_attention(outputs, lse_tensors)


def _heads_first(last: str, **given: Any) -> list[jax.Array]:
    arrays = {name: checks.floats(name, x) for name, x in given.items()}
    for (name, x), axis in zip(arrays.items(), (last, "dim"), strict=True):
        if x.ndim != 5:
            raise ValueError(f"{name} has shape {x.shape}; expected [B, heads, H, W, {axis}].")
    first, second = ((name, x.shape) for name, x in arrays.items())
    compared = 5 if last == "dim" else 4
    if first[1][:compared] != second[1][:compared]:
        raise checks.mismatch(first, second, f"their first {compared} axes must be equal.")
    return list(arrays.values())


def natten_qkrpb(
    query: ArrayLike,
    key: ArrayLike,
    rpb: ArrayLike,
    *,
    implementation: checks.Implementation = None,
) -> jax.Array:
    """Unscaled dot products in a `k` by `k` window, plus a relative position bias.

    Args:
      query: `[B, heads, H, W, dim]`.
      key: the same shape.
      rpb: `[heads, 2 * k - 1, 2 * k - 1]`, which sets `k`.
      implementation: as for `scores`.

    Returns:
      `[B, heads, H, W, k * k]` in the features' dtype.
    """
    query, key = _heads_first("dim", query=query, key=key)
    rpb = checks.floats("rpb", rpb)
    size = (rpb.shape[-1] + 1) // 2 if rpb.ndim else 0
    if rpb.shape != (query.shape[1], 2 * size - 1, 2 * size - 1):
        rule = f"rpb must be [{query.shape[1]}, 2 * k - 1, 2 * k - 1] for a kernel size k."
        raise checks.mismatch(("query", query.shape), ("rpb", rpb.shape), rule)
    window = Window((size, size))
    axes = axes_on(window, query.shape[2:4], f" of query {query.shape}")
    # Heads pass for a batch axis, which saves transposing.
    products = steps.scores(
        query[..., None, :], key[..., None, :], window, implementation=implementation
    )
    # Selecting and summing has a gradient without the atomic additions that indexing has.
    rows, columns = (
        axis.slots()[1][..., None] == jnp.arange(2 * size - 1)[None, None] for axis in axes
    )
    bias = jnp.where(columns[None, None], rpb.astype(products.dtype)[:, :, None, None], 0).sum(-1)
    bias = jnp.where(
        rows[None, :, None, :, None], jnp.moveaxis(bias, 1, -1)[:, None, :, None], 0
    ).sum(-1)
    logits = products[..., 0] + bias.reshape(1, *products.shape[1:-1])
    return logits.astype(jnp.result_type(query, key))


def natten_av(
    attn: ArrayLike, value: ArrayLike, *, implementation: checks.Implementation = None
) -> jax.Array:
    """The weighted sum of the values in a `k` by `k` window.

    Args:
      attn: `[B, heads, H, W, k * k]`, which sets `k`.
      value: `[B, heads, H, W, dim]`.
      implementation: as for `aggregate`.

    Returns:
      An array like `value`.
    """
    attn, value = _heads_first("k * k", attn=attn, value=value)
    size = math.isqrt(attn.shape[-1])
    if size == 0 or size * size != attn.shape[-1]:
        raise ValueError(f"attn has shape {attn.shape}; its last axis must be a square, k * k.")
    window = Window((size, size))
    axes_on(window, value.shape[2:4], f" of value {value.shape}")
    return steps.aggregate(
        attn[..., None], value[..., None, :], window, implementation=implementation
    )[..., 0, :]

"""The interface of the PyTorch package NATTEN: today's functions, and those of 2022.

`NeighborhoodAttention`, the module of 2022, needs Flax.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxknn._api import steps
from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._base import checks
from jaxknn._neighborhoods.windows import Window, axes_on

__all__ = ["na1d", "na2d", "na3d", "natten_av", "natten_qkrpb"]

if TYPE_CHECKING:
    from jaxknn.compat._natten_module import NeighborhoodAttention as NeighborhoodAttention
else:

    def __getattr__(name: str) -> Any:
        if name != "NeighborhoodAttention":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from jaxknn.compat import _natten_module  # needs Flax

        return _natten_module.NeighborhoodAttention


def _with_rank(rank: int) -> Callable[..., Any]:
    def attention(
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        dilation: int | Sequence[int] = 1,
        is_causal: bool | Sequence[bool] = False,
        scale: ArrayLike | None = None,
        additional_keys: ArrayLike | None = None,
        additional_values: ArrayLike | None = None,
        return_lse: bool = False,
        *,
        implementation: checks.FusedImplementation = None,
    ) -> Any:
        """`neighborhood_attention` on `[batch, *grid, heads, dim]`, under NATTEN's names."""
        size: Any = kernel_size if isinstance(kernel_size, tuple | list) else (kernel_size,) * rank
        if len(size) != rank:
            raise ValueError(f"kernel_size is {kernel_size}; na{rank}d takes one int or {rank}.")
        return neighborhood_attention(
            query,
            key,
            value,
            Window(size, dilation=dilation, stride=stride, causal=is_causal),
            extra_key=additional_keys,
            extra_value=additional_values,
            scale=scale,
            return_logsumexp=return_lse,
            implementation=implementation,
        )

    attention.__name__ = attention.__qualname__ = f"na{rank}d"
    return attention


na1d, na2d, na3d = _with_rank(1), _with_rank(2), _with_rank(3)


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

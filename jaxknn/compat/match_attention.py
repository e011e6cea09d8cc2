"""The interface of MatchAttention's CUDA extension. Here it has gradients too."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxknn._api import match_attention
from jaxknn._base import checks
from jaxknn.compat._arguments import shaped

__all__ = ["fused_forward"]

_METRICS: dict[str, match_attention.Metric] = {
    "l1_norm": "l1",
    "l2_norm": "l2",
    "dot_product": "dot",
}


def _check_inside(positions: Any, radii: tuple[int, int], extents: tuple[int, int]) -> None:
    """The original does not clamp, so it has no result that ours could match there."""
    if isinstance(positions, jax.core.Tracer):
        return
    for axis, (radius, extent) in enumerate(zip(radii, extents, strict=True)):
        along = np.asarray(positions)[..., axis]
        for outside in along[(along < radius) | (along > extent - 1 - radius)][:1]:
            raise ValueError(
                f"max_offset has {'xy'[axis]} = {outside:g}; expected {radius} to "
                f"{extent - 1 - radius}, so that the window stays in the image. Positions are "
                "absolute and in (x, y) order; clip them to that range."
            )


def fused_forward(
    max_offset: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    H: int,
    W: int,
    win_r: Sequence[int],
    attn_num: int,
    attn_type: str = "l1_norm",
    scale: ArrayLike = 1.0,
    *,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`match_attention` on flattened images. Positions and `win_r` are in (x, y) order.

    Args:
      max_offset: `[B, N, heads, 2]`. Despite its name, each match's absolute position: `(x, y)`,
        which is column and then row. Concrete positions whose window would leave the image are
        refused, and traced ones are clipped as by `match_attention`.
      q: `[B, N, C]`, where `N` is `H * W` and `C` is `heads * dim`.
      k: the same shape.
      v: the same shape.
      H: the image's rows.
      W: the image's columns.
      win_r: the radii `(r_x, r_y)`.
      attn_num: the slot count, `(2 * r_x + 2) * (2 * r_y + 2)`.
      attn_type: `"l1_norm"`, `"l2_norm"` or `"dot_product"`.
      scale: multiplies the score.
      implementation: as for `match_attention`.

    Returns:
      The output, `[B, N, C]`, and the weights, `[B, N, heads, attn_num]`.
    """
    if not (isinstance(attn_type, str) and attn_type in _METRICS):
        raise ValueError(f"attn_type is {attn_type!r}; expected one of {tuple(_METRICS)}.")
    r_x, r_y = match_attention.checked_radius(win_r, "win_r")
    slots = (2 * r_x + 2) * (2 * r_y + 2)
    if checks.count("attn_num", attn_num) != slots:
        raise ValueError(
            f"attn_num is {attn_num}; expected {slots}, the slot count (2 * r_x + 2) * "
            f"(2 * r_y + 2) for win_r={win_r}."
        )
    layout = "B, N, C"
    positions, query, key, value = shaped(
        max_offset=(max_offset, "B, N, heads, 2"), q=(q, layout), k=(k, layout), v=(v, layout)
    )
    match_attention.checked_positions("max_offset", positions)
    batch, tokens, channels = query.shape
    heads = positions.shape[2]
    if tokens != checks.count("H", H) * checks.count("W", W):
        raise ValueError(f"q has shape {query.shape}; expected N = H * W = {H} * {W} = {H * W}.")
    if heads == 0 or channels % heads != 0:
        rule = f"C must be a multiple of the {heads} heads."
        raise checks.mismatch(("q", query.shape), ("max_offset", positions.shape), rule)
    _check_inside(max_offset, (r_x, r_y), (W, H))
    row = heads, channels // heads
    output, weights = match_attention.match_attention(
        query.reshape(batch, tokens, *row),
        key.reshape(batch, H, W, *row),
        value.reshape(batch, H, W, *row),
        positions[..., ::-1],
        (r_y, r_x),
        metric=_METRICS[attn_type],
        scale=scale,
        return_weights=True,
        implementation=implementation,
    )
    return output.reshape(query.shape), weights.swapaxes(-1, -2)

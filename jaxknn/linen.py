"""Attention layers for Flax Linen: those of `jaxknn.nnx`, with the same parameters.

They infer the widths of their inputs, and draw dropout from the `"dropout"` collection of keys.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxknn._api.match_attention import Metric
from jaxknn._base.checks import FusedImplementation
from jaxknn._layers import core, needs_flax
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window

with needs_flax("jaxknn.linen"):
    from flax import linen

__all__ = ["EdgeAttention", "KNNAttention", "MatchAttention", "NeighborhoodAttention"]


class _Attention(linen.Module):
    num_heads: int
    qkv_features: int | None = None
    out_features: int | None = None
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None
    use_bias: bool = True
    normalize_qk: bool = False
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    kernel_init: Callable[..., jax.Array] = jax.nn.initializers.lecun_normal()
    bias_init: Callable[..., jax.Array] = jax.nn.initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale: float | None = None
    implementation: FusedImplementation = None

    @linen.nowrap
    def _projections(self, common: dict[str, core.Projection]) -> dict[str, core.Projection]:
        return common

    @linen.nowrap
    def _attention(
        self, inputs_q: Any, inputs_kv: Any, deterministic: bool | None, *own_parameters: str
    ) -> core.Attention:
        width = core.features("inputs_q", inputs_q).shape[-1]
        kv_width = width if inputs_kv is None else core.features("inputs_kv", inputs_kv).shape[-1]
        linear: dict[str, Any] = {
            name: linen.DenseGeneral(shape[1], **core.linear_options(self, name, shape), name=name)
            for name, shape in self._projections(core.projections(self, width, kv_width)).items()
        }
        given = self.variables.get("params", {})
        unwanted = [
            f"{k}/bias" for k, x in linear.items() if "bias" in given.get(k, ()) and not x.use_bias
        ]
        linear |= {k: linen.LayerNorm(**options, name=k) for k, options in core.norms(self).items()}
        core.refuse_unused(self, [*given, *unwanted], [*linear, *own_parameters])
        random_key = self.make_rng("dropout") if core.drops(self, deterministic) else None
        return core.Attention(self, linear, (width, kv_width), inputs_q, inputs_kv, random_key)


class KNNAttention(_Attention):
    """As `jaxknn.nnx.KNNAttention`."""

    @linen.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        indices: ArrayLike | Table,
        *,
        inputs_kv: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        return self._attention(inputs_q, inputs_kv, deterministic).over_table(indices, bias)


class EdgeAttention(_Attention):
    """As `jaxknn.nnx.EdgeAttention`."""

    @linen.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        edges: Edges,
        *,
        inputs_kv: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        return self._attention(inputs_q, inputs_kv, deterministic).over_edges(edges, bias)


class NeighborhoodAttention(_Attention):
    """As `jaxknn.nnx.NeighborhoodAttention`."""

    _: dataclasses.KW_ONLY
    window: Window | Sequence[int]
    use_position_bias: bool = False

    @linen.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        inputs_extra: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        own = ["position_bias"] * self.use_position_bias
        attention, position_bias = self._attention(inputs_q, inputs_kv, deterministic, *own), None
        if self.use_position_bias:
            shape = core.position_bias_shape(self)
            position_bias = self.param(
                "position_bias", core.POSITION_BIAS_INIT, shape, self.param_dtype
            )
        return attention.over_window(position_bias, key_mask, inputs_extra)


class MatchAttention(_Attention):
    """As `jaxknn.nnx.MatchAttention`."""

    _: dataclasses.KW_ONLY
    radius: int | Sequence[int]
    metric: Metric = "l1"
    gated: bool = False

    @linen.nowrap
    def _projections(self, common: dict[str, core.Projection]) -> dict[str, core.Projection]:
        return core.match_projections(self, common)

    @linen.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        centers: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> jax.Array:
        return self._attention(inputs_q, inputs_kv, deterministic).over_match(centers)

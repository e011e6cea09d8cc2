"""Attention layers for Flax Linen: those of `jaxknn.nnx`, with the same parameters.

They infer the widths of their inputs, and draw dropout from the `"dropout"` collection of keys.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxknn._api.edge_attention import edge_attention
from jaxknn._api.knn_attention import knn_attention
from jaxknn._api.match_attention import Metric
from jaxknn._base.checks import FusedImplementation
from jaxknn._layers import core, needs_flax, settings, windows
from jaxknn._layers.settings import Projection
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
    soft_cap: float | None = None
    use_sinks: bool = False
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    kernel_init: Callable[..., jax.Array] = jax.nn.initializers.lecun_normal()
    bias_init: Callable[..., jax.Array] = jax.nn.initializers.zeros
    out_kernel_init: Callable[..., jax.Array] | None = None
    out_bias_init: Callable[..., jax.Array] | None = None
    precision: jax.lax.PrecisionLike = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    scale: float | None = None
    implementation: FusedImplementation = None
    decode: bool = False
    # The other keywords of `MultiHeadAttention`. settings.py refuses some, with the reason.
    broadcast_dropout: bool = False
    force_fp32_for_softmax: bool = True
    attention_fn: Any = None
    qkv_dot_general: Any = None
    out_dot_general: Any = None
    qkv_dot_general_cls: Any = None
    out_dot_general_cls: Any = None
    qk_attn_weights_einsum_cls: Any = None
    attn_weights_value_einsum_cls: Any = None

    @linen.nowrap
    def _projections(self, common: dict[str, Projection]) -> dict[str, Projection]:
        return common

    @linen.nowrap
    def _attention(
        self,
        inputs_q: Any,
        inputs_kv: Any,
        pairs: jax.Array | None,
        deterministic: bool | None,
        /,
        dropout_rng: jax.Array | None = None,
        **options: Any,
    ) -> core.Attention:
        settings.check_honored(self, vars(self))
        inputs = core.sources(self, inputs_q, options | {"inputs_kv": inputs_kv})
        widths = inputs["query"].shape[-1], inputs["key"].shape[-1]
        common = settings.projections(self, *widths, None if pairs is None else pairs.shape[-1])
        linear: dict[str, Any] = {
            k: linen.DenseGeneral(x[1], **settings.linear_options(vars(self), k, x), name=k)
            for k, x in self._projections(common).items()
        }
        given = self.variables.get("params", {})
        unwanted = [
            f"{k}/bias" for k, x in linear.items() if "bias" in given.get(k, ()) and not x.use_bias
        ]
        linear |= {k: linen.LayerNorm(**x, name=k) for k, x in settings.norms(vars(self)).items()}
        bare = settings.bare_parameters(self)
        settings.refuse_unused(self, [*given, *unwanted], [*linear, *bare])
        parameters = {name: self.param(name, *x, self.param_dtype) for name, x in bare.items()}
        key = None
        if settings.drops(self, deterministic):
            key = self.make_rng("dropout") if dropout_rng is None else dropout_rng
        return core.Attention(self, linear, parameters, inputs, options.get("qk_transform"), key)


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
        inputs_pair: ArrayLike | None = None,
        deterministic: bool | None = None,
        **options: Any,
    ) -> jax.Array:
        pairs = None if inputs_pair is None else core.features("inputs_pair", inputs_pair)
        call = self._attention(inputs_q, inputs_kv, pairs, deterministic, **options)
        return call.over_list(knn_attention, indices, bias, pairs)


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
        inputs_pair: ArrayLike | None = None,
        deterministic: bool | None = None,
        **options: Any,
    ) -> jax.Array:
        pairs = None if inputs_pair is None else core.features("inputs_pair", inputs_pair)
        call = self._attention(inputs_q, inputs_kv, pairs, deterministic, **options)
        return call.over_list(edge_attention, edges, bias, pairs)


class NeighborhoodAttention(_Attention):
    """As `jaxknn.nnx.NeighborhoodAttention`.

    With `decode`, `init` makes the collection `"cache"` for as many tokens as its input has.
    """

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
        segment_ids: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        inputs_extra: ArrayLike | None = None,
        return_extra: bool = False,
        decode: bool | None = None,
        deterministic: bool | None = None,
        **options: Any,
    ) -> Any:
        decodes = self.decode if decode is None else decode
        cache = dict(self.variables.get("cache", {})) if decodes else None
        marks = {"key_mask": key_mask, "segment_ids": segment_ids, "lengths": lengths}
        call = self._attention(inputs_q, inputs_kv, None, deterministic, **options)
        found = windows.attend(call, marks, inputs_extra, return_extra, cache)
        for name, x in (cache or {}).items():
            self.put_variable("cache", name, x)
        return found


class MatchAttention(_Attention):
    """As `jaxknn.nnx.MatchAttention`."""

    _: dataclasses.KW_ONLY
    radius: int | Sequence[int]
    metric: Metric = "l1"
    gated: bool = False

    @linen.nowrap
    def _projections(self, common: dict[str, Projection]) -> dict[str, Projection]:
        return settings.match_projections(self, common)

    @linen.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        centers: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        deterministic: bool | None = None,
        **options: Any,
    ) -> jax.Array:
        return self._attention(inputs_q, inputs_kv, None, deterministic, **options).over_match(
            centers
        )

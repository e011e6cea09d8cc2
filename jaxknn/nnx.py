"""Attention layers for Flax NNX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxknn._api.match_attention import Metric, checked_radius
from jaxknn._base.checks import FusedImplementation
from jaxknn._layers import core, needs_flax
from jaxknn._neighborhoods import grids
from jaxknn._neighborhoods.edge_lists import Edges
from jaxknn._neighborhoods.tables import Table
from jaxknn._neighborhoods.windows import Window

with needs_flax("jaxknn.nnx"):
    from flax import nnx

__all__ = ["EdgeAttention", "KNNAttention", "MatchAttention", "NeighborhoodAttention"]

_Rngs = nnx.Rngs | nnx.RngStream | None
_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


class _Attention(nnx.Module):
    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        in_kv_features: int | None = None,
        num_kv_heads: int | None = None,
        use_bias: bool = True,
        normalize_qk: bool = False,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        kernel_init: Callable[..., jax.Array] = _LECUN_NORMAL,
        bias_init: Callable[..., jax.Array] = jax.nn.initializers.zeros,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale: float | None = None,
        implementation: FusedImplementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        """The arguments are those of Flax's `MultiHeadAttention`, and so are the parameters.

        Args:
          num_heads: the number of query heads.
          in_features: the width of `inputs_q`.
          qkv_features: `num_heads` times each head's width; by default `in_features`.
          out_features: the width of the result; by default `in_features`.
          in_kv_features: the width of `inputs_kv`; by default `in_features`.
          num_kv_heads: the number of key and value heads, which divides `num_heads`.
          use_bias: whether the projections add a bias.
          normalize_qk: whether each head's queries and keys go through a `LayerNorm`.
          dropout_rate: the chance that a weight is dropped, drawn for each pair and head.
          deterministic: True turns dropout off. With dropout, the module or its call must say.
          kernel_init: the initializer of the projections' kernels.
          bias_init: that of their biases.
          dtype: the dtype of the computation; by default what inputs and parameters promote to.
          param_dtype: the dtype of the parameters.
          scale: multiplies the scores; by default a head's width to the power -0.5.
          implementation: as for the function that the layer calls.
          rngs: for the parameters, and its `dropout` stream for calls that bring no `rngs`.
        """
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.qkv_features, self.out_features = qkv_features, out_features
        self.use_bias, self.kernel_init, self.bias_init = use_bias, kernel_init, bias_init
        self.dropout_rate, self.deterministic = dropout_rate, deterministic
        self.dtype, self.param_dtype = dtype, param_dtype
        self.scale = None if scale is None else float(scale)
        self.implementation, self.normalize_qk = implementation, normalize_qk

        shapes = self._projections(core.projections(self, in_features, in_kv_features))
        self.in_features, self.in_kv_features = in_features, shapes["key"][0][0]
        self.num_kv_heads, self.head_dim = shapes["key"][1]
        self.qkv_features, self.out_features = num_heads * self.head_dim, shapes["out"][1][0]
        self._names = (*shapes, *core.norms(self))
        for name, shape in shapes.items():
            options = core.linear_options(self, name, shape)
            setattr(self, name, nnx.LinearGeneral(*shape, **options, rngs=rngs))
        for name, options in core.norms(self).items():
            setattr(self, name, nnx.LayerNorm(self.head_dim, **options, rngs=rngs))
        self.rngs = rngs.dropout.fork() if dropout_rate > 0 else None

    def _projections(self, common: dict[str, core.Projection]) -> dict[str, core.Projection]:
        return common

    def _attention(
        self, inputs_q: Any, inputs_kv: Any, deterministic: bool | None, rngs: _Rngs
    ) -> core.Attention:
        random_key = None
        if core.drops(self, deterministic):
            stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs or self.rngs
            if stream is None:
                raise ValueError(
                    "rngs is None, and the module was built without dropout; pass rngs."
                )
            random_key = stream()
        # `nnx.update` refuses an unknown submodule, but adds an unknown array.
        if hasattr(self, "position_bias") and not getattr(self, "use_position_bias", False):
            core.refuse_unused(self, ["position_bias"], [])
        linear = {name: getattr(self, name) for name in self._names}
        widths = self.in_features, self.in_kv_features
        return core.Attention(self, linear, widths, inputs_q, inputs_kv, random_key)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
          deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class KNNAttention(_Attention):
    """Multi-head `knn_attention`, between projections."""

    def __call__(
        self,
        inputs_q: ArrayLike,
        indices: ArrayLike | Table,
        *,
        inputs_kv: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
    ) -> jax.Array:
        """Inputs are `[..., tokens, features]`. `inputs_kv` defaults to `inputs_q`."""
        return self._attention(inputs_q, inputs_kv, deterministic, rngs).over_table(indices, bias)


class EdgeAttention(_Attention):
    """Multi-head `edge_attention`, between projections."""

    def __call__(
        self,
        inputs_q: ArrayLike,
        edges: Edges,
        *,
        inputs_kv: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
    ) -> jax.Array:
        """Inputs are `[..., nodes, features]`: the receivers', and the senders' if they differ."""
        return self._attention(inputs_q, inputs_kv, deterministic, rngs).over_edges(edges, bias)


class NeighborhoodAttention(_Attention):
    """Multi-head `neighborhood_attention`, between projections.

    Args:
      window: a `Window`, or just its size.
      use_position_bias: whether to learn a `position_bias`, `[heads, 2 * size[0] - 1, ...]`.
      options: the keywords of `KNNAttention`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        window: Window | Sequence[int],
        use_position_bias: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(num_heads, in_features, qkv_features, out_features, rngs=rngs, **options)
        self.window, self.use_position_bias = grids.as_window(window), use_position_bias
        if use_position_bias:
            shape = core.position_bias_shape(self)
            self.position_bias = nnx.Param(
                core.POSITION_BIAS_INIT(rngs.params(), shape, self.param_dtype)
            )

    def __call__(
        self,
        inputs_q: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        inputs_extra: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
    ) -> jax.Array:
        """Inputs are `[..., *grid, features]`. Every query also sees the tokens of
        `inputs_extra`, `[..., tokens, features]`, which go through the key and value projections.
        """
        position_bias = self.position_bias[...] if self.use_position_bias else None
        attention = self._attention(inputs_q, inputs_kv, deterministic, rngs)
        return attention.over_window(position_bias, key_mask, inputs_extra)


class MatchAttention(_Attention):
    """Multi-head `match_attention`, between projections.

    Args:
      radius: an int or `(rows, cols)`.
      metric: `"l1"`, `"l2"` or `"dot"`.
      gated: whether the SiLU of a further projection of the query, `gate`, multiplies the attention
        output, and a projection of the weights, `weights_out`, adds to the result.
      options: the keywords of `KNNAttention`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        radius: int | Sequence[int],
        metric: Metric = "l1",
        gated: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.radius, self.metric, self.gated = checked_radius(radius), metric, gated
        super().__init__(num_heads, in_features, qkv_features, out_features, rngs=rngs, **options)

    def _projections(self, common: dict[str, core.Projection]) -> dict[str, core.Projection]:
        return core.match_projections(self, common)

    def __call__(
        self,
        inputs_q: ArrayLike,
        centers: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
    ) -> jax.Array:
        """`inputs_q` is `[*batch, *queries, features]`, and `inputs_kv`, which defaults to it,
        `[*batch, rows, cols, features]`. `centers` is `[*batch, *queries, heads or 1, 2]`.
        """
        return self._attention(inputs_q, inputs_kv, deterministic, rngs).over_match(centers)

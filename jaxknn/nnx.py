"""Attention layers for Flax NNX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxknn._api.edge_attention import edge_attention
from jaxknn._api.knn_attention import knn_attention
from jaxknn._api.match_attention import Metric, checked_radius
from jaxknn._base.checks import FusedImplementation
from jaxknn._layers import core, needs_flax, settings, windows
from jaxknn._layers.settings import Projection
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
    # Pickles of format 1 lack these.
    soft_cap: float | None = None
    use_sinks = decode = False
    in_pair_features: int | None = None

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        in_kv_features: int | None = None,
        in_pair_features: int | None = None,
        num_kv_heads: int | None = None,
        use_bias: bool = True,
        normalize_qk: bool = False,
        soft_cap: float | None = None,
        use_sinks: bool = False,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        kernel_init: Callable[..., jax.Array] = _LECUN_NORMAL,
        bias_init: Callable[..., jax.Array] = jax.nn.initializers.zeros,
        out_kernel_init: Callable[..., jax.Array] | None = None,
        out_bias_init: Callable[..., jax.Array] | None = None,
        precision: jax.lax.PrecisionLike = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale: float | None = None,
        implementation: FusedImplementation = None,
        rngs: nnx.Rngs,
        keep_rngs: bool = True,
        **further: Any,
    ) -> None:
        """The arguments are those of Flax's `MultiHeadAttention`, and so are the parameters.

        Args:
          num_heads: the number of query heads.
          in_features: the width of `inputs_q`.
          qkv_features: `num_heads` times each head's width; by default `in_features`.
          out_features: the width of the result; by default `in_features`.
          in_kv_features: the width of `inputs_kv`; by default `in_features`.
          in_pair_features: the width of `inputs_pair`, if a table's or graph's pairs have features.
          num_kv_heads: the number of key and value heads, which divides `num_heads`.
          use_bias: whether the projections add a bias.
          normalize_qk: whether each head's queries and keys go through a `LayerNorm`.
          soft_cap: as for `knn_attention`.
          use_sinks: whether to learn `sinks`, one for each head, which start at 0.
          dropout_rate: the chance that a weight is dropped, drawn for each pair and head.
          deterministic: True turns dropout off. With dropout, the module or its call must say.
          kernel_init: the initializer of the projections' kernels.
          bias_init: that of their biases.
          out_kernel_init: that of the last projection's kernel; by default `kernel_init`.
          out_bias_init: that of its bias; by default `bias_init`.
          precision: that of the projections' matrix products.
          dtype: the dtype of the computation; by default what inputs and parameters promote to.
          param_dtype: the dtype of the parameters.
          scale: multiplies the scores; by default a head's width to the power -0.5.
          implementation: as for the function that the layer calls.
          rngs: for the parameters, and its `dropout` stream for calls that bring no `rngs`.
          keep_rngs: whether the module keeps that stream.
          further: the other keywords of `MultiHeadAttention`, such as `kernel_metadata`. One that
            fused attention cannot honor is refused, with the reason.
        """
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.qkv_features, self.out_features = qkv_features, out_features
        self.use_bias, self.kernel_init, self.bias_init = use_bias, kernel_init, bias_init
        self.dropout_rate, self.deterministic = dropout_rate, deterministic
        self.dtype, self.param_dtype = dtype, param_dtype
        self.scale = None if scale is None else float(scale)
        self.implementation, self.normalize_qk = implementation, normalize_qk

        self.soft_cap, self.use_sinks = soft_cap, use_sinks
        self.precision, self.in_pair_features = precision, in_pair_features
        settings.check_known(self, further)
        settings.check_honored(self, further)
        if in_pair_features is not None and not isinstance(self, KNNAttention | EdgeAttention):
            raise ValueError("in_pair_features needs a KNNAttention or an EdgeAttention.")

        common = settings.projections(self, in_features, in_kv_features, in_pair_features)
        shapes = self._projections(common)
        self.in_features, self.in_kv_features = in_features, shapes["key"][0][0]
        self.num_kv_heads, self.head_dim = shapes["key"][1]
        self.qkv_features, self.out_features = num_heads * self.head_dim, shapes["out"][1][0]
        given = vars(self) | further
        given |= {"out_kernel_init": out_kernel_init, "out_bias_init": out_bias_init}
        self._names = (*shapes, *settings.norms(given))
        for name, shape in shapes.items():
            options = settings.linear_options(given, name, shape)
            setattr(self, name, nnx.LinearGeneral(*shape, **options, rngs=rngs))
        for name, options in settings.norms(given).items():
            setattr(self, name, nnx.LayerNorm(self.head_dim, **options, rngs=rngs))
        self.rngs = rngs.dropout.fork() if dropout_rate > 0 and keep_rngs else None
        for name, (init, lengths) in settings.bare_parameters(self).items():
            setattr(self, name, nnx.Param(init(rngs.params(), lengths, param_dtype)))

    def _projections(self, common: dict[str, Projection]) -> dict[str, Projection]:
        return common

    def _attention(
        self,
        inputs_q: Any,
        inputs_kv: Any,
        deterministic: bool | None,
        rngs: _Rngs,
        qkv_sharding: Any = None,
        out_sharding: Any = None,
        **options: Any,
    ) -> core.Attention:
        inputs = core.sources(
            self,
            inputs_q,
            options | {"inputs_kv": inputs_kv},
            (self.in_features, self.in_kv_features),
        )
        random_key = None
        if settings.drops(self, deterministic):
            stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs or self.rngs
            if stream is None:
                raise ValueError("rngs is None, and the module keeps no dropout stream; pass rngs.")
            random_key = stream()
        bare = {name: getattr(self, name)[...] for name in settings.bare_parameters(self)}
        # `nnx.update` refuses an unknown submodule, but adds an unknown array.
        settings.refuse_unused(self, vars(self).keys() & {"position_bias", "sinks"}, bare)
        linear = {name: getattr(self, name) for name in self._names}
        shardings = dict.fromkeys(["query", "key", "value", "gate"], qkv_sharding)
        shardings |= dict.fromkeys(["out", "weights_out"], out_sharding)
        for name in shardings.keys() & linear.keys():
            linear[name] = functools.partial(linear[name], out_sharding=shardings[name])
        return core.Attention(self, linear, bare, inputs, options.get("qk_transform"), random_key)

    def _pairs(self, inputs_pair: Any) -> jax.Array | None:
        if (inputs_pair is None) != (self.in_pair_features is None):
            raise ValueError(
                f"in_pair_features is {self.in_pair_features}, but inputs_pair is "
                f"{'missing' if inputs_pair is None else 'given'}; give both, or neither."
            )
        if inputs_pair is None:
            return None
        return core.features("inputs_pair", inputs_pair, self.in_pair_features)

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
        inputs_pair: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
        **options: Any,
    ) -> jax.Array:
        """Inputs are `[..., tokens, features]`.

        Args:
          inputs_q: what the queries come from.
          indices: as for `knn_attention`, like `bias`.
          inputs_kv: what the keys and values come from; by default `inputs_q`.
          inputs_pair: `[..., queries, slots, in_pair_features]`. Its projection is added to each
            pair's key and value, without being formed.
          deterministic: overrides the module's, as `rngs` does its stream for dropout.
          options: further keywords of every layer's call. `qk_transform` takes and returns
            `(query, key)` after the norm, for rotary embeddings. `inputs_k`, `inputs_v`,
            `qkv_sharding` and `out_sharding` are as in `MultiHeadAttention`.
        """
        pairs = self._pairs(inputs_pair)
        return self._attention(inputs_q, inputs_kv, deterministic, rngs, **options).over_list(
            knn_attention, indices, bias, pairs
        )


class EdgeAttention(_Attention):
    """Multi-head `edge_attention`, between projections."""

    def __call__(
        self,
        inputs_q: ArrayLike,
        edges: Edges,
        *,
        inputs_kv: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        inputs_pair: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
        **options: Any,
    ) -> jax.Array:
        """As for `KNNAttention`. `inputs_q` belongs to the receivers, `inputs_kv` to the senders,
        and `inputs_pair` is `[..., edges, in_pair_features]`.
        """
        pairs = self._pairs(inputs_pair)
        return self._attention(inputs_q, inputs_kv, deterministic, rngs, **options).over_list(
            edge_attention, edges, bias, pairs
        )


class NeighborhoodAttention(_Attention):
    """Multi-head `neighborhood_attention`, between projections.

    Args:
      window: a `Window`, or just its size.
      use_position_bias: whether to learn a `position_bias`, `[heads, 2 * size[0] - 1, ...]`.
      decode: whether each call appends its tokens to a cache, which `init_cache` makes. It needs a
        causal window on one axis.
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
        decode: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.window, self.use_position_bias = grids.as_window(window), use_position_bias
        self.decode = decode
        super().__init__(num_heads, in_features, qkv_features, out_features, rngs=rngs, **options)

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
        rngs: _Rngs = None,
        **options: Any,
    ) -> Any:
        """Inputs are `[..., *grid, features]`.

        Args:
          inputs_q: what the queries come from.
          key_mask: as for `neighborhood_attention`, like `segment_ids` and `lengths`. While
            decoding, all three cover the cache.
          inputs_extra: `[..., tokens, features]`, which every query sees. They get the norm, but
            not the `qk_transform`.
          return_extra: whether those tokens are queries too, which see each other and the whole
            unmasked grid. The result is then a pair of the grid's outputs and theirs.
          decode: overrides the module's. A call may bring any number of tokens. Those that the
            cache has no room for are refused, or under tracing give NaN.
          options: as for `KNNAttention`, like the other arguments.
        """
        cache = None
        if self.decode if decode is None else decode:
            if not hasattr(self, "cache_index"):
                raise ValueError("decode is True, but there is no cache; call init_cache first.")
            cache = {name: getattr(self, name)[...] for name in windows.CACHE}
        marks = {"key_mask": key_mask, "segment_ids": segment_ids, "lengths": lengths}
        call = self._attention(inputs_q, inputs_kv, deterministic, rngs, **options)
        found = windows.attend(call, marks, inputs_extra, return_extra, cache)
        for name, x in (cache or {}).items():
            getattr(self, name).set_value(x)
        return found

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> None:
        """Makes an empty cache for inputs of up to `[..., tokens, features]`."""
        if len(input_shape) < 2:
            raise ValueError(f"input_shape is {input_shape}; expected [..., tokens, features].")
        shape = *input_shape[:-1], self.num_kv_heads or self.num_heads, self.head_dim
        for name, x in windows.empty_cache(shape, dtype).items():
            setattr(self, name, nnx.Cache(x))

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """For `nnx.view`.

        Args:
          deterministic: True turns dropout off.
          decode: True turns the cache on.
          batch_size: the batch axes of a new cache.
          max_length: its tokens.
        """
        super().set_view(deterministic)
        self.decode = self.decode if decode is None else decode
        if (batch_size is None) != (max_length is None):
            raise ValueError("A new cache needs both batch_size and max_length.")
        if batch_size is not None and max_length is not None:
            batch = batch_size if isinstance(batch_size, Sequence) else [batch_size]
            self.init_cache((*batch, max_length, self.in_features), self.dtype or jnp.float32)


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

    def _projections(self, common: dict[str, Projection]) -> dict[str, Projection]:
        return settings.match_projections(self, common)

    def __call__(
        self,
        inputs_q: ArrayLike,
        centers: ArrayLike,
        *,
        inputs_kv: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: _Rngs = None,
        **options: Any,
    ) -> jax.Array:
        """`inputs_q` is `[*batch, *queries, features]`, and `inputs_kv`, which defaults to it,
        `[*batch, rows, cols, features]`. `centers` is `[*batch, *queries, heads or 1, 2]`. The
        options are those of `KNNAttention`.
        """
        return self._attention(inputs_q, inputs_kv, deterministic, rngs, **options).over_match(
            centers
        )

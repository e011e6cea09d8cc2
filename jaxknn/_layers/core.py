"""The four layers' computations, given their projections."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._api import match_attention
from jaxknn._api.edge_attention import edge_attention
from jaxknn._api.knn_attention import knn_attention
from jaxknn._api.neighborhood_attention import neighborhood_attention
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Shape
from jaxknn._layers import dropout
from jaxknn._neighborhoods import grids

POSITION_BIAS_INIT = jax.nn.initializers.truncated_normal(0.02)

# The optional parameters, and what makes a layer use each.
KEYWORDS = {
    "bias": "use_bias=True",
    "position_bias": "use_position_bias=True on a NeighborhoodAttention",
    **dict.fromkeys(["query_ln", "key_ln"], "normalize_qk=True"),
    **dict.fromkeys(["gate", "weights_out"], "gated=True on a MatchAttention"),
}

# A linear map's trailing input axes and its output axes.
Projection = tuple[Shape, Shape]


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected an int, 1 or more.")
    return int(value)


def check_rate(name: str, rate: Any) -> None:
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) <= 1):
        raise ValueError(f"{name} is {rate!r}; expected a number from 0 to 1.")


def projections(layer: Any, in_features: int, in_kv_features: int | None) -> dict[str, Projection]:
    """Checks a module's sizes, and gives the projections of Flax's `MultiHeadAttention`."""
    check_rate("dropout_rate", layer.dropout_rate)
    checks.implementation(layer.implementation, "steps")

    def size(name: str, value: Any, default: int) -> int:
        return default if value is None else positive(name, value)

    heads, width = positive("num_heads", layer.num_heads), positive("in_features", in_features)
    inner = size("qkv_features", layer.qkv_features, width)
    key_heads = size("num_kv_heads", layer.num_kv_heads, heads)
    if inner % heads != 0:
        raise ValueError(f"qkv_features is {inner}; expected a multiple of num_heads, {heads}.")
    if heads % key_heads != 0:
        raise ValueError(f"num_heads is {heads}; expected a multiple of num_kv_heads, {key_heads}.")
    keys = (size("in_kv_features", in_kv_features, width),), (key_heads, inner // heads)
    return {
        "query": ((width,), (heads, inner // heads)),
        "key": keys,
        "value": keys,
        "out": ((heads, inner // heads), (size("out_features", layer.out_features, width),)),
    }


def match_projections(layer: Any, common: dict[str, Projection]) -> dict[str, Projection]:
    match_attention.check_metric(layer.metric)
    checks.implementation(layer.implementation)
    slots = math.prod(2 * x + 2 for x in match_attention.checked_radius(layer.radius))
    gated = {"gate": common["query"], "weights_out": ((slots, layer.num_heads), common["out"][1])}
    return common | (gated if layer.gated else {})


def linear_options(layer: Any, name: str, projection: Projection) -> dict[str, Any]:
    """What `nnx.LinearGeneral` and `linen.DenseGeneral` both take."""
    options = {k: getattr(layer, k) for k in ("dtype", "param_dtype", "kernel_init", "bias_init")}
    axis = tuple(range(-len(projection[0]), 0))
    return options | {"axis": axis, "use_bias": layer.use_bias and name != "weights_out"}


def norms(layer: Any) -> dict[str, dict[str, Any]]:
    """The options of each `LayerNorm`, by its name in Flax's `MultiHeadAttention`."""
    options = {"use_bias": False, "dtype": layer.dtype, "param_dtype": layer.param_dtype}
    return dict.fromkeys(("query_ln", "key_ln") if layer.normalize_qk else (), options)


def refuse_unused(layer: Any, given: Iterable[str], used: Iterable[str]) -> None:
    """A checkpoint's parameter that is left out changes the output, and Flax would not say so."""
    for name in sorted({*given} - {*used}):
        keyword = KEYWORDS.get(name.rpartition("/")[2])
        remedy = f"Set {keyword}, or drop it" if keyword else "No keyword would use it; drop it"
        raise ValueError(
            f"{type(layer).__name__} was given the parameter {name}, which it does not use. "
            f"{remedy} from the checkpoint."
        )


def position_bias_shape(layer: Any) -> Shape:
    return layer.num_heads, *(2 * size - 1 for size in grids.as_window(layer.window).size)


def drops(layer: Any, deterministic: bool | None) -> bool:
    deterministic = layer.deterministic if deterministic is None else deterministic
    if layer.dropout_rate > 0 and deterministic is None:
        raise ValueError(
            f"dropout_rate is {layer.dropout_rate} and deterministic is None; pass "
            "deterministic=True or False to the module or to its call."
        )
    return layer.dropout_rate > 0 and not deterministic


def features(name: str, value: Any, expected: int | None = None) -> jax.Array:
    x = jnp.asarray(checks.array(name, value))
    if x.ndim == 0 or expected not in (None, x.shape[-1]):
        raise ValueError(f"{name} has shape {x.shape}; expected [..., {expected or 'features'}].")
    return x


@dataclasses.dataclass(frozen=True)
class Attention:
    """One call of a module."""

    layer: Any  # for its settings
    linear: Mapping[str, Callable[[jax.Array], jax.Array]]  # and the norms, if there are any
    widths: tuple[int, int]  # of the queries' and the keys' inputs
    inputs_q: Any
    inputs_kv: Any
    random_key: jax.Array | None  # if dropout is active

    def _normed(self, name: str, inputs: jax.Array) -> jax.Array:
        x = self.linear[name](inputs)
        return self.linear[f"{name}_ln"](x) if f"{name}_ln" in self.linear else x

    def _keys_and_values(self, name: str, inputs: Any) -> list[jax.Array]:
        x = features(name, inputs, self.widths[1])
        return [self._normed("key", x), self.linear["value"](x)]

    def _project(self) -> list[jax.Array]:
        query = self._normed("query", features("inputs_q", self.inputs_q, self.widths[0]))
        given = self.inputs_kv is not None
        name = "inputs_kv" if given else "inputs_q, which stands in for inputs_kv,"
        arrays = query, *self._keys_and_values(name, self.inputs_kv if given else self.inputs_q)
        return [x.astype(jnp.result_type(*arrays)) for x in arrays]

    def _bind(self, function: Any, *arguments: Any, **options: Any) -> Callable[..., Any]:
        own = {"scale": self.layer.scale, "implementation": self.layer.implementation}
        return functools.partial(function, *arguments, **options, **own)

    def _attend(self, function: Any, *arguments: Any, **options: Any) -> jax.Array:
        attend = self._bind(function, *self._project(), *arguments, **options)
        return self.linear["out"](dropout.fused(attend, self.layer.dropout_rate, self.random_key))

    @checks_only_results
    def over_table(self, indices: Any, bias: Any) -> jax.Array:
        return self._attend(knn_attention, indices, bias=bias)

    @checks_only_results
    def over_edges(self, edges: Any, bias: Any) -> jax.Array:
        return self._attend(edge_attention, edges, bias=bias)

    @checks_only_results
    def over_window(self, position_bias: Any, key_mask: Any, inputs_extra: Any) -> jax.Array:
        options = {"position_bias": position_bias, "key_mask": key_mask}
        if inputs_extra is not None:
            extras = self._keys_and_values("inputs_extra", inputs_extra)
            options["extra_key"], options["extra_value"] = extras
        return self._attend(neighborhood_attention, grids.as_window(self.layer.window), **options)

    @checks_only_results
    def over_match(self, centers: Any) -> jax.Array:
        layer, (query, key, value) = self.layer, self._project()
        radius = match_attention.checked_radius(layer.radius)
        wants_weights = layer.gated or self.random_key is not None
        options = {"metric": layer.metric, "return_weights": wants_weights}
        fused = self._bind(
            match_attention.match_attention, query, key, value, centers, radius, **options
        )
        if not wants_weights:
            return self.linear["out"](fused())
        output, weights = fused()
        if self.random_key is not None:
            weights = dropout.dropped(weights, layer.dropout_rate, self.random_key)
            rank = query.ndim - value.ndim + 2
            output = dropout.match_output(
                weights, value, centers, radius, rank, layer.implementation
            )
        if not layer.gated:
            return self.linear["out"](output)
        gate = jax.nn.silu(self.linear["gate"](jnp.asarray(self.inputs_q)))
        return self.linear["out"](gate * output) + self.linear["weights_out"](weights)

"""One call of a layer, given its projections. What only a window needs is in windows.py."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._api import match_attention
from jaxknn._api.pair_options import Projected
from jaxknn._base import checks
from jaxknn._base.debugging import checks_only_results
from jaxknn._base.types import Arrays
from jaxknn._layers import dropout, settings

_INPUTS = "inputs_kv", "inputs_k", "inputs_v"
_OPTIONS = "qk_transform", "decode", "input_positions", "is_causal", "mask", "sow_weights"


def features(name: str, value: Any, expected: int | None = None) -> jax.Array:
    x = jnp.asarray(checks.array(name, value))
    if x.ndim == 0 or expected not in (None, x.shape[-1]):
        raise ValueError(f"{name} has shape {x.shape}; expected [..., {expected or 'features'}].")
    return x


def sources(
    layer: Any, inputs_q: Any, options: Mapping[str, Any], widths: tuple[Any, Any] = (None, None)
) -> Arrays:
    """Checks the keywords of a call, and gives the inputs of the query, key and value."""
    settings.check_known(layer, options, _INPUTS + _OPTIONS)
    settings.check_honored(layer, options)
    given = {k: options[k] for k in _INPUTS if options.get(k) is not None}
    if [*given] not in ([], ["inputs_kv"], ["inputs_k"], ["inputs_k", "inputs_v"]):
        raise ValueError(
            f"The call has {' and '.join(given)}; expected inputs_kv alone, or inputs_k and "
            "perhaps inputs_v."
        )
    query = features("inputs_q", inputs_q, widths[0])
    given = given or {"inputs_q, which stands in for inputs_kv,": query}
    keys = [features(name, x, widths[1]) for name, x in given.items()]
    return {"query": query, "key": keys[0], "value": keys[-1]}


@dataclasses.dataclass(frozen=True)
class Attention:
    layer: Any  # for its settings
    linear: Mapping[str, Callable[[jax.Array], jax.Array]]  # and the norms, if there are any
    parameters: Arrays  # the bare ones
    inputs: Arrays  # from `sources`
    qk_transform: Any
    random_key: jax.Array | None  # if dropout is active

    def projected(self, name: str, inputs: jax.Array) -> jax.Array:
        x = self.linear[name](inputs)
        return self.linear[f"{name}_ln"](x) if f"{name}_ln" in self.linear else x

    def project(self) -> list[jax.Array]:
        """The query, key and value."""
        arrays = [self.projected(name, x) for name, x in self.inputs.items()]
        dtype = jnp.result_type(*arrays)
        if self.qk_transform is not None:
            pair = self.qk_transform(*arrays[:2])
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                kind = checks.kind_of(pair)
                raise ValueError(f"qk_transform returned {kind}; expected a query and a key.")
            arrays[:2] = pair
        return [x.astype(dtype) for x in arrays]

    def attend(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Calls a fused function with the layer's settings."""
        own = {name: getattr(self.layer, name) for name in ("scale", "implementation", "soft_cap")}
        own["sinks"] = self.parameters.get("sinks")
        attend = functools.partial(function, *arguments, **own | options)
        return dropout.fused(attend, self.layer.dropout_rate, self.random_key)

    @checks_only_results
    def over_list(self, function: Any, neighborhood: Any, bias: Any, inputs_pair: Any) -> jax.Array:
        """`function` is `knn_attention` or `edge_attention`."""
        pairs = None
        if inputs_pair is not None:
            # Linen shows a kernel only through its projection.
            identity = jnp.eye(inputs_pair.shape[-1], dtype=inputs_pair.dtype)
            pairs = Projected(inputs_pair, self.linear["pair"](identity))
        options = {"bias": bias, "pair_key": pairs, "pair_value": pairs}
        return self.linear["out"](self.attend(function, *self.project(), neighborhood, **options))

    @checks_only_results
    def over_match(self, centers: Any) -> jax.Array:
        layer, (query, key, value) = self.layer, self.project()
        radius = match_attention.checked_radius(layer.radius)
        wants_weights = layer.gated or self.random_key is not None
        options = {name: getattr(layer, name) for name in ("metric", "scale", "implementation")}
        found = match_attention.match_attention(
            query, key, value, centers, radius, return_weights=wants_weights, **options
        )
        if not wants_weights:
            return self.linear["out"](found)
        output, weights = found
        if self.random_key is not None:
            weights = dropout.dropped(weights, layer.dropout_rate, self.random_key)
            rank = query.ndim - value.ndim + 2
            output = dropout.match_output(
                weights, value, centers, radius, rank, layer.implementation
            )
        if not layer.gated:
            return self.linear["out"](output)
        gate = jax.nn.silu(self.linear["gate"](self.inputs["query"]))
        return self.linear["out"](gate * output) + self.linear["weights_out"](weights)

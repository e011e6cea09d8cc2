"""Checks a module's settings, and says which submodules and parameters they call for."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxknn._api import match_attention
from jaxknn._base import checks
from jaxknn._base.types import Shape
from jaxknn._neighborhoods import grids

# A linear map's trailing input axes and its output axes.
Projection = tuple[Shape, Shape]

# The optional parameters, and what makes a layer use each.
_KEYWORDS = {
    "bias": "use_bias=True",
    "position_bias": "use_position_bias=True on a NeighborhoodAttention",
    "sinks": "use_sinks=True",
    "pair": "in_pair_features, or in Linen pass inputs_pair",
    **dict.fromkeys(["query_ln", "key_ln"], "normalize_qk=True"),
    **dict.fromkeys(["gate", "weights_out"], "gated=True on a MatchAttention"),
}

# Keywords of `MultiHeadAttention`, and why they can only be None or False.
_REASONS = {
    "attention_fn": "the layer runs its own fused attention",
    "broadcast_dropout": "the kernels drop each pair and head on its own",
    "decode": "only a NeighborhoodAttention keeps a cache",
    "input_positions": "it has no rotary embedding of its own. Pass one as qk_transform",
    "is_causal": "the neighborhood says what a query sees. Make the Window or the search causal",
    "mask": "it has a number for every query and key. Pass key_mask or segment_ids with a window, "
    "or put -1 in a table",
    "sow_weights": "fused attention stores no weights. jaxknn.scores and jaxknn.softmax give them",
    "qk_attn_weights_einsum_cls": "the kernels form the scores themselves",
    "attn_weights_value_einsum_cls": "the kernels sum the values themselves",
}

_HOOKS = "promote_dtype", "dot_general", "dot_general_cls"
# Its other keywords that an NNX module does not list. The softmax is always in float32 or better.
_FURTHER = {
    *(f"{side}_{hook}" for side in ("qkv", "out") for hook in _HOOKS),
    *(f"{side}{name}_metadata" for side in ("", "out_") for name in ("kernel", "bias")),
    *("query_ln_scale_metadata", "key_ln_scale_metadata", "ln_promote_dtype"),
    *("attention_fn", "broadcast_dropout", "decode", "force_fp32_for_softmax"),
    *("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"),
}


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected an int, 1 or more.")
    return int(value)


def check_rate(name: str, rate: Any) -> None:
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) <= 1):
        raise ValueError(f"{name} is {rate!r}; expected a number from 0 to 1.")


def check_known(layer: Any, given: Iterable[str], known: Iterable[str] = _FURTHER) -> None:
    for name in sorted({*given} - {*known}):
        raise TypeError(f"{type(layer).__name__} got an unexpected keyword argument {name!r}.")


def check_honored(layer: Any, given: Mapping[str, Any]) -> None:
    moot = {"broadcast_dropout": layer.dropout_rate == 0}
    if hasattr(layer, "window"):
        moot |= {"decode": True, "is_causal": grids.as_window(layer.window).causal == (True,)}
    for name, reason in _REASONS.items():
        if given.get(name) is not None and given[name] is not False and not moot.get(name):
            raise ValueError(f"{type(layer).__name__} cannot honor {name}, because {reason}.")


def projections(
    layer: Any, in_features: int, in_kv_features: int | None, in_pair_features: int | None
) -> dict[str, Projection]:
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
    found: dict[str, Projection] = {
        "query": ((width,), (heads, inner // heads)),
        "key": keys,
        "value": keys,
        "out": ((heads, inner // heads), (size("out_features", layer.out_features, width),)),
    }
    if in_pair_features is not None:
        found["pair"] = (positive("in_pair_features", in_pair_features),), keys[1]
    return found


def match_projections(layer: Any, common: dict[str, Projection]) -> dict[str, Projection]:
    match_attention.check_metric(layer.metric)
    checks.implementation(layer.implementation)
    if layer.soft_cap is not None or layer.use_sinks:
        raise ValueError("MatchAttention takes neither soft_cap nor use_sinks.")
    slots = math.prod(2 * x + 2 for x in match_attention.checked_radius(layer.radius))
    gated = {"gate": common["query"], "weights_out": ((slots, layer.num_heads), common["out"][1])}
    return common | (gated if layer.gated else {})


def linear_options(given: Mapping[str, Any], name: str, projection: Projection) -> dict[str, Any]:
    """For `nnx.LinearGeneral` or `linen.DenseGeneral`, from a module's keywords."""
    is_out = name in ("out", "weights_out")
    own = {hook: given.get(f"{'out' if is_out else 'qkv'}_{hook}") for hook in _HOOKS}
    metadata = ["kernel_metadata", "bias_metadata"] * (name != "weights_out")  # its axes differ
    for key in "kernel_init", "bias_init", *metadata:
        own[key] = (is_out and given.get(f"out_{key}")) or given.get(key)
    return {key: x for key, x in own.items() if x} | {
        "axis": tuple(range(-len(projection[0]), 0)),
        "use_bias": given["use_bias"] and name not in ("weights_out", "pair"),
        "dtype": given["dtype"],
        "param_dtype": given["param_dtype"],
        "precision": "highest" if name == "pair" else given["precision"],  # it only reads out
    }


def norms(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The options of each `LayerNorm`, by its name in Flax's `MultiHeadAttention`."""

    def options(name: str) -> dict[str, Any]:
        keys = {"scale_metadata": f"{name}_scale_metadata", "promote_dtype": "ln_promote_dtype"}
        own = {ours: given[theirs] for ours, theirs in keys.items() if given.get(theirs)}
        return own | {key: given[key] for key in ("dtype", "param_dtype")} | {"use_bias": False}

    return {name: options(name) for name in ("query_ln", "key_ln") if given["normalize_qk"]}


def bare_parameters(layer: Any) -> dict[str, tuple[Any, Shape]]:
    """The initializer and shape of each one that belongs to no submodule."""
    found: dict[str, tuple[Any, Shape]] = {}
    if layer.use_sinks:
        found["sinks"] = jax.nn.initializers.zeros, (layer.num_heads,)
    if getattr(layer, "use_position_bias", False):
        offsets = (2 * size - 1 for size in grids.as_window(layer.window).size)
        init = jax.nn.initializers.truncated_normal(0.02)
        found["position_bias"] = init, (layer.num_heads, *offsets)
    return found


def refuse_unused(layer: Any, given: Iterable[str], used: Iterable[str]) -> None:
    """A checkpoint's parameter that is left out changes the output, and Flax would not say so."""
    for name in sorted({*given} - {*used}):
        keyword = _KEYWORDS.get(name.rpartition("/")[2])
        remedy = f"Set {keyword}, or drop it" if keyword else "No keyword would use it; drop it"
        raise ValueError(
            f"{type(layer).__name__} was given the parameter {name}, which it does not use. "
            f"{remedy} from the checkpoint."
        )


def drops(layer: Any, deterministic: bool | None) -> bool:
    deterministic = layer.deterministic if deterministic is None else deterministic
    if layer.dropout_rate > 0 and deterministic is None:
        raise ValueError(
            f"dropout_rate is {layer.dropout_rate} and deterministic is None; pass "
            "deterministic=True or False to the module or to its call."
        )
    return layer.dropout_rate > 0 and not deterministic

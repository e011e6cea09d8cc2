"""Attention over any neighborhood: the fused primitives, and the same in steps."""

import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.types import Arrays, without
from jaxknn._ops import bilinear, head_tables, pair_features, vjp
from jaxknn._runtime import native, sharding, shared_keys
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.primitive import Operation
from jaxknn._runtime.schema import batch_shape

_BIASES = {"bias", "position_bias"}
_COLUMNS = "query_columns", *pair_features.FEATURES


def _with_pair_bias(pattern: Pattern, x: Arrays) -> Arrays:
    """Spells a position bias out for every pair."""
    if "position_bias" not in x:
        return x
    window = cast(reference.WindowNeighbors, pattern.reference())
    with sharding.on_mesh_of(x["position_bias"]):
        return without(x, "position_bias") | {"bias": window.pair_bias(x["position_bias"])}


def softmax(pattern: Pattern, logits: jax.Array, may_fuse: bool = True) -> reference.Softmax:
    """XLA serves all but edges, where it would add atomically."""
    neighbors = pattern.reference()
    if not isinstance(neighbors, reference.EdgeNeighbors):
        return neighbors.softmax(logits)
    ones = jnp.ones((pattern.geometry.num_keys, 1, 1), logits.dtype)

    def logsumexp(logits: jax.Array) -> jax.Array:
        shape = (*pattern.geometry.query_axes(pattern.arrays), logits.shape[-1], 1)
        query, scale = jnp.zeros(shape, logits.dtype), jnp.ones((), logits.dtype)
        inputs = {"query": query, "key": ones, "value": ones, "scale": scale, "bias": logits}
        bare = dataclasses.replace(pattern, hooks=reference.Hooks())
        return _FORWARD(bare, inputs, wanted=frozenset())["logsumexp"]

    return neighbors.softmax_by(
        logits,
        logsumexp if may_fuse else neighbors.row_max,
        lambda terms: bilinear.aggregate(pattern, terms, ones)[..., 0],
        lambda rows: bilinear.scores(pattern, rows[..., None], ones),
    )


def _results(outputs: Arrays, found: reference.Softmax) -> Arrays:
    return outputs | {"logsumexp": found.logsumexp, "lse_lo": found.lse_lo}


def _slot_seeds(pattern: Pattern, x: Arrays) -> Arrays:
    return {"pairs": pattern.reference().slot_seeds(x["dropout_seeds"])}


def _in_steps(pattern: Pattern, x: Arrays, scale: jax.Array, may_fuse: bool = False) -> Arrays:
    """`scale` broadcasts against the per-pair shape."""
    x = _with_pair_bias(pattern, x)
    scores = pair_features.scores(pattern, x)
    logits = pattern.hooks.logits(scores, scale, x.get("bias"))
    found = softmax(pattern, logits, may_fuse)
    weights = found.weights
    if "dropout_seeds" in x:
        seeds = pattern.plainly(_slot_seeds, {"dropout_seeds": x["dropout_seeds"]})["pairs"]
        weights *= pattern.hooks.dropout(seeds, weights.dtype)
    return _results(pair_features.aggregate(pattern, weights, x), found)


@head_tables.where_needed
def _by_reference(pattern: Pattern, x: Arrays) -> Arrays:
    output, found = pattern.reference().attention(pattern.hooks, **_with_pair_bias(pattern, x))
    return _results({"output": output}, found)


@head_tables.where_needed
def _by_steps(pattern: Pattern, x: Arrays) -> Arrays:
    x = pair_features.with_head_kernels(x)
    x = x | pair_features.columns(x, "query", "query_kernel")
    found = _in_steps(pattern, x, x["scale"][..., None, None, None], True)
    return without(found, "output_columns")


def _by_head_steps(pattern: Pattern, x: Arrays) -> Arrays:
    return _by_steps(pattern, head_tables.with_keys_for_each_head(pattern, x))


@head_tables.where_needed
def _forward_definition(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    return _in_steps(pattern, x, x["scale"][..., None, None, None])


def _backward_of_part(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    """A pass over some of a softmax's keys is one over all of its own, with other cotangents."""
    real, d_logsumexp = x["scale"].dtype, x.get("d_logsumexp", 0)
    x = x | {name: x[name].astype(real) for name in ("query", "key", "value", "output", "d_output")}
    own, slopes = jax.jvp(
        lambda scale: _in_steps(pattern, x, scale[..., None, None, None]),
        (x["scale"],),
        (jnp.ones_like(x["scale"]),),
    )
    exponent = own["logsumexp"] - x["logsumexp"] + (own["lse_lo"] - x["lse_lo"])
    share = jnp.where(own["logsumexp"] == -jnp.inf, 0, jnp.exp(exponent))
    d_logits = share * ((x["d_output"] * (own["output"] - x["output"])).sum(-1) + d_logsumexp)
    x |= {"d_output": share[..., None] * x["d_output"], "d_logsumexp": d_logits}
    found = _backward_definition(pattern, x, wanted=wanted)
    found["excess"] = d_logits + x.get("prior_excess", -d_logsumexp)
    if "d_scale" in wanted:
        found["d_scale"] -= found["excess"] * share * slopes["logsumexp"]
    return found


@head_tables.where_needed
def _backward_definition(
    pattern: Pattern, x: Arrays, wanted: frozenset[str], is_part: bool = False
) -> Arrays:
    """Recomputes what the forward pass saved, so those operands' tangents count exactly once."""
    if is_part:
        return _backward_of_part(pattern, x, wanted)
    inputs, rows = x | {"scale": x["scale"][..., None, None]}, x["query"].shape[-3:-1]
    shapes = {name: x[name].shape[-3:] for name in ("query", "key", "value")}
    shapes |= {"scale": rows} if "d_scale" in wanted else {}
    if "d_bias" in wanted:
        shapes["bias"] = *pattern.pair_shape(), rows[-1]
        inputs["bias"] = x["bias"].astype(x["scale"].dtype)
    shapes |= {k: x[k].shape[-4:] for k in pair_features.ARRAYS if f"d_{k}" in wanted}
    shapes |= {k: x[k].shape[-3:] for k in _COLUMNS if f"d_{k}" in wanted}
    shapes |= {"vector": x["vector"].shape[-2:]} if "d_vector" in wanted else {}
    if "d_position_bias" in wanted:
        shapes["position_bias"] = x["position_bias"].shape[-2:]
    varied = {k: jnp.broadcast_to(inputs[k], batch_shape(x) + shape) for k, shape in shapes.items()}

    def attend(varied: Arrays) -> Arrays:
        given = inputs | varied
        scale = given["scale"]  # one for each row if its gradient is wanted
        to_pairs = pattern.reference().to_pairs
        return _in_steps(pattern, given, to_pairs(scale) if "scale" in varied else scale[..., None])

    found = vjp.pull_back(attend, varied, x)
    if "d_vector" in wanted:  # only the sum of the keys' shares matters
        keys = jax.lax.broadcasted_iota(jnp.int32, found["d_key"].shape, found["d_key"].ndim - 3)
        found["d_vector"] = jnp.where(keys == 0, found["d_vector"][..., None, :, :], 0)
    return pair_features.completed(found, x, "d_query", "query_kernel")


_FORWARD = Operation("attention_forward", _forward_definition)
_BACKWARD = Operation("attention_backward", _backward_definition)
_FORWARD.derive_jvp_from_definition()
_BACKWARD.derive_jvp_from_definition()


def forward(pattern: Pattern, x: Arrays) -> Arrays:
    wanted = {"lse_lo", "output_columns"} if "value_features" in x else {"lse_lo"}
    columns = pair_features.columns(x, "query", "query_kernel")
    operands = without(x, "query_kernel") | columns
    return _FORWARD(pattern, operands, wanted=frozenset(wanted)) | columns


def gradients(
    pattern: Pattern, x: Arrays, perturbed: frozenset[str], is_part: bool = False
) -> Arrays:
    """That of the scale comes for each row, and that of an additive score's vector for each key.

    If `is_part`, the saved results are those of a softmax that has other keys too, and the rows'
    `excess` comes along wherever the kernels sum it.
    """
    of_pairs = *pair_features.TERMS, *pair_features.FEATURES
    wanted = vjp.wanted_gradients(perturbed, "scale", *_BIASES, *of_pairs)
    if not perturbed.isdisjoint(of_pairs):  # the pass by key gives their gradients
        wanted |= {"d_key", "d_value"}
    if "query_columns" in x:
        wanted |= {"d_query_columns"}
    if is_part and has_excess(x, perturbed):
        wanted |= {"excess"}
    by_key = [x["key"], x["value"], *([x["vector"][..., None]] if "d_vector" in wanted else [])]
    summed = shared_keys.axes_of(x | pattern.arrays, *by_key)
    return _BACKWARD(pattern.transposed(), x, wanted=wanted, is_part=is_part, summed=summed)


def has_excess(x: Arrays, perturbed: frozenset[str]) -> bool:
    """Whether the kernels correct a gradient by it: see csrc/common/row_statistics.h."""
    return x["query"].dtype.itemsize == 2 or "scale" in perturbed


def _backward(pattern: Pattern, x: Arrays, perturbed: frozenset[str]) -> Arrays:
    columns = pair_features.columns(x, "d_output", "output_kernel")
    found = gradients(pattern, without(x, "output_kernel", "output_columns") | columns, perturbed)
    if "query_kernel" in perturbed:
        sums = found["d_query_columns"]
        found["d_query_kernel"] = pair_features.kernel_gradient(x, "query", "query_kernel", sums)
    if "output_kernel" in perturbed:
        sums = x["output_columns"]
        found["d_output_kernel"] = pair_features.kernel_gradient(
            x, "d_output", "output_kernel", sums
        )
    return vjp.input_cotangents(found, x, perturbed)


_fused = vjp.Fused(forward, _backward)


@functools.partial(jax.jit, static_argnames="implementation")
def attention(pattern: Pattern, inputs: Arrays, implementation: str | None) -> Arrays:
    """`output`, `logsumexp` and `lse_lo`, from `query`, `key`, `value`, `scale` and any options."""
    pattern, inputs = vjp.made_alike(pattern, inputs)
    if implementation == "reference":
        found = pattern.plainly(_by_reference, inputs)
    elif (reason := pair_features.needs_steps(inputs)) or implementation == "steps":
        if native.explanation.value and reason:
            native.records.append(("attention_forward", "steps", reason))
        if pattern.geometry.varies_by_head:
            found = pattern.plainly(_by_head_steps, inputs)
        else:
            found = _by_steps(pattern, inputs)
    else:
        found = _fused(pattern, pair_features.with_head_kernels(inputs))
        found = without(found, "query_columns", "output_columns")
    # The softmax does not depend on the values, which may have batch axes of their own.
    rows = found["output"].shape[:-1]
    return found | {name: jnp.broadcast_to(found[name], rows) for name in ("logsumexp", "lse_lo")}

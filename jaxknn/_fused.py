"""Attention over any neighborhood: the fused primitives, their `custom_vjp`, and the steps form."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxknn import _bilinear, _sharding
from jaxknn._geometry import Pattern, by_query_workspace, gather_workspace
from jaxknn._operands import (
    Arrays,
    Buffers,
    batch_shape,
    real_dtype,
    with_aligned_rows,
    with_equal_rank,
)
from jaxknn._primitive import Operation, Results
from jaxknn.reference import EdgeNeighbors, WindowNeighbors

Outputs = tuple[jax.Array, jax.Array]  # the output and the log-sum-exp
_BIASES = {"bias", "position_bias"}


def _with_pair_bias(pattern: Pattern, x: Arrays) -> Arrays:
    """Spells a position bias out for every pair."""
    if "position_bias" not in x:
        return x
    others = {name: array for name, array in x.items() if name != "position_bias"}
    window = cast(WindowNeighbors, pattern.reference())
    with _sharding.on_mesh_of(x["position_bias"]):
        return others | {"bias": window.pair_bias(x["position_bias"])}


def softmax(pattern: Pattern, logits: jax.Array, may_fuse: bool = True) -> Outputs:
    """Weights and log-sum-exp. XLA serves all but edges, where it would add atomically."""
    neighbors = pattern.reference()
    if not isinstance(neighbors, EdgeNeighbors):
        return neighbors.softmax(logits)
    ones = jnp.ones((pattern.geometry.num_keys, 1, 1), logits.dtype)

    def logsumexp(logits: jax.Array) -> jax.Array:
        shape = (*pattern.geometry.query_axes(pattern.arrays), logits.shape[-1], 1)
        query, scale = jnp.zeros(shape, logits.dtype), jnp.ones((), logits.dtype)
        inputs = {"query": query, "key": ones, "value": ones, "scale": scale, "bias": logits}
        return FORWARD(pattern, inputs)["logsumexp"]

    return neighbors.softmax_by(
        logits,
        logsumexp if may_fuse else neighbors.peak,
        lambda terms: _bilinear.aggregate(pattern, terms, ones)[..., 0],
        lambda rows: _bilinear.scores(pattern, rows[..., None], ones),
    )


def to_logits(scores: jax.Array, scale: jax.Array, bias: Any) -> jax.Array:
    if bias is None:
        return scale * scores
    bias = jnp.asarray(bias, scores.dtype)
    # Masking the score first keeps a hidden key's NaN out of the scale's gradient.
    return scale * jnp.where(bias == -jnp.inf, 0, scores) + bias


def _in_steps(pattern: Pattern, x: Arrays, scale: jax.Array, may_fuse: bool = False) -> Outputs:
    """`scale` broadcasts against the per-pair shape."""
    x = _with_pair_bias(pattern, x)
    logits = to_logits(_bilinear.scores(pattern, x["query"], x["key"]), scale, x.get("bias"))
    weights, logsumexp = softmax(pattern, logits, may_fuse)
    return _bilinear.aggregate(pattern, weights, x["value"]), logsumexp


def _by_reference(pattern: Pattern, x: Arrays) -> Arrays:
    output, logsumexp = pattern.reference().attention(**_with_pair_bias(pattern, x))
    return {"output": output, "logsumexp": logsumexp}


def forward_results(pattern: Pattern, x: Arrays) -> Results:
    rows, dtype = x["query"].shape[-3:-1], x["query"].dtype
    results = {
        "output": ((*rows, x["value"].shape[-1]), dtype),
        "logsumexp": (rows, real_dtype(dtype)),
    }
    return results | ({"residue": results["logsumexp"]} if x.keys() & _BIASES else {})


def _forward_definition(pattern: Pattern, x: Arrays) -> Arrays:
    output, logsumexp = _in_steps(pattern, x, x["scale"][..., None, None, None])
    return {"output": output, "logsumexp": logsumexp, "residue": jnp.zeros_like(logsumexp)}


def scale_sums(share: Any = 0, excess: Any = 0) -> jax.Array:
    """The three sums for each row in which the kernels give its share of the scale's gradient."""
    return jnp.stack(jnp.broadcast_arrays(share, excess, 0), -1)


def backward_results(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Results:
    """Gradients come for the whole batch, and that of the scale for each row."""
    results = {f"d_{k}": (x[k].shape[-3:], x[k].dtype) for k in ("query", "key", "value")}
    rows, real = x["query"].shape[-3:-1], x["scale"].dtype
    if "scale" in wanted:
        results["d_scale"] = ((*rows, 3), real)
    if "position_bias" in wanted:
        results["d_position_bias"] = (x["position_bias"].shape[-2:], real)
    if "bias" in wanted:
        pairs = (*pattern.pair_shape(), rows[-1])
        is_final = x["bias"].shape[-3:] == pairs  # else XLA sums it, and needs it unrounded
        results["d_bias"] = (pairs, x["bias"].dtype if is_final else real)
    return results


def _backward_definition(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    """Recomputes what the forward pass saved, so those operands' tangents count exactly once."""
    batch = batch_shape(x)

    def spread(name: str, array: jax.Array) -> jax.Array:
        shape, dtype = backward_results(pattern, x, wanted)[f"d_{name}"]
        shape = shape[:-1] if name == "scale" else shape
        return jnp.broadcast_to(array.astype(dtype), (*batch, *shape))

    inputs = x | {"scale": x["scale"][..., None, None]}
    varied = {
        name: spread(name, inputs[name]) for name in ("query", "key", "value", *sorted(wanted))
    }

    def forward(varied: Arrays) -> Outputs:
        given = inputs | varied
        scale = given["scale"]  # one for each row if its gradient is wanted
        to_pairs = pattern.reference().to_pairs
        return _in_steps(pattern, given, to_pairs(scale) if "scale" in wanted else scale[..., None])

    gradients = pull_back(forward, varied, x)
    return gradients | ({"d_scale": scale_sums(gradients["d_scale"])} if "scale" in wanted else {})


def pull_back(forward: Callable[[Arrays], Outputs], varied: Arrays, x: Arrays) -> Arrays:
    """The gradients of `varied`, from the cotangents among a backward pass's operands `x`."""
    (output, logsumexp), pullback = jax.vjp(forward, varied)
    d_logsumexp = x["d_logsumexp"] if "d_logsumexp" in x else jnp.zeros_like(logsumexp)
    (gradients,) = pullback(
        (
            jnp.broadcast_to(x["d_output"], output.shape),
            jnp.broadcast_to(d_logsumexp, logsumexp.shape),
        )
    )
    return {f"d_{name}": gradient for name, gradient in gradients.items()}


def backward_workspace(platform: str, pattern: Pattern, x: Arrays) -> Buffers:
    shape = (*batch_shape(x), *x["query"].shape[-3:-1], 2)
    terms = jax.ShapeDtypeStruct(shape, x["scale"].dtype)
    if "position_bias" not in x:
        return {"row_terms": terms} | gather_workspace(platform, pattern, x)
    # Partial sums of the bias's gradient, in no more room than the query takes.
    *batch, queries, heads, _ = shape
    offsets, row_bytes = (
        x["position_bias"].shape[-1],
        x["query"].shape[-1] * x["query"].dtype.itemsize,
    )
    parts = max(queries * row_bytes // max(offsets * terms.dtype.itemsize, 8 * row_bytes), 1)
    sums = jax.ShapeDtypeStruct((math.prod(batch) * heads * parts * offsets,), terms.dtype)
    return {"row_terms": terms, "workspace": sums}


FORWARD = Operation("attention_forward", forward_results, _forward_definition, by_query_workspace)
BACKWARD = Operation(
    "attention_backward", backward_results, _backward_definition, backward_workspace, by_key=True
)
FORWARD.derive_jvp_from_definition()
BACKWARD.derive_jvp_from_definition()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    pattern: Pattern
    inputs: Arrays
    results: Arrays
    # Empty, with a length of 1 for each perturbed input. It cannot be a static field: JAX keeps
    # a trace for each choice of perturbed inputs, but the tree structure of only the latest.
    marks: jax.Array

    @property
    def perturbed(self) -> frozenset[str]:
        return frozenset(itertools.compress(sorted(self.inputs), self.marks.shape[1:]))


def perturbation_marks(inputs: dict[str, Any]) -> jax.Array:
    return jnp.zeros((0, *(int(inputs[name].perturbed) for name in sorted(inputs))), bool)


def input_cotangents(saved: Saved, gradients: Arrays) -> dict[str, jax.Array | None]:
    """From a backward kernel's results, which are for the whole batch."""
    if "d_scale" in gradients:
        # The excess is the rounding error in delta, which entered the share times the mean score.
        share, excess, mean_score = jnp.unstack(gradients["d_scale"], axis=-1)
        gradients = gradients | {"d_scale": (share - excess * mean_score).sum((-2, -1))}
    return {
        name: _sharding.sum_to(gradients[f"d_{name}"], jax.typeof(x))
        if name in saved.perturbed
        else None
        for name, x in saved.inputs.items()
    }


def with_vjp(
    forward: Operation, gradients_of: Callable[[Saved, Arrays], Arrays]
) -> Callable[[Pattern, Arrays], Outputs]:
    """Attention by `forward`. `gradients_of` takes the operands of its backward pass."""

    @jax.custom_vjp
    def fused(pattern: Pattern, inputs: Arrays) -> Outputs:
        results = forward(pattern, inputs)
        return results["output"], results["logsumexp"]

    def save(pattern: Any, inputs: Any) -> tuple[Outputs, Saved]:
        marks = perturbation_marks(inputs)
        pattern, inputs = custom_vjp_primal_tree_values((pattern, inputs))
        results = forward(pattern, inputs)
        outputs = results["output"], results["logsumexp"]
        # As bits, or `jax_debug_infs` would stop at an empty row's, among a `jit`'s residuals.
        bits = jax.lax.bitcast_convert_type(outputs[1], f"int{8 * outputs[1].dtype.itemsize}")
        return outputs, Saved(pattern, inputs, results | {"logsumexp": bits}, marks)

    def backward(saved: Saved, cotangents: Any) -> tuple[None, dict[str, Any]]:
        d_output, d_logsumexp = cotangents
        if isinstance(d_output, SymbolicZero):
            d_output = jnp.zeros_like(saved.results["output"])
        operands = saved.inputs | saved.results | {"d_output": d_output}
        operands["logsumexp"] = jax.lax.bitcast_convert_type(
            operands["logsumexp"], operands["scale"].dtype
        )
        if not isinstance(d_logsumexp, SymbolicZero):
            operands["d_logsumexp"] = d_logsumexp
        return None, input_cotangents(saved, gradients_of(saved, operands))

    fused.defvjp(save, backward, symbolic_zeros=True)
    return fused


def _gradients(saved: Saved, operands: Arrays) -> Arrays:
    wanted = saved.perturbed & {"scale", *_BIASES}
    return BACKWARD(saved.pattern.transposed(), operands, wanted=wanted)


_fused = with_vjp(FORWARD, _gradients)


def made_alike(pattern: Pattern, inputs: Arrays) -> tuple[Pattern, Arrays]:
    """Gives all their arrays equally many batch axes, and the same axes to vary over."""
    arrays = _sharding.vary_alike(with_equal_rank(inputs | pattern.arrays))
    pattern = dataclasses.replace(pattern, arrays={name: arrays[name] for name in pattern.arrays})
    return pattern, {name: arrays[name] for name in inputs}


@functools.partial(jax.jit, static_argnames="implementation")
def attention(pattern: Pattern, inputs: Arrays, implementation: str | None) -> Outputs:
    """Attention on checked inputs: `query`, `key`, `value`, `scale` and perhaps a bias."""
    pattern, inputs = made_alike(pattern, inputs)
    if implementation == "reference":
        results = pattern.plainly(_by_reference, inputs)
        output, logsumexp = results["output"], results["logsumexp"]
    elif implementation == "steps":
        scale = inputs["scale"][..., None, None, None]
        output, logsumexp = _in_steps(pattern, inputs, scale, may_fuse=True)
    else:
        output, logsumexp = _fused(pattern, with_aligned_rows(inputs, pattern.geometry.has_patches))
        output = output[..., : inputs["value"].shape[-1]]
    # The log-sum-exp does not depend on the values, which may have batch axes of their own.
    return output, jnp.broadcast_to(logsumexp, output.shape[:-1])

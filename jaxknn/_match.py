"""Attention at a match on checked arrays: the two primitives and their `custom_vjp`."""

import dataclasses
import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxknn import _sharding, _table, reference
from jaxknn._fused import Saved, input_cotangents, perturbation_marks, scale_sums
from jaxknn._geometry import Geometry, Pattern
from jaxknn._operands import Arrays, Buffers, batch_shape, with_aligned_rows, with_equal_rank
from jaxknn._primitive import Operation, Results

_ARRAYS = ("query", "key", "value", "centers")


@dataclasses.dataclass(frozen=True)
class MatchGeometry(reference.Match):
    returns_weights: bool
    query_line: int  # the width of the queries' grid, or 0: it only orders the work
    has_separate_queries = True

    def describe(self) -> str:
        return " ".join(map(str, (self.metric, *self.image, *self.radius, self.query_line)))

    def own_arrays(self, operands: Arrays) -> Arrays:
        return {}


def _match(pattern: Pattern) -> MatchGeometry:
    return cast(MatchGeometry, pattern.geometry)


def _by_reference(match: MatchGeometry, x: Arrays, row_scales: jax.Array) -> Arrays:
    output, weights = match.attention(**{name: x[name] for name in _ARRAYS}, scale=row_scales)
    # The weights do not depend on the values, which may have batch axes of their own.
    weights = jnp.broadcast_to(weights, (*output.shape[:-3], *weights.shape[-3:]))
    return {"output": output} | ({"pairs": weights} if match.returns_weights else {})


def _forward_results(pattern: Pattern, x: Arrays) -> Results:
    (queries, heads), dtype = x["query"].shape[-3:-1], x["query"].dtype
    results: Results = {"output": ((queries, heads, x["value"].shape[-1]), dtype)}
    if _match(pattern).returns_weights:
        results["pairs"] = (queries, math.prod(_match(pattern).size), heads), dtype
    return results


def _forward_definition(pattern: Pattern, x: Arrays) -> Arrays:
    return _by_reference(_match(pattern), x, x["scale"][..., None, None])


def _backward_results(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Results:
    """Gradients come for the whole batch, the scale's for each row, the value's with the key's."""
    names = _ARRAYS if "key" in wanted else ("query", "centers")
    results = {f"d_{name}": (x[name].shape[-3:], x[name].dtype) for name in names}
    if "scale" in wanted:
        results["d_scale"] = (*x["query"].shape[-3:-1], 3), x["scale"].dtype
    return results


def _backward_definition(pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    batch = batch_shape(x)
    varied = {name: jnp.broadcast_to(x[name], batch + x[name].shape[-3:]) for name in _ARRAYS}
    varied["scale"] = jnp.broadcast_to(x["scale"][..., None, None], varied["query"].shape[:-1])
    results, pullback = jax.vjp(lambda y: _by_reference(_match(pattern), y, y["scale"]), varied)
    cotangents = {name: jnp.zeros_like(y) + x.get(f"d_{name}", 0) for name, y in results.items()}
    gradients = {f"d_{name}": gradient for name, gradient in pullback(cotangents)[0].items()}
    return gradients | {"d_scale": scale_sums(gradients["d_scale"])}


def _backward_workspace(platform: str, pattern: Pattern, x: Arrays) -> Buffers:
    batch = batch_shape(x)
    rows = (*batch, *x["query"].shape[-3:-1])
    buffers = {
        "row_terms": jax.ShapeDtypeStruct((*rows, 8), x["scale"].dtype),
        "cells": jax.ShapeDtypeStruct(rows, jnp.int32),
    }
    if "d_key" not in x:
        return buffers
    cells = math.prod(x["key"].shape[-3:-1])
    for name in ("cell_offsets", "pair_offsets"):
        buffers[name] = jax.ShapeDtypeStruct((*batch, cells + 1), jnp.int32)
    for name in ("cell_order", "sorted_cells"):
        buffers[name] = jax.ShapeDtypeStruct(rows, jnp.int32)
    if platform == "cuda":
        # First for the sort, and then for the pieces of the keys that many queries see.
        like_query = math.prod(rows) * (x["query"].shape[-1] * x["query"].dtype.itemsize // 4)
        words = jax.core.max_dim(_table.sort_words(math.prod(rows)), like_query)
        buffers["workspace"] = jax.ShapeDtypeStruct((words,), jnp.int32)
    return buffers


_FORWARD = Operation("match_forward", _forward_results, _forward_definition)
_BACKWARD = Operation(
    "match_backward", _backward_results, _backward_definition, _backward_workspace
)
_FORWARD.derive_jvp_from_definition()
_BACKWARD.derive_jvp_from_definition()


@jax.custom_vjp
def _fused(pattern: Pattern, inputs: Arrays) -> Arrays:
    return _FORWARD(pattern, inputs)


def _fused_forward(pattern: Any, inputs: Any) -> tuple[Arrays, Saved]:
    marks = perturbation_marks(inputs)
    pattern, inputs = custom_vjp_primal_tree_values((pattern, inputs))
    return _FORWARD(pattern, inputs), Saved(pattern, inputs, {}, marks)


def _fused_backward(saved: Saved, cotangents: Any) -> tuple[None, dict[str, Any]]:
    given = {f"d_{k}": x for k, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    if "d_output" not in given:
        query, value = saved.inputs["query"], saved.inputs["value"]
        given["d_output"] = jnp.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
    wanted = saved.perturbed & {"scale", "key"}
    if "value" in saved.perturbed:
        wanted |= {"key"}  # one kernel gives both
    gradients = _BACKWARD(saved.pattern, saved.inputs | given, wanted=wanted)
    return None, input_cotangents(saved, gradients)


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnames=("match", "implementation"))
def attention(match: MatchGeometry, inputs: Arrays, implementation: str | None) -> Arrays:
    """`output`, and the weights as `pairs` if the geometry asks for them."""
    pattern = Pattern({}, cast(Geometry, match), implementation == "kernel")
    inputs = _sharding.vary_alike(with_equal_rank(inputs))
    if implementation == "reference":
        return pattern.plainly(_forward_definition, inputs)
    results = _fused(pattern, with_aligned_rows(inputs))
    return results | {"output": results["output"][..., : inputs["value"].shape[-1]]}

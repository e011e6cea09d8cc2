"""The three step primitives, differentiable in any mode and order.

They are the partial derivatives of one trilinear form, the sum of `pairs * (query . key)` over a
neighborhood: each computes one of the three arrays from the other two. So the transpose of each
is one of the others.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxknn._base.types import Arrays, without
from jaxknn._runtime import sharding, shared_keys
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.primitive import Call, Operation
from jaxknn._runtime.schema import KEY_HEADS

_SCORES = Operation(
    "scores",
    lambda pattern, x: {"pairs": pattern.reference().scores(x["query"], x["key"])},
)
_AGGREGATE = Operation(
    "aggregate",
    lambda pattern, x: {"query": pattern.reference().aggregate(x["pairs"], x["key"])},
)
_TO_KEYS = Operation(
    "aggregate_to_keys",
    lambda pattern, x, key_heads: {
        "key": pattern.reference().aggregate_to_keys(x["pairs"], x["query"], key_heads)
    },
)


def scores(pattern: Pattern, query: jax.Array, key: jax.Array) -> jax.Array:
    return _SCORES(pattern, {"query": query, "key": key})["pairs"]


def aggregate(pattern: Pattern, weights: jax.Array, value: jax.Array) -> jax.Array:
    """A weight of exactly 0 is an empty slot: its row is not read."""
    return _AGGREGATE(pattern, {"pairs": weights, "key": value})["query"]


def summed(pattern: Pattern, value: jax.Array) -> jax.Array:
    """`aggregate` with weights of 1, which take no memory."""
    return aggregate(pattern, jnp.ones((1, 1, value.shape[-2]), value.dtype), value)


def sum_to_keys(pattern: Pattern, rows: jax.Array) -> jax.Array:
    """The transpose of `summed`."""
    known = {"pairs": jnp.ones((1, 1, rows.shape[-2]), rows.dtype), "query": rows}
    return _TO_KEYS(pattern.transposed(), known, **{KEY_HEADS: rows.shape[-2]})["key"]


def plain_scores(pattern: Pattern, query: jax.Array, key: jax.Array) -> jax.Array:
    return pattern.plainly(_SCORES.definition, {"query": query, "key": key})["pairs"]


def plain_aggregate(pattern: Pattern, weights: jax.Array, value: jax.Array) -> jax.Array:
    return pattern.plainly(_AGGREGATE.definition, {"pairs": weights, "key": value})["query"]


def _solve(pattern: Pattern, name: str, known: Arrays, like: Any) -> jax.Array:
    if name == "pairs":
        return scores(pattern, known["query"], known["key"])
    if name == "query":
        return aggregate(pattern, known["pairs"], known["key"])
    options = {
        KEY_HEADS: like.shape[-2],
        "summed": shared_keys.axes_of(known | pattern.arrays, like),
    }
    return _TO_KEYS(pattern.transposed(), known, **options)["key"]


def _is_grouped(x: Arrays) -> bool:
    return x["key"].shape[-2] != (x["query"].shape[-2] if "query" in x else x["pairs"].shape[-1])


def _define_derivatives(operation: Operation, result: str) -> None:
    primitive = operation.primitive

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
        given = call.named(primals)
        varied = {k: x for k, x in call.named(tangents).items() if not isinstance(x, ad.Zero)}
        terms = []
        for name, tangent in varied.items():
            operands = given | {name: tangent}
            if name == "key" and _is_grouped(given):
                # Nothing else tells the partitioner how to shard the gradient of grouped keys.
                operands["key_sample"] = jax.lax.stop_gradient(given["key"])[..., :1, :, :1]
            terms.append(operation.bind(dataclasses.replace(call, names=tuple(operands)), operands))
        total = functools.reduce(operator.add, (term[result] for term in terms))
        return primitive.bind(*primals, call=call), [total]

    def transpose(cotangents: Sequence[Any], *values: Any, call: Call) -> list[Any]:
        operands = call.named(values)
        (name,) = (name for name, x in operands.items() if ad.is_undefined_primal(x))
        like = operands.pop(name).aval
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(values)
        pattern = call.pattern(operands)
        known = without(operands, *pattern.arrays)
        given = {result: cotangents[0]}
        avals = [like if ad.is_undefined_primal(x) else jax.typeof(x) for x in values]
        if plan := operation.explicit_plan(call, avals):
            given = plan.reshard(given)  # with no mesh in context, it may come unsharded
        solved = _solve(pattern, name, known | given, like)
        return [sharding.sum_to(solved, like) if k == name else None for k in call.names]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose


_define_derivatives(_SCORES, "pairs")
_define_derivatives(_AGGREGATE, "query")
_define_derivatives(_TO_KEYS, "key")

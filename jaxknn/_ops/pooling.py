"""Pools over any neighborhood, differentiable in any mode and order.

A maximum keeps the slot that each of its numbers came from. Given those, it is linear: `pick`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxknn._base.types import Arrays, real_dtype
from jaxknn._ops import bilinear
from jaxknn._runtime import sharding, shared_keys
from jaxknn._runtime.geometry import Pattern
from jaxknn._runtime.primitive import Call, Operation
from jaxknn.reference import pooling


def _rows(pattern: Pattern, x: Arrays) -> jax.Array:
    return pattern.reference().from_keys(x["key"], x["key"].shape[-2])


def _pick_definition(pattern: Pattern, x: Arrays) -> Arrays:
    neighbors = pattern.reference()
    return {
        "query": neighbors.to_queries(pooling.picked(neighbors, x["winners"], _rows(pattern, x)))
    }


def _pick_to_keys_definition(pattern: Pattern, x: Arrays) -> Arrays:
    neighbors = pattern.reference()
    terms = pooling.picked(neighbors, x["winners"], neighbors.from_queries(x["query"]))
    return {"key": neighbors.to_keys(terms, terms.shape[-2])}


def _pool_definition(sign: int, pattern: Pattern, x: Arrays, wanted: frozenset[str]) -> Arrays:
    found = {"winners": pooling.winners(pattern.reference(), sign * _rows(pattern, x))}
    return found | _pick_definition(pattern, x | found)


_PICK = Operation("pick", _pick_definition)
_PICK_TO_KEYS = Operation("pick_to_keys", _pick_to_keys_definition)
_POOLS = {
    name: Operation(f"pool_{name}", functools.partial(_pool_definition, sign))
    for name, sign in pooling.SIGNS.items()
}


def _pool_jvp(
    pool: Operation, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call
) -> Any:
    given = call.named(primals)
    pattern = call.pattern(given)
    found = pool(pattern, {"key": given["key"]}, wanted=frozenset({"winners"}))
    tangent = _PICK(pattern, {"key": call.named(tangents)["key"], "winners": found["winners"]})
    if not dict(call.options)["wanted"]:
        return [found["query"]], [tangent["query"]]
    return list(found.values()), [
        tangent["query"],
        ad.Zero(jax.typeof(found["winners"]).to_tangent_aval()),
    ]


def _define_derivatives(operation: Operation, operand: str, result: str) -> None:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
        tangent = operation.bind(
            call, call.named(primals) | {operand: call.named(tangents)[operand]}
        )
        return operation.primitive.bind(*primals, call=call), [tangent[result]]

    def transpose(cotangents: Sequence[Any], *values: Any, call: Call) -> list[Any]:
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(values)
        operands = call.named(values)
        like, pattern = operands.pop(operand).aval, call.pattern(operands)
        known = {result: cotangents[0], "winners": operands["winners"]}
        if operand == "query":
            found = _PICK(pattern, known)
        else:
            summed = shared_keys.axes_of(known | pattern.arrays, like)
            found = _PICK_TO_KEYS(pattern.transposed(), known, summed=summed)
        return [sharding.sum_to(found[k], like) if k == operand else None for k in call.names]

    ad.primitive_jvps[operation.primitive] = jvp
    ad.primitive_transposes[operation.primitive] = transpose


_define_derivatives(_PICK, "key", "query")
_define_derivatives(_PICK_TO_KEYS, "query", "key")
for _pool in _POOLS.values():
    ad.primitive_jvps[_pool.primitive] = functools.partial(_pool_jvp, _pool)


def pool(pattern: Pattern, value: jax.Array, reduce: str) -> jax.Array:
    if reduce in _POOLS:
        return _POOLS[reduce](pattern, {"key": value}, wanted=frozenset())["query"]
    if reduce == "sum":
        return bilinear.summed(pattern, value)
    # A sum in 16 bits could overflow where the mean does not.
    real = real_dtype(value.dtype)
    ones = jnp.ones((*[1] * (value.ndim - 3), value.shape[-3], 1, 1), real)
    counts = jnp.maximum(bilinear.summed(pattern, ones), 1)
    return (bilinear.summed(pattern, value.astype(real)) / counts).astype(value.dtype)


def plain_pool(pattern: Pattern, value: jax.Array, reduce: str) -> jax.Array:
    def reduced(pattern: Pattern, x: Arrays) -> Arrays:
        return {"query": pooling.reduced(pattern.reference(), _rows(pattern, x), reduce)}

    return pattern.plainly(reduced, {"key": value})["query"].astype(value.dtype)

"""Attention at a match on checked arrays: the two primitives and their `custom_vjp`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn import reference
from jaxknn._base.types import Arrays
from jaxknn._ops import vjp
from jaxknn._runtime import shared_keys
from jaxknn._runtime.geometry import Geometry, Join, Pattern
from jaxknn._runtime.primitive import Operation
from jaxknn._runtime.schema import batch_shape

_ARRAYS = ("query", "key", "value", "centers")


@dataclasses.dataclass(frozen=True)
class MatchGeometry(reference.Match, Geometry):
    returns_weights: bool
    query_line: int  # the width of the queries' grid, or 0: it only orders the work
    has_separate_queries = True

    def describe(self) -> str:
        return " ".join(map(str, (self.metric, *self.image, *self.radius, self.query_line)))

    def lengths(self, operands: Arrays) -> dict[str, Any]:
        return {"slots": math.prod(self.size)}

    def joined(self, arrays: Arrays, count: Any, join: Join) -> tuple[Geometry, Arrays]:
        return self, {}


def _by_reference(match: MatchGeometry, x: Arrays, row_scales: jax.Array) -> Arrays:
    output, weights = match.attention(**{name: x[name] for name in _ARRAYS}, scale=row_scales)
    # The weights do not depend on the values, which may have batch axes of their own.
    weights = jnp.broadcast_to(weights, (*output.shape[:-3], *weights.shape[-3:]))
    return {"output": output} | ({"weights": weights} if match.returns_weights else {})


def _forward_definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    return _by_reference(pattern.geometry, x, x["scale"][..., None, None])


def _backward_definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    batch = batch_shape(x)
    varied = {name: jnp.broadcast_to(x[name], batch + x[name].shape[-3:]) for name in _ARRAYS}
    varied["scale"] = jnp.broadcast_to(x["scale"][..., None, None], varied["query"].shape[:-1])
    return vjp.pull_back(lambda y: _by_reference(pattern.geometry, y, y["scale"]), varied, x)


_FORWARD = Operation("match_forward", _forward_definition)
_BACKWARD = Operation("match_backward", _backward_definition)
_FORWARD.derive_jvp_from_definition()
_BACKWARD.derive_jvp_from_definition()


def _forward(pattern: Pattern, x: Arrays) -> Arrays:
    return _FORWARD(pattern, x, wanted=frozenset(["weights"] * pattern.geometry.returns_weights))


def _backward(pattern: Pattern, x: Arrays, perturbed: frozenset[str]) -> Arrays:
    summed = shared_keys.axes_of(x, x["key"], x["value"])
    gradients = _BACKWARD(
        pattern, x, wanted=vjp.wanted_gradients(perturbed, "scale", "query"), summed=summed
    )
    return vjp.input_cotangents(gradients, x, perturbed)


_fused = vjp.Fused(_forward, _backward, saves_results=False)


@functools.partial(jax.jit, static_argnames=("match", "implementation"))
def attention(match: MatchGeometry, inputs: Arrays, implementation: str | None) -> Arrays:
    """`output`, and `weights` if the geometry asks for them."""
    pattern, inputs = vjp.made_alike(Pattern({}, match, implementation == "kernel"), inputs)
    if implementation == "reference":
        return pattern.plainly(_forward_definition, inputs)
    return _fused(pattern, inputs)

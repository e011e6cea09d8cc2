"""The derivatives of a search's distances, from the pairs that it found."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays
from jaxknn._runtime import sharding
from jaxknn._runtime.schema import with_equal_rank
from jaxknn.reference import search as reference

_VARIED = "points", "queries", "box"


def _counts(x: Arrays) -> jax.Array:
    return (x["neighbors"] >= 0) & (x["distances"] < jnp.inf)


def _ends(x: Arrays) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Each pair's query and point, and the box. Empty slots get harmless, constant ones."""
    places, counts = jnp.maximum(x["neighbors"], 0)[..., None], _counts(x)[..., None]
    others = jnp.take_along_axis(x["points"][..., None, :, :], places, -2)
    own = x.get("queries", x["points"])[..., None, :]
    box = x["box"][..., None, None, :] if "box" in x else None
    return jnp.where(counts, own, 1), jnp.where(counts, others, 1), box


def _exact_vectors(x: Arrays) -> Arrays:
    own, others, box = _ends(x)
    vectors, turns = reference.nearest_image(own - others, box)
    dtype = x["distances"].dtype
    return {"vectors": vectors.astype(dtype), "images": turns.astype(dtype)}


def _recompute(metric: str, x: Arrays) -> Arrays:
    own, others, box = _ends(x)
    if "vectors" in x:  # then the others are displacements
        moved = own - others - (0 if box is None else x["images"] * box)
        lengths = reference.length(x["vectors"] + moved)
    else:
        lengths = reference.distance(own, others, box, metric)
    return {"distances": jnp.where(_counts(x), lengths, 0)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives(metric: str, found: Arrays, varied: Arrays) -> jax.Array:
    return found["distances"]


@_with_derivatives.defjvp
def _jvp(metric: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    found, varied = primals

    def recompute(varied: Arrays) -> jax.Array:
        function = functools.partial(_recompute, metric)
        return sharding.automatic(function, found | varied, "queries" in varied)["distances"]

    return _with_derivatives(metric, *primals), jax.jvp(recompute, (varied,), (tangents[1],))[1]


def differentiable(found: Arrays, searched: Arrays, given: Arrays, metric: str) -> jax.Array:
    """The distances, as a function of the caller's float arrays, which are `given` in their dtype.

    What was `searched` may be float64 with x64 off, where JAX cannot transpose. So those pairs'
    vectors are formed exactly and rounded, and only displacements from there have tangents.
    """
    found = {name: found[name] for name in ("distances", "neighbors")}
    dtype = found["distances"].dtype
    searched = {name: searched[name] for name in _VARIED if name in searched}
    if not given or searched["points"].shape[-2] == 0:
        return found["distances"]
    if metric != "euclidean" or searched["points"].dtype == dtype:
        varied = {name: x.astype(dtype) for name, x in searched.items()} | given
    else:
        found |= sharding.automatic(_exact_vectors, found | searched, "queries" in searched)
        varied = {name: jnp.zeros_like(x, dtype) for name, x in searched.items()}
        for name, x in given.items():
            finite = jnp.where(jnp.isfinite(x), x, 0)  # an open axis's box is not
            varied[name] = finite - jax.lax.stop_gradient(finite)
    arrays = sharding.vary_alike(with_equal_rank(found | varied))
    return _with_derivatives(metric, {k: arrays[k] for k in found}, {k: arrays[k] for k in varied})

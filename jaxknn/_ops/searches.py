"""The search operations on checked arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base import checks
from jaxknn._base.types import Arrays
from jaxknn._ops import distances
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Geometry, Pattern
from jaxknn._runtime.primitive import Operation
from jaxknn._runtime.schema import batch_shape, with_equal_rank
from jaxknn.reference import search as reference

MAX_POINTS = 2**30  # in the whole batch
# "tree", "brute_force" or "filter", for tests. The kernels choose by default.
forced_method = jax.make_user_context("")


def within_limits(x: dict[str, Any]) -> None:
    """`vmap` adds batch axes later, so the operations ask again."""
    for name in sorted(x.keys() & {"points", "queries"}):
        checks.within_limit(
            f"The number of {name} in {x[name].shape}", x[name].shape[-2], MAX_POINTS
        )
    own = batch_shape({name: x[name] for name in x.keys() & {"points", "segment_ids", "box"}})
    # Either the whole batch shares one cloud, or each entry gets its own.
    shape = own if math.prod(own) == 1 and "cells" not in x else batch_shape(x)
    count = math.prod(shape) * x["points"].shape[-2]
    checks.within_limit(f"The number of points in the batch {shape}", count, MAX_POINTS)


@dataclasses.dataclass(frozen=True)
class Options(Geometry):
    width: int
    metric: str = "euclidean"
    exclude_self: bool = False
    narrow: bool = False  # whether images count and rank by distances in float32
    method: str = dataclasses.field(default_factory=lambda: forced_method.value)
    has_separate_queries = True

    def describe(self) -> str:
        return " ".join(
            [self.method, self.metric, *(k for k in ("exclude_self", "narrow") if getattr(self, k))]
        )

    def lengths(self, operands: Arrays) -> dict[str, Any]:
        within_limits(operands)
        queries = operands.get("queries", operands["points"]).shape[-2]
        return {"queries": queries, "slots": self.width, "samples": self.width}


def each_cloud(function: Callable[[Arrays], Arrays], x: Arrays) -> Arrays:
    """Maps a function of one cloud over the batch axes, which broadcast."""
    batch = batch_shape(x)
    for _ in batch:
        function = jax.vmap(function)
    return function({k: jnp.broadcast_to(v, batch + v.shape[len(batch) :]) for k, v in x.items()})


def _neighbors_definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    given = pattern.geometry
    return each_cloud(
        lambda x: reference.neighbors(x, given.width, given.metric, given.exclude_self), x
    )


def _sample_definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    return each_cloud(lambda x: {"samples": reference.sample(x, pattern.geometry.width)}, x)


def _order_definition(pattern: Pattern, x: Arrays, **_: Any) -> Arrays:
    return each_cloud(lambda x: {"order": reference.order(x)}, x)


_NEIGHBORS = Operation("neighbors", _neighbors_definition)
_SAMPLE = Operation("sample", _sample_definition)
_ORDER = Operation("order", _order_definition)


def run(operation: Operation, x: Arrays, options: Options, implementation: str | None) -> Arrays:
    pattern = Pattern({}, options, implementation == "kernel")
    x = sharding.vary_alike(with_equal_rank(x))
    if implementation == "reference":
        return pattern.plainly(operation.definition, x)
    return operation(
        pattern, x, wanted=frozenset(["counts", "shifts", "vectors"] * ("radius" in x))
    )


def _before_rounding(radius: jax.Array, dtype: Any) -> jax.Array:
    """The largest distance that is within the radius once both are rounded to `dtype`."""
    if radius.dtype == dtype:
        return radius
    rounded = radius.astype(dtype)
    above = jnp.nextafter(rounded, jnp.asarray(jnp.inf, dtype))
    middle = (rounded.astype(radius.dtype) + above.astype(radius.dtype)) / 2
    # A tie rounds to the even one.
    is_odd = jax.lax.bitcast_convert_type(rounded, jnp.int32) & 1 == 1
    limit = jnp.where(is_odd, jnp.nextafter(middle, jnp.zeros_like(middle)), middle)
    return jnp.where((rounded > 0) & (above < jnp.inf), limit, radius)


def _flag_lost_images(x: Arrays, found: Arrays) -> Arrays:
    """Only a point's nearest image is found, so a radius above half the box must show."""
    ids = x.get("query_segment_ids" if "queries" in x else "segment_ids")
    is_valid = jnp.isfinite(x.get("queries", x["points"])).all(-1)
    shortest = x["box"].min(-1)
    is_lost = is_valid & ((x["radius"] > shortest / 2) & (shortest > 0))[..., None]
    is_lost &= True if ids is None else ids >= 0
    spoiled = is_lost[..., None] & (found["neighbors"] >= 0)
    return found | {
        "counts": jnp.where(is_lost, jnp.iinfo(jnp.int32).max, found["counts"]),
        # A product, so that gradients show it too.
        "distances": found["distances"] * jnp.where(spoiled, jnp.nan, 1),
    }


@functools.partial(jax.jit, static_argnums=range(2, 8))
def neighbors(
    x: Arrays,
    varied: Arrays,
    k: int,
    metric: str,
    exclude_self: bool,
    causal: bool,
    dtype: Any,
    implementation: str | None,
) -> Arrays:
    """`x` has no tangents. `varied` are the arguments that may, in `dtype`."""
    if causal:  # an operand, so that devices can share the queries out
        count, queries = x["points"].shape[-2], x.get("queries", x["points"]).shape[-2]
        x = x | {"last_points": jnp.arange(queries, dtype=jnp.int32) + jnp.int32(count - queries)}
    x = sharding.vary_alike(with_equal_rank(x))
    reach = {"radius": _before_rounding(x["radius"], dtype)} if "radius" in x else {}
    found = run(_NEIGHBORS, x | reach, Options(k, metric, exclude_self), implementation)
    found["distances"] = found["distances"].astype(dtype)
    found["distances"] = distances.differentiable(found, x, varied, metric)
    return _flag_lost_images(x, found) if "radius" in x and "box" in x else found


def _sample_runs(x: Arrays) -> Arrays:
    """The kernels take each cloud's samples in one run."""
    ids = x["sample_segment_ids"]
    order = jnp.argsort(ids, stable=True)
    ids, places = ids[order], jnp.arange(len(ids) + 1, dtype=jnp.int32)
    starts = jnp.concatenate([jnp.ones(1, bool), ids[1:] != ids[:-1], jnp.ones(1, bool)])
    return {
        "sample_segment_ids": ids,
        "run_starts": jnp.sort(jnp.where(starts, places, len(ids))),
        "sample_places": jnp.argsort(order),
    }


def _unsorted(x: Arrays) -> Arrays:
    return {"samples": jnp.take_along_axis(x["samples"], x["sample_places"], -1)}


@functools.partial(jax.jit, static_argnums=(1, 2))
def sample(x: Arrays, count: int, implementation: str | None) -> jax.Array:
    if "sample_segment_ids" not in x or implementation == "reference" or count == 0:
        return run(_SAMPLE, x, Options(count), implementation)["samples"]
    ids = {"sample_segment_ids": with_equal_rank(x)["sample_segment_ids"]}
    runs = sharding.automatic(functools.partial(each_cloud, _sample_runs), ids, False)
    places = {"sample_places": runs.pop("sample_places")}
    found = run(_SAMPLE, x | runs, Options(count), implementation)
    return sharding.automatic(_unsorted, found | places, False)["samples"]


@functools.partial(jax.jit, static_argnums=1)
def order(x: Arrays, implementation: str | None) -> jax.Array:
    return run(_ORDER, x, Options(0), implementation)["order"]

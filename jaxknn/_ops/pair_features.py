"""What pair keys, pair values and an additive score add to attention's steps.

No array of pairs x dim is formed. A pair's own row is gathered like a key, and with a projection,
`q . (a W) = (W q) . a` and `sum of p (a W) = (sum of p a) W`.
"""

import math

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays
from jaxknn._ops import bilinear, chunks
from jaxknn._ops.accumulators import ROWS, SHARED, Role
from jaxknn._ops.pair_functions import KEYS, Rows
from jaxknn._runtime import sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn.reference.table import own_rows, pair_rows

ARRAYS = "pair_key", "pair_value", "pair_both"
TERMS = *ARRAYS, "vector"


def needs_steps(x: Arrays) -> str | None:
    """Why the fused kernels do not take these inputs, or None."""
    if "key_kernel" in x or "value_kernel" in x:
        return "no fused kernel takes a Projected"
    heads = {x[name].shape[-2] for name in TERMS if name in x}
    if heads and heads | {x["key"].shape[-2]} != {x["query"].shape[-2]}:
        return "the fused kernels take pair features or an additive score only with no shared heads"
    return None


def _as_keys(pattern: Pattern, rows: jax.Array) -> jax.Array:
    return sharding.reshape(rows, -4, -2, (math.prod(pattern.pair_shape()),))


def _projected(subscripts: str, rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Rows of `[..., queries, heads, columns]` through a kernel of `[..., f, key_heads, dim]`."""

    def project(x: Arrays) -> Arrays:
        each = jnp.repeat(x["key_kernel"], rows.shape[-2] // kernel.shape[-2], -2)
        found = jnp.einsum(subscripts, x["query"].astype(each.dtype), each, precision="highest")
        return {"query": found}

    return sharding.automatic(project, {"query": rows, "key_kernel": kernel}, True)["query"]


def _additive_scores(pattern: Pattern, x: Arrays) -> jax.Array:
    rows, (heads, dim) = Rows.of(pattern), x["query"].shape[-2:]
    operands: dict[str, tuple[Role, jax.Array]] = {
        "query": (rows.query_role, x["query"]),
        "key": (KEYS, x["key"]),
    }
    operands |= {k: (SHARED, x[k]) for k in ("vector", "key_kernel") if k in x}
    operands |= {
        k: (ROWS, rows.from_pairs(x[k]))
        for k in ("pair_key", "pair_both", "key_features")
        if k in x
    }
    if "bias" in x:
        shape = *x["bias"].shape[:-3], *pattern.pair_shape(), x["bias"].shape[-1]
        operands["shown"] = ROWS, rows.from_pairs(jnp.broadcast_to(x["bias"] != -jnp.inf, shape))

    def scores(_: jax.Array, keys: jax.Array, *parts: jax.Array) -> list[jax.Array]:
        y = dict(zip(operands, parts, strict=True))
        real, seen = y["vector"].dtype, (keys >= 0)[..., None, None]
        seen &= y["shown"][..., None] if "shown" in y else True
        query, key = y["query"].astype(real)[:, None], y["key"].astype(real)
        key = jnp.where(seen, jnp.repeat(key, heads // key.shape[-2], -2), 0)
        key += pair_rows("key", y, seen, heads)
        return [pattern.hooks.scores(jnp.where(seen, query, 0), key, y["vector"])]

    result = ROWS, (*rows.keys.shape[-2:], heads), x["vector"].dtype
    (found,) = rows.run(
        scores, list(operands.values()), [result], 32 * chunks.known_size([heads, dim])
    )
    return found.reshape(*found.shape[:-3], *pattern.pair_shape(), heads)


def scores(pattern: Pattern, x: Arrays) -> jax.Array:
    if "vector" in x:
        return _additive_scores(pattern, x)
    found = bilinear.scores(pattern, x["query"], x["key"])
    if "key_kernel" in x:
        query = _projected("...qhd,...fhd->...qhf", x["query"], x["key_kernel"])
        rows = x["key_features"][..., None, :]
    elif (own := own_rows("key", x)) is not None:
        query, rows = x["query"], own
    else:
        return found
    return found + bilinear.scores(pattern.with_pairs_as_keys(), query, _as_keys(pattern, rows))


def aggregate(pattern: Pattern, weights: jax.Array, x: Arrays) -> jax.Array:
    found = bilinear.aggregate(pattern, weights, x["value"])
    rows = x["value_features"][..., None, :] if "value_kernel" in x else own_rows("value", x)
    if rows is None:
        return found
    own = bilinear.aggregate(pattern.with_pairs_as_keys(), weights, _as_keys(pattern, rows))
    if "value_kernel" in x:
        own = _projected("...qhf,...fhd->...qhd", own, x["value_kernel"])
    return (found + own).astype(found.dtype)

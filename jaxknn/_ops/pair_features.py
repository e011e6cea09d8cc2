"""What pair keys, pair values and an additive score add to attention's steps.

No array of pairs x dim is formed. A pair's own row is gathered like a key, and a projection's
features are further columns: see csrc/common/feature_columns.h.
"""

import math

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays, without
from jaxknn._ops import bilinear, chunks
from jaxknn._ops.accumulators import ROWS, SHARED, Role
from jaxknn._ops.pair_functions import KEYS, Rows
from jaxknn._runtime import schema, sharding
from jaxknn._runtime.geometry import Pattern
from jaxknn.reference.table import own_rows, pair_rows

ARRAYS = "pair_key", "pair_value", "pair_both"
TERMS = *ARRAYS, "vector"
FEATURES = "key_features", "value_features"
_MOST_FEATURES, _MOST_DIM = 64, 128


def _exceeds(x: Arrays, names: tuple[str, ...], most: int) -> bool:
    lengths = (x[name].shape[-1] for name in names if name in x)
    return any(jax.export.is_symbolic_dim(n) or n > most for n in lengths)


def needs_steps(x: Arrays) -> str | None:
    """Why the fused kernels do not take these inputs, or None."""
    if not x.keys().isdisjoint(FEATURES):
        if not x.keys().isdisjoint(TERMS):
            return "the fused kernels take no Projected beside a pair array or an additive score"
        if _exceeds(x, FEATURES, _MOST_FEATURES) or _exceeds(x, ("key", "value"), _MOST_DIM):
            return "the fused kernels take a Projected of up to 64 features, and dim up to 128"
        if x["query"].dtype == jnp.float64:
            return "the fused kernels take no Projected in float64"
    heads = {x[name].shape[-2] for name in TERMS if name in x}
    if heads and heads | {x["key"].shape[-2]} != {x["query"].shape[-2]}:
        return "the fused kernels take pair features or an additive score only with no shared heads"
    return None


def _as_keys(pattern: Pattern, rows: jax.Array) -> jax.Array:
    return sharding.reshape(rows, -4, -2, (math.prod(pattern.pair_shape()),))


def _product(subscripts: str, result: str, x: Arrays, *names: str) -> jax.Array:
    """Of some rows and a kernel, which are named as in the schema."""

    def multiply(x: Arrays) -> Arrays:
        rows, kernel = (x[name] for name in names)
        found = jnp.einsum(subscripts, rows.astype(kernel.dtype), kernel, precision="highest")
        return {result: found}

    return sharding.automatic(multiply, {name: x[name] for name in names}, True)[result]


def with_head_kernels(x: Arrays) -> Arrays:
    """Gives each kernel that can be applied to the query or the output one part for each head."""
    names = {"value_kernel": "output_kernel"}
    names |= {} if "vector" in x else {"key_kernel": "query_kernel"}
    if not (given := {name: x[name] for name in names if name in x}):
        return x

    def repeat(x: Arrays) -> Arrays:
        heads, dtype = x["query"].shape[-2], schema.column_dtype(x["query"].dtype)
        return {names[k]: x[k].repeat(heads // x[k].shape[-2], -2).astype(dtype) for k in given}

    return without(x, *given) | sharding.automatic(repeat, {"query": x["query"]} | given, True)


def columns(x: Arrays, rows: str, kernel: str) -> Arrays:
    """The further columns of `rows`, or nothing if that kernel is absent."""
    name = f"{rows}_columns"
    return {name: _product("...qhd,...fhd->...hqf", name, x, rows, kernel)} if kernel in x else {}


def kernel_gradient(x: Arrays, rows: str, kernel: str, sums: jax.Array) -> jax.Array:
    """That of the sum of `columns` times `sums`."""
    found, pullback = jax.vjp(lambda y: columns(x | {kernel: y}, rows, kernel), x[kernel])
    return pullback({k: sharding.sum_to(sums, jax.typeof(y)) for k, y in found.items()})[0]


def completed(found: Arrays, x: Arrays, rows: str, kernel: str) -> Arrays:
    """Adds the product of a result's further columns with a kernel to it, if there is one."""
    if kernel not in x:
        return found
    more = _product("...hqf,...fhd->...qhd", rows, x | found, f"{rows}_columns", kernel)
    return found | {rows: (found[rows] + more).astype(found[rows].dtype)}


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
    pair_bytes = 32 * chunks.known_size([heads, dim])
    # Small chunks on any platform, or a modest graph would form its pairs x dim in one.
    (found,) = rows.run(scores, list(operands.values()), [result], pair_bytes, budget=2**26)
    return found.reshape(*found.shape[:-3], *pattern.pair_shape(), heads)


def scores(pattern: Pattern, x: Arrays) -> jax.Array:
    if "vector" in x:
        return _additive_scores(pattern, x)
    found = bilinear.scores(pattern, x["query"], x["key"])
    if "query_columns" in x:
        rows = x["key_features"][..., None, :]
        query = x["query_columns"].swapaxes(-3, -2).astype(rows.dtype)
    elif (own := own_rows("key", x)) is not None:
        query, rows = x["query"], own
    else:
        return found
    return found + bilinear.scores(pattern.with_pairs_as_keys(), query, _as_keys(pattern, rows))


def aggregate(pattern: Pattern, weights: jax.Array, x: Arrays) -> Arrays:
    """The `output`, and any `output_columns`. It includes those if it is given their kernel."""
    output = bilinear.aggregate(pattern, weights, x["value"])
    rows = x["value_features"][..., None, :] if "value_features" in x else own_rows("value", x)
    if rows is None:
        return {"output": output}
    own = bilinear.aggregate(pattern.with_pairs_as_keys(), weights, _as_keys(pattern, rows))
    if "value_features" not in x:
        return {"output": (output + own).astype(output.dtype)}
    sums = own.swapaxes(-3, -2).astype(schema.column_dtype(output.dtype))
    return completed({"output": output, "output_columns": sums}, x, "output", "output_kernel")

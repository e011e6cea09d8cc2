"""`scores` and `aggregate` on a table or a window, for the sweep."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks.case import Take, Workload, features, normal, with_each_scatter

_Inputs = dict[str, jax.Array]


def _plain_scores(query: jax.Array, keys: jax.Array) -> jax.Array:
    return (query[..., None, :, :].astype("f") * keys).sum(-1)


def _plain_aggregate(weights: jax.Array, values: jax.Array) -> jax.Array:
    return (weights[..., None] * values).sum(-3).astype(values.dtype)


def step_workload(
    step: str, indices: np.ndarray, heads: int, dim: int, dtype: str, window: jaxknn.Window | None
) -> Workload:
    """`indices` is `[*tokens, slots]`. The kernels get `window` in its place, if there is one."""
    x = features((*indices.shape[:-1], heads, dim), dtype)
    kernel: Callable[..., jax.Array]
    form: Callable[..., jax.Array]
    if step == "scores":
        inputs, kernel, form = {"query": x["query"], "key": x["key"]}, jaxknn.scores, _plain_scores
    else:
        inputs = {"weights": normal(3, (*indices.shape, heads), "float32"), "value": x["value"]}
        kernel, form = jaxknn.aggregate, _plain_aggregate

    def ours(x: _Inputs, indices: jax.Array) -> jax.Array:
        own, others = (x[name] for name in inputs)
        return kernel(own, others, window or indices)

    def plain(take: Take, x: _Inputs, indices: jax.Array) -> jax.Array:
        own, others = (x[name] for name in inputs)
        return form(own, take(others.reshape(-1, heads, dim), indices))

    forms = with_each_scatter({"sums": plain}, dtype)
    pairs = indices.size * heads
    return Workload(
        inputs, jnp.asarray(indices), ours, forms, (ours, forms["sums"]), pairs, fused=False
    )

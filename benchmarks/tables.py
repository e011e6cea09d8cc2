"""`knn_attention`. The backward pass includes sorting the plain index array by key."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn
from benchmarks import points
from benchmarks.case import Case, Take, Workload, features, with_each_scatter


def _by_einsum(take: Take, x: dict[str, jax.Array], indices: jax.Array) -> jax.Array:
    logits = jnp.einsum(
        "nhd,nkhd->nkh", x["query"], take(x["key"], indices), preferred_element_type="f"
    )
    weights = jax.nn.softmax(logits * x["query"].shape[-1] ** -0.5, 1)
    return jnp.einsum("nkh,nkhd->nhd", weights.astype(x["value"].dtype), take(x["value"], indices))


def _by_sums(take: Take, x: dict[str, jax.Array], indices: jax.Array) -> jax.Array:
    logits = (x["query"][:, None].astype("f") * take(x["key"], indices)).sum(-1)
    weights = jax.nn.softmax(logits * x["query"].shape[-1] ** -0.5, 1)
    return (weights[..., None] * take(x["value"], indices)).sum(1).astype(x["value"].dtype)


def table_workload(indices: np.ndarray, heads: int, dim: int, dtype: str) -> Workload:
    rows = np.unique(np.linspace(0, indices.shape[-2] - 1, 512).astype(int))

    def ours(x: dict[str, jax.Array], indices: jax.Array) -> jax.Array:
        return jaxknn.knn_attention(x["query"], x["key"], x["value"], indices)

    def reference(x: dict[str, jax.Array], indices: jax.Array) -> jax.Array:
        query, table = x["query"][..., rows, :, :], indices[..., rows, :]
        return jaxknn.knn_attention(query, x["key"], x["value"], table, implementation="reference")

    plain = with_each_scatter({"einsum": _by_einsum, "sums": _by_sums}, dtype)
    return Workload(
        features((*indices.shape[:-1], heads, dim), dtype),
        jnp.asarray(indices),
        ours,
        {name: jax.vmap(form) if indices.ndim > 2 else form for name, form in plain.items()},
        (lambda *x: ours(*x)[..., rows, :, :], reference),
        pairs=indices.size * heads,
        stored_slots=indices.size,
    )


def _case(
    name: str,
    cloud: str,
    make: Callable[[], np.ndarray],
    k: int,
    heads: int,
    dim: int,
    dtype: str,
    peer: str = "",
) -> Case:
    def build(small: bool) -> Workload:
        found = make()
        if small:  # to about 2^25 gathered numbers
            found = found[: 2**25 // (k * heads * dim * found[0].size // 3)]
        return table_workload(points.nearest(found, k), heads, dim, "float32" if small else dtype)

    return Case(name, f"{cloud}, {k} neighbors, {heads}x{dim} {dtype}", build, peer)


def _sorted_uniform(count: int) -> Callable[[], np.ndarray]:
    return lambda: points.in_morton_order(points.uniform(count, 3))


# fmt: off
CASES = [
    _case("K1", "motorcycle", points.scan, 16, 1, 64, "float32", "fused_knn_attn 1.71 / 3.96"),
    _case("K2", "motorcycle, shuffled", lambda: points.shuffled(points.scan()), 16, 1, 64,
          "float32", "fused_knn_attn 1.97 / 5.25"),
    _case("K3", "1M uniform, Morton order", _sorted_uniform(1_000_000), 16, 4, 32, "bfloat16",
          "fused_knn_attn 12.8 / 28.5"),
    _case("K3s", "100k uniform, Morton order", _sorted_uniform(100_000), 16, 4, 32, "bfloat16"),
    _case("K4", "motorcycle, Morton order", lambda: points.in_morton_order(points.scan()), 32, 8,
          32, "bfloat16", "fused_knn_attn 16.8 / 36.7"),
    _case("K5", "32 clouds of 2,048", lambda: points.uniform(32, 2048, 3), 20, 4, 16, "float32",
          "fused_knn_attn 1.06 / 2.35"),
]
# fmt: on

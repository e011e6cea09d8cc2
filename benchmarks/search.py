"""Search and sampling, building the tree included. Plain forms run only where N x N fits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import cKDTree

import jaxknn
from benchmarks import points
from benchmarks.case import Case, Function, Workload

_Inputs = dict[str, jax.Array]


def neighbors_workload(cloud: np.ndarray, k: int, radius: float | None = None) -> Workload:
    rows = np.linspace(0, cloud.shape[-2] - 1, 64).astype(int)

    def find(x: _Inputs, _: None, **options: Any) -> Any:
        if radius is None:
            return jaxknn.knn(x["points"], k, **options)
        return jaxknn.radius_neighbors(x["points"], radius, k, **options)

    def finite(found: Any) -> jax.Array:
        return jnp.where(found.indices < 0, 0, found.distances)

    def reference(x: _Inputs, _: None) -> jax.Array:
        return finite(find(x, None, queries=x["points"][..., rows, :], implementation="reference"))

    def all_pairs(x: _Inputs, _: None) -> Any:
        lengths = jnp.square(x["points"]).sum(-1)
        products = jnp.matmul(x["points"], x["points"].mT, precision="highest")
        return jax.lax.top_k(2 * products - lengths[..., None] - lengths[..., None, :], k)

    plain: dict[str, Function] = {"all pairs": all_pairs} if cloud.shape[-2] <= 4096 else {}
    checked = (lambda *x: finite(find(*x))[..., rows, :]), reference
    host = None
    if cloud.ndim == 2 and radius is None:
        host = lambda: cKDTree(cloud).query(cloud, k, workers=-1)  # noqa: E731
    inputs = {"points": jnp.asarray(cloud)}
    return Workload(
        inputs,
        None,
        find,
        plain,
        checked,
        cloud[..., 0].size * k,
        differentiable=False,
        fused=False,
        host=host,
    )


def embeddings_workload(cloud: np.ndarray, k: int, metric: Any, causal: bool = False) -> Workload:
    """A causal search has queries of its own."""
    given = {"queries": jnp.asarray(-cloud[::-1])} if causal else {}

    def find(x: _Inputs, _: None, **options: Any) -> Any:
        options |= x
        return jaxknn.knn(k=k, metric=metric, causal=causal, **options)

    def reference(x: _Inputs, _: None) -> jax.Array:
        last = {"points": x["points"], "queries": x.get("queries", x["points"])[-64:]}
        return find(last, None, implementation="reference").distances

    def all_pairs(x: _Inputs, _: None) -> Any:
        keys = x["points"]
        if metric == "cosine":
            keys /= jnp.linalg.norm(keys, axis=-1, keepdims=True)

        def one(query: tuple[jax.Array, jax.Array]) -> Any:
            products = jnp.matmul(keys, query[0], precision="highest")
            sees = jnp.arange(len(keys)) <= query[1] if causal else True
            return jax.lax.top_k(jnp.where(sees, products, -jnp.inf), k)

        return jax.lax.map(one, (x.get("queries", keys), jnp.arange(len(keys))), batch_size=4096)

    return Workload(
        {"points": jnp.asarray(cloud)} | given,
        None,
        find,
        {"all pairs": all_pairs},
        ((lambda *x: find(*x).distances[-64:]), reference),
        len(cloud) * k,
        differentiable=False,
        fused=False,
    )


def _vectors(small: bool) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((8192 if small else 65536, 128), "f")


def crystals_workload(count: int, atoms: int, side: float) -> Workload:
    """Uniform atoms in slanted cells, each with the volume of a cube of that side."""
    random = np.random.default_rng(0)
    cells = side * (np.eye(3) + np.tril(random.uniform(-0.5, 0.5, (count, 3, 3)), -1))
    places = random.random((count, atoms, 3)) @ cells
    ids = jnp.repeat(jnp.arange(count), atoms) if count > 1 else None

    def find(x: _Inputs, ids: Any, **options: Any) -> Any:
        return jaxknn.periodic_neighbors(
            x["points"], x["cell"], 5.0, 96, segment_ids=ids, **options
        )

    def reference(x: _Inputs, ids: Any) -> jax.Array:
        if ids is not None:
            first = x | {"points": x["points"][:64]}
            return find(first, ids[:64], implementation="reference").distances
        # All pairs of a large crystal are too many: a few atoms among the adjacent cells.
        shifts = jnp.mgrid[-1:2, -1:2, -1:2].reshape(3, -1, 1).astype("f")
        queries = x["points"][:64, None] - (shifts * x["cell"][:, None]).sum(0)
        near = jaxknn.radius_neighbors(
            x["points"], 5.0, 97, queries=queries, implementation="reference"
        )
        return jnp.sort(near.distances.reshape(64, -1))[:, 1:97]

    def finite(distances: jax.Array) -> jax.Array:
        return jnp.minimum(distances[:64], 5.0)

    def host() -> None:
        import vesin

        lists = vesin.NeighborList(cutoff=5.0, full_list=True)
        for own, cell in zip(places, cells, strict=True):
            lists.compute(own, cell, periodic=True, quantities="ijSdD", copy=False)

    inputs = {"points": places.reshape(-1, 3), "cell": cells if count > 1 else cells[0]}
    return Workload(
        {name: jnp.asarray(x, "float32") for name, x in inputs.items()},
        ids,
        find,
        {},
        ((lambda *x: finite(find(*x).distances)), (lambda *x: finite(reference(*x)))),
        count * atoms * 96,
        differentiable=False,
        fused=False,
        host=host,
    )


def _samples(cloud: np.ndarray, count: int) -> Workload:
    def sample(x: _Inputs, _: None, count: int = count, implementation: Any = None) -> jax.Array:
        return jaxknn.farthest_point_sample(x["points"], count, implementation=implementation)

    # Later on, the reference may break a near tie the other way.
    checked = (lambda *x: sample(*x)[..., :64]), (lambda x, _: sample(x, None, 64, "reference"))
    return Workload(
        {"points": jnp.asarray(cloud)},
        None,
        sample,
        {},
        checked,
        count,
        differentiable=False,
        fused=False,
    )


def _uneven(kind: str, count: int) -> np.ndarray:
    cloud, random = points.uniform(count, 3), np.random.default_rng(1)
    if kind == "clusters":
        centers, widths = random.random((100, 3)), 10 ** random.uniform(-5, -2, (100, 1))
        owners = random.integers(100, size=count)
        return (centers[owners] + widths[owners] * random.standard_normal((count, 3))).astype("f")
    if kind == "an outlier":
        cloud[0] = 1e9
        return cloud
    axes = {"a plane": 2, "a line": 1, "copies of one point": 0}[kind]
    return (cloud[:, :axes] @ random.standard_normal((axes, 3)) + 1).astype("f")


def _million(name: str, kind: str, make: Callable[[int], np.ndarray], peer: str = "") -> Case:
    return Case(
        name,
        f"`knn`, {kind}, k 16",
        lambda small: neighbors_workload(make(200_000 if small else 10**6), 16),
        peer,
    )


def _clouds(small: bool, dim: int) -> np.ndarray:
    return points.uniform(2 if small else 32, 2048, dim)


def _kind(letter: str, kind: str) -> Case:
    return _million(f"S1{letter}", f"1M, {kind}", lambda count: _uneven(kind, count))


# fmt: off
CASES = [
    _million("S1", "1M uniform in 3D", lambda count: points.uniform(count, 3), "jztree 4.24"),
    _million("S1x", "10M uniform", lambda count: points.uniform(10 * count, 3)),
    _kind("c", "clusters"), _kind("p", "a plane"), _kind("l", "a line"),
    _kind("d", "copies of one point"), _kind("o", "an outlier"),
    Case("S2", "`knn`, motorcycle, k 16", lambda _: neighbors_workload(points.scan(), 16),
         "jztree 4.34"),
    Case("S2r", "`radius_neighbors`, motorcycle, 8.3 mm, at most 16",
         lambda _: neighbors_workload(points.scan(), 16, 0.0083)),
    Case("S3", "`knn`, 32 clouds of 2,048, k 20",
         lambda small: neighbors_workload(_clouds(small, 3), 20), "pointops 1.30"),
    Case("S4", "S3 in 64 dimensions", lambda small: neighbors_workload(_clouds(small, 64), 20),
         "torch 4.44"),
    Case("S5", "sample 25,000 of 100,000 motorcycle points",
         lambda _: _samples(points.shuffled(points.scan())[:100_000], 25_000), "pointops 475"),
    Case("S6", "sample 512 from each of 32 clouds of 2,048",
         lambda small: _samples(_clouds(small, 3), 512), "pointops 0.64"),
    Case("S7", "`knn`, cosine, 65,536 normal vectors of 128, k 32",
         lambda small: embeddings_workload(_vectors(small), 32, "cosine")),
    Case("S7d", "S7 by inner product, causal, with queries of their own",
         lambda small: embeddings_workload(_vectors(small), 32, "dot", causal=True)),
    Case("S8", "`periodic_neighbors`, 524,288 atoms in a slanted cell, radius 5, at most 96",
         lambda small: crystals_workload(1, *((65536, 86.85) if small else (524288, 173.7)))),
    Case("S8b", "the same for 4,096 packed crystals of 8 atoms",
         lambda _: crystals_workload(4096, 8, 4.3)),
    Case("S9", "`knn`, motorcycle, k 128", lambda _: neighbors_workload(points.scan(), 128)),
]
# fmt: on

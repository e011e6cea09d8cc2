"""Every public function on a problem of any size, for the growth and dispatch benchmarks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxknn

Problem = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arrays


@dataclasses.dataclass(frozen=True)
class Call:
    make: Callable[[int], Problem]  # from the number of tokens or points
    size: int  # at which growth is measured on a CPU
    has_gradient: bool = True  # in the first array
    is_one_call: bool = True  # with nothing of JAX's around it


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def _near(n: int, *shape: int) -> jax.Array:
    """Indices that lie near their row's, so that caches serve every size alike."""
    steps = np.random.default_rng(0).integers(-64, 64, (n, *shape))
    return jnp.asarray((np.arange(n).reshape(n, *[1] * len(shape)) + steps) % n, jnp.int32)


def _ends(n: int) -> tuple[jax.Array, jax.Array]:
    return _near(n, 8).ravel(), jnp.arange(8 * n) // 8


def _neighborhood(kind: str, n: int) -> tuple[Any, tuple[int, ...]]:
    """With its per-pair shape."""
    if kind == "edges":
        return jaxknn.Edges(*_ends(n), n), (8 * n,)
    return (jaxknn.Table(_near(n, 8), n) if kind == "table" else jaxknn.Window((8,))), (n, 8)


def _attention(kind: str, n: int) -> Problem:
    function: Any = {
        "table": jaxknn.knn_attention,
        "edges": jaxknn.edge_attention,
        "window": jaxknn.neighborhood_attention,
    }[kind]
    return lambda x, near: function(x, x, x, near), (_normal(n, 2, 16), _neighborhood(kind, n)[0])


def _step(name: str, kind: str, n: int) -> Problem:
    (near, pairs), x = _neighborhood(kind, n), _normal(n, 2, 16)
    numbers = _normal(*pairs, 2)
    arrays = {"scores": (x, x), "softmax": (numbers,), "aggregate": (numbers, x)}[name]
    return getattr(jaxknn, name), (*arrays, near)


def _pooling(name: str, kind: str, n: int) -> Problem:
    return getattr(jaxknn, name), (_normal(n, 2, 16), _neighborhood(kind, n)[0])


def _pair_reduce(kind: str, n: int) -> Problem:
    def reduce(x: jax.Array, near: Any) -> jax.Array:
        return jaxknn.pair_reduce(lambda q, k, _: (jnp.tanh(q - k).sum(-1), k), x, x, near)

    return reduce, (_normal(n, 2, 16), _neighborhood(kind, n)[0])


def _with_options(n: int) -> Problem:
    def attend(x: jax.Array, near: Any, projected: Any, score: Any, key: jax.Array) -> jax.Array:
        options = {"pair_key": projected, "pair_value": projected, "score": score}
        return jaxknn.edge_attention(
            x, x, x, near, **options, soft_cap=5.0, dropout_rate=0.1, dropout_rng=key
        )

    options = (
        jaxknn.Projected(_normal(8 * n, 4), _normal(4, 2, 16)),
        jaxknn.Additive(_normal(2, 16)),
    )
    return attend, (_normal(n, 2, 16), _neighborhood("edges", n)[0], *options, jax.random.key(0))


def _shared_keys(n: int) -> Problem:
    def attend(key: jax.Array, query: jax.Array, indices: jax.Array) -> jax.Array:
        return jax.vmap(lambda q, i: jaxknn.knn_attention(q, key, key, i))(query, indices)

    indices = _near(n, 8).reshape(n // 16, 16, 8)
    return attend, (_normal(n, 2, 16), _normal(n // 16, 16, 2, 16), indices)


def _blocks(n: int) -> Problem:
    def attend(x: jax.Array, indices: jax.Array) -> jax.Array:
        return jaxknn.block_attention(x, x, x, indices, (4, 4), causal=True)

    return attend, (_normal(n, 2, 16), _near(n // 4, 2, 3))


def _match(n: int) -> Problem:
    centers = jnp.moveaxis(jnp.indices((n // 16, 16)), 0, -1)[:, :, None] + 0.3
    image = _normal(n // 16, 16, 2, 16)
    return lambda x, at: jaxknn.match_attention(x, x, x, at, 1), (image, centers)


def _merge(n: int) -> Problem:
    return lambda x, y: jaxknn.merge_attention([x, x], [y, y]), (_normal(n, 2, 16), _normal(n, 2))


def _extra_keys(n: int) -> Problem:
    def attend(x: jax.Array, extra: jax.Array) -> jax.Array:
        return jaxknn.neighborhood_attention(x, x, x, (8,), extra_key=extra, extra_value=extra)

    return attend, (_normal(n, 2, 16), _normal(4, 2, 16))


def _packed(n: int, each: int, axes: int) -> tuple[jax.Array, jax.Array]:
    """Clouds of `each` points, in no order."""
    return _normal(n, axes), jnp.asarray(np.random.default_rng(0).permutation(n) // each, jnp.int32)


def _packed_knn(k: int, each: int, axes: int, n: int) -> Problem:
    return lambda x, ids: jaxknn.knn(x, k, segment_ids=ids), _packed(n, each, axes)


def _packed_sample(axes: int, n: int) -> Problem:
    def sample(x: jax.Array, ids: jax.Array, wanted: jax.Array) -> jax.Array:
        return jaxknn.farthest_point_sample(x, n // 4, segment_ids=ids, sample_segment_ids=wanted)

    return sample, (*_packed(n, 1024, axes), jnp.arange(n // 4) // 256)


def _on_points(function: Callable[..., Any]) -> Callable[[int], Problem]:
    return lambda n: (function, (_normal(n, 3),))


def _search(make: Callable[[int], Problem], size: int = 50_000) -> Call:
    return Call(make, size, has_gradient=False)


_KINDS = "table", "edges", "window"
CALLS = {
    **{f"attention, {kind}": Call(functools.partial(_attention, kind), 80_000) for kind in _KINDS},
    **{
        f"{name}, {kind}": Call(functools.partial(_step, name, kind), 80_000)
        for name in ("scores", "softmax", "aggregate")
        for kind in _KINDS
    },
    **{
        f"{name}, {kind}": Call(functools.partial(_pooling, name, kind), 80_000)
        for name in ("gather", "pool")
        for kind in _KINDS
    },
    **{
        f"pair_reduce, {kind}": Call(
            functools.partial(_pair_reduce, kind), 20_000, is_one_call=False
        )
        for kind in _KINDS
    },
    "attention, options": Call(_with_options, 20_000),
    "attention, extra keys": Call(_extra_keys, 80_000),
    "attention, shared keys": Call(_shared_keys, 80_000, is_one_call=False),
    "block_attention": Call(_blocks, 80_000),
    "match_attention": Call(_match, 80_000),
    "merge_attention": Call(_merge, 400_000),
    "Table": _search(lambda n: (lambda x: jaxknn.Table(x, n), (_near(n, 8),)), 200_000),
    "Table.tiled": _search(lambda n: (jaxknn.Table.tiled, (jaxknn.Table(_near(n, 8), n),))),
    "Edges": _search(lambda n: (lambda i, j: jaxknn.Edges(i, j, n), _ends(n)), 200_000),
    "knn": _search(_on_points(lambda x: jaxknn.knn(x, 8))),
    "knn, packed, 3 axes": _search(functools.partial(_packed_knn, 4, 50, 3)),
    "knn, packed, 9 axes": _search(functools.partial(_packed_knn, 4, 5, 9)),
    "knn, packed, 9 axes, k 40": _search(functools.partial(_packed_knn, 40, 50, 9)),
    "radius_neighbors": _search(
        _on_points(lambda x: jaxknn.radius_neighbors(x, 4 / math.cbrt(len(x)), 8))
    ),
    "radius_neighbors, large radius": _search(
        _on_points(lambda x: jaxknn.radius_neighbors(x, 1.5, 8).indices), 10_000
    ),
    "farthest_point_sample": _search(
        _on_points(lambda x: jaxknn.farthest_point_sample(x, len(x) // 4)), 200_000
    ),
    "farthest_point_sample, packed, 8 axes": _search(functools.partial(_packed_sample, 8), 4096),
    "farthest_point_sample, packed, 9 axes": _search(functools.partial(_packed_sample, 9), 32_768),
    "morton_order": _search(_on_points(jaxknn.morton_order), 200_000),
}

"""The reference for search, on one cloud: brute force, a chunk of queries at a time."""

import jax
import jax.numpy as jnp

_PAIRS_AT_ONCE = 2**22
EMPTY_DISTANCE = 2.0**60


def _segments(points: jax.Array, ids: jax.Array | None) -> jax.Array:
    """With -1 for invalid points."""
    ids = jnp.zeros(len(points), jnp.int32) if ids is None else ids
    return jnp.where(jnp.isfinite(points).all(-1) & (ids >= 0), ids, -1)


def unit(points: jax.Array) -> jax.Array:
    """NaN for a zero vector. Scaling first keeps the squares in range."""
    points = points / jax.lax.stop_gradient(jnp.abs(points).max(-1, keepdims=True))
    return points / jnp.linalg.norm(points, axis=-1, keepdims=True)


def length(vectors: jax.Array) -> jax.Array:
    """Summed at a scale where no square overflows or underflows. A power of two rounds nothing."""
    largest = jax.lax.stop_gradient(jnp.abs(vectors).max(-1, keepdims=True))
    shift = 2.0 ** (600 if vectors.dtype == jnp.float64 else 90)
    factor = jnp.where(largest < shift**-0.4, shift, jnp.where(largest > shift**0.4, 1 / shift, 1))
    squared = jnp.square(vectors * factor).sum(-1)
    root = jnp.sqrt(jnp.where(squared == 0, 1, squared))
    return jnp.where(squared == 0, 0, root * (1 / factor[..., 0]))


def nearest_image(apart: jax.Array, box: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The shortest of a vector's images, and how many boxes were taken off it."""
    if box is None:
        return apart, jnp.zeros_like(apart)
    is_open = jnp.broadcast_to(box, apart.shape) == jnp.inf
    period = jnp.where(is_open, 1, jnp.broadcast_to(box, apart.shape))
    turns = jnp.where(is_open, 0, jnp.round(apart / period))
    return apart - period * turns, turns


def distance(a: jax.Array, b: jax.Array, box: jax.Array | None, metric: str) -> jax.Array:
    """Its derivatives of every order are 0 where a Euclidean distance is."""
    if metric == "dot":
        return 0 - (a * b).sum(-1)  # never -0
    if metric == "cosine":
        return jnp.square(unit(a) - unit(b)).sum(-1) / 2
    return length(nearest_image(a - b, box)[0])


def without_slots(found: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """For a search for no neighbors, since `lax.map` cannot join empty results."""
    return {name: y[:, :0] if y.ndim > 1 else y for name, y in found.items()}


def neighbors(
    x: dict[str, jax.Array], k: int, metric: str, exclude_self: bool
) -> dict[str, jax.Array]:
    if k == 0:
        return without_slots(neighbors(x, 1, metric, exclude_self))
    points, box = x["points"], x.get("box")
    queries = x.get("queries", points)

    def segments(of: jax.Array, ids: jax.Array | None) -> jax.Array:
        found = _segments(unit(of) if metric == "cosine" else of, ids)
        return found if box is None else jnp.where((box > 0).all(), found, -1)

    point_segments = segments(points, x.get("segment_ids"))
    query_segments = (
        segments(queries, x.get("query_segment_ids")) if "queries" in x else point_segments
    )
    numbers = jnp.arange(len(points), dtype=jnp.int32)

    def one(query: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        position, segment, number, last = query
        distances = distance(position[None], points, box, metric)
        counts = (
            (point_segments == segment) & (segment >= 0) & (distances <= x.get("radius", jnp.inf))
        )
        counts &= numbers <= last
        if exclude_self:
            counts &= numbers != number
        padding = (0, max(k - len(points), 0))
        # Ties go to the lower index. A distance may be infinite, so -inf marks what does not count.
        keys = jnp.where(
            counts, 0 - jnp.minimum(distances, jnp.finfo(distances.dtype).max), -jnp.inf
        )
        best, indices = jax.lax.top_k(jnp.pad(keys, padding, constant_values=-jnp.inf), k)
        return {
            "distances": jnp.where(
                best == -jnp.inf, EMPTY_DISTANCE, jnp.pad(distances, padding)[indices]
            ),
            "neighbors": jnp.where(best == -jnp.inf, -1, indices),
            "counts": counts.sum(dtype=jnp.int32),
        }

    lasts = x.get("last_points", jnp.full(len(queries), len(points)))
    each = queries, query_segments, jnp.arange(len(queries), dtype=jnp.int32), lasts
    chunk = max(_PAIRS_AT_ONCE // max(points.size, 1), 1)
    return (
        jax.vmap(one)(each) if len(queries) <= chunk else jax.lax.map(one, each, batch_size=chunk)
    )


def sample(x: dict[str, jax.Array], count: int) -> jax.Array:
    points = x["points"]
    if len(points) == 0:
        return jnp.full(count, -1, jnp.int32)
    segments = _segments(points, x.get("segment_ids"))

    def step(nearest: jax.Array, segment: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = (segments == segment) & (segment >= 0)
        index = jnp.argmax(jnp.where(own, nearest, -1)).astype(jnp.int32)
        found = own[index] & (nearest[index] >= 0)
        away = length(points - points[index][None]).at[index].set(-1)
        return jnp.where(own & found, jnp.minimum(nearest, away), nearest), jnp.where(
            found, index, -1
        )

    wanted = x.get("sample_segment_ids", jnp.zeros(count, jnp.int32))
    return jax.lax.scan(step, jnp.full_like(points[:, 0], jnp.inf), wanted)[1]


def order(x: dict[str, jax.Array]) -> jax.Array:
    """The Morton order of each coordinate's rank, which no outlier can coarsen."""
    points = x["points"]
    segments = _segments(points, x.get("segment_ids"))
    bits = max(len(points) - 1, 1).bit_length()
    ranks = [jnp.searchsorted(jnp.sort(axis), axis, method="sort") for axis in points.T[:8]]
    digits = [(rank >> bit) & 1 for bit in reversed(range(bits)) for rank in ranks]
    words = [
        sum(x << (30 - i) for i, x in enumerate(digits[at : at + 31]))
        for at in range(0, len(digits), 31)
    ]
    return jnp.lexsort([*reversed(words), segments.astype(jnp.uint32)]).astype(jnp.int32)

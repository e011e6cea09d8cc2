"""The reference for periodic images, on one batch entry: every point at every shift in reach."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxknn.reference.search import EMPTY_DISTANCE, length, without_slots

MOST_CELLS = 100  # within the radius, across a pair of faces
_FARTHEST = 2**20  # cells from the origin
_IMAGES_AT_ONCE, _PAIRS_AT_ONCE = 2**10, 2**20
_MOST = 2**31 - 1


def _times(numbers: jax.Array, rows: jax.Array) -> jax.Array:
    """A matrix product that no device rounds to TF32."""
    return sum(
        (numbers[:, a, None] * rows[None, a] for a in range(len(rows))), jnp.zeros((), rows.dtype)
    )


def duals(rows: jax.Array) -> jax.Array:
    """Their products with a point are its fractional coordinates, and their lengths one over the
    cell's heights. An open axis has a row of zeros, and its dual means nothing."""

    def unit(x: jax.Array) -> jax.Array:
        return jnp.where(length(x) > 0, x / length(x), 0)

    found = []
    for a, height in enumerate(rows):
        others: list[jax.Array] = []
        for other in (x for b, x in enumerate(rows) if b != a):
            others.append(unit(other - sum((other * x).sum() * x for x in others)))
        for x in others * 2:
            height -= (height * x).sum() * x
        found.append(height / length(height) / length(height))
    return jnp.stack(found)


def neighbors(x: dict[str, jax.Array], k: int, dtype: Any) -> dict[str, jax.Array]:
    """Distances count and rank as rounded to `dtype`."""
    if k == 0:
        return without_slots(neighbors(x, 1, dtype))
    points, radius, (count, dim) = x["points"], x["radius"], x["points"].shape
    periodic = x["periodic"][..., None] != 0
    cells = jnp.where(periodic, x["cells"], 0)
    inverses = jnp.where(periodic, jax.vmap(duals)(cells), 0)
    reach = jnp.where(periodic[..., 0], jnp.fmax(radius, 0) * length(inverses), 0)
    condition = (jnp.abs(cells).sum(1, keepdims=True) * jnp.abs(inverses)).sum(-1)
    usable = (
        (reach <= MOST_CELLS) & (condition < min(2**26, 0.25 / jnp.finfo(cells.dtype).eps))
    ).all(-1)

    ids = x.get("segment_ids", jnp.zeros(count, jnp.int32))
    is_real = jnp.isfinite(points).all(-1) & (ids >= 0) & (ids < len(cells))
    ids = jnp.where(is_real, ids, 0)
    fractions = (inverses[ids] * points[:, None]).sum(-1)
    is_valid = is_real & usable[ids] & (jnp.abs(fractions) <= _FARTHEST).all(-1)
    fractions = jnp.where(is_valid[:, None], fractions, 0)
    at_once = max(_IMAGES_AT_ONCE // count, 1)
    others = jnp.tile(jnp.arange(count, dtype=jnp.int32), at_once)

    def one(own: jax.Array) -> dict[str, jax.Array]:
        # Around each point's nearest shift, with room for the rounding of far points.
        half = jnp.where(is_valid[own], reach[ids[own]] + 0.75, 0).astype(jnp.int32)
        nearest = jnp.round(fractions[None, own] - fractions).astype(jnp.int32)[others]
        may_count = (is_valid & is_valid[own] & (ids == ids[own]))[others]
        total = (2 * half + 1).prod(dtype=jnp.int32)

        def vectors(indices: jax.Array, shifts: jax.Array) -> jax.Array:
            steps = _times(shifts.astype(cells.dtype), cells[ids[own]])
            return (points[indices] - points[None, own]) + steps

        def add(turn: jax.Array, state: Any) -> Any:
            best, found = state
            numbers = turn * at_once + jnp.arange(at_once, dtype=jnp.int32).repeat(count)
            shifts = (
                nearest
                + jnp.stack(jnp.unravel_index(numbers, [*2 * half + 1]), -1).astype(jnp.int32)
                - half[None]
            )
            distances = length(vectors(others, shifts)).astype(dtype).astype(points.dtype)
            counts = may_count & (numbers < total) & (distances <= radius)
            counts &= (others != own) | shifts.any(-1)
            new = jnp.where(counts, distances, jnp.inf), jnp.where(counts, others, _MOST), *shifts.T
            merged = jax.lax.sort([*map(jnp.append, best, new)], num_keys=len(new))
            return [y[:k] for y in merged], found + jnp.minimum(
                counts.sum(dtype=jnp.int32), _MOST - found
            )

        # They depend on the inputs, so that under `shard_map` they vary like them.
        zero = 0 * (total + may_count[0] + (radius > 0))
        empty = [
            jnp.full(k, jnp.inf, points.dtype) + zero,
            *(jnp.full(k, n, jnp.int32) + zero for n in (_MOST, *[0] * dim)),
        ]
        (distances, indices, *parts), found = jax.lax.fori_loop(
            0, -(-total // at_once), add, (empty, zero)
        )
        shifts, filled = jnp.stack(parts, -1), indices < _MOST
        is_stranded = is_real[own] & ~usable[ids[own]]
        flagged = is_stranded & (jnp.arange(k) == 0)
        own_vectors = jnp.where(filled[:, None], vectors(indices, shifts), 0)
        return {
            "distances": jnp.where(flagged, jnp.nan, jnp.where(filled, distances, EMPTY_DISTANCE)),
            "neighbors": jnp.where(flagged, own, jnp.where(filled, indices, -1)),
            "counts": jnp.where(is_stranded, _MOST, found),
            "shifts": jnp.where(filled[:, None], shifts, 0),
            "vectors": jnp.where(flagged[:, None], jnp.nan, own_vectors),
        }

    chunk = min(max(_PAIRS_AT_ONCE // len(others), 1), count)
    return jax.lax.map(one, jnp.arange(count, dtype=jnp.int32), batch_size=chunk)

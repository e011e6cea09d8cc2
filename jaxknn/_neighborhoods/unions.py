"""Builds what a tiled table adds to its indices. csrc/geometry/unions.h has the layout."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxknn._base.types import Arrays, Shape
from jaxknn._neighborhoods import seals

_WORD_BITS, _PATCH = 32, 16
# (a table's indices, its number of keys) -> each key's range in the stable order, and that order
Sort = Callable[[jax.Array, int], tuple[jax.Array, jax.Array]]


def _mask_words(slots: Any) -> int:
    """Long rows overlap enough for tiles of 64 or 128."""
    return 1 if jax.export.is_symbolic_dim(slots) or slots < 128 else 2 if slots < 512 else 4


def _tiles(tokens: Any, slots: Any) -> Any:
    return -(-tokens // (_WORD_BITS * _mask_words(slots)))


def length(table: Shape, keys: Any) -> Any:
    queries, slots = table[-2:]
    pairs = queries * slots
    offsets = _tiles(queries, slots) + _tiles(keys, slots) + 2
    return seals.shape_of(1, pairs)[1] + offsets + 2 * pairs * (1 + _mask_words(slots))


def _take(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[..., order].get(mode="promise_in_bounds")


def _sums_before(x: jax.Array) -> jax.Array:
    """One more than there are terms."""
    return jnp.cumsum(jnp.pad(x, (1, 0)), dtype=jnp.int32)


def _by_patches(tiles: jax.Array, masks: jax.Array, count: int, sort: Sort) -> jax.Array:
    """An order in which a tile's tokens that the same warps meet are neighbors, so that the other
    warps can skip them. As in a Gray code, each next set of warps differs by one."""
    rank, parity = tiles, jnp.zeros_like(tiles)
    for word in masks:
        for half in word << _PATCH, word >> _PATCH:
            parity ^= (half != 0).astype(jnp.int32)
            rank = 2 * rank + parity
    return sort(rank[:, None], count * 4 ** len(masks))[1]


def _of_side(
    own: jax.Array, other: jax.Array, tokens: int, slots: int, sort: Sort
) -> list[jax.Array]:
    """From the pairs in the order of `other` and then `own`, which is -1 in an empty slot."""
    words, tiles, pairs = _mask_words(slots), _tiles(tokens, slots), own.size
    size = _WORD_BITS * words
    bounds, order = sort(own[:, None] // size, tiles)
    own, other = _take(own, order), _take(other, order)
    last_own, last_other = (jnp.pad(x, (1, 0), constant_values=-1)[:-1] for x in (own, other))
    # A repeated pair needs a second bit, and so lists its token again.
    is_new = (other != last_other) | (own // size != last_own // size) | (own == last_own)
    listed = _sums_before(is_new & (own >= 0))

    def places(wanted: jax.Array) -> jax.Array:
        return jnp.where(wanted & (own >= 0), listed[1:] - 1, pairs)

    found, tile_of = (
        jnp.full_like(own, -1).at[places(is_new)].set(x, mode="drop") for x in (other, own // size)
    )
    # A word is a difference of running sums, which may wrap. Adding up its bits would be a queue.
    sums = _sums_before(jnp.int32(1) << own % _WORD_BITS)
    opens = is_new | (own // _WORD_BITS != last_own // _WORD_BITS)
    closes = jnp.pad(opens[1:], (0, 1), constant_values=True)
    ends = jnp.where(closes, sums[1:], 0) - jnp.where(opens, sums[:-1], 0)
    masks = jnp.zeros((words, pairs), jnp.int32)
    masks = masks.at[own // _WORD_BITS % words, places(opens | closes)].add(ends, mode="drop")
    order = _by_patches(tile_of, masks, tiles, sort)
    return [_take(listed, bounds), _take(found, order), _take(masks, order).ravel()]


def build(arrays: Arrays, num_keys: int, sort: Sort) -> Arrays:
    """`unions`, from a table's `indices` and `key_order`."""
    *batch, queries, slots = arrays["indices"].shape
    shape = *batch, length((queries, slots), num_keys)

    def of_one(indices: jax.Array, order: jax.Array) -> jax.Array:
        keys = _take(indices.ravel(), order)
        filled = (keys >= 0) & (keys < num_keys)
        keys, rows = (jnp.where(filled, x, -1) for x in (keys, order // slots))
        by_query = sort(rows[:, None], queries)[1]
        return jnp.concatenate(
            [
                seals.of({"indices": indices}, order.size)[0],
                *_of_side(rows, keys, queries, slots, sort),
                *_of_side(_take(keys, by_query), _take(rows, by_query), num_keys, slots, sort),
            ]
        )

    if math.prod(arrays["indices"].shape) == 0:
        return {"unions": jnp.zeros(shape, jnp.int32)}
    for _ in batch:
        of_one = jax.vmap(of_one)
    return {"unions": of_one(arrays["indices"], arrays["key_order"])}

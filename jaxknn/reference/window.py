"""The reference for windows: their definition, spelled out as an index table."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxknn.reference.table import TableNeighbors, with_rank


class Axis(NamedTuple):
    # Without a frame these two are equal, or every query sees every key.
    queries: int
    keys: int
    size: int
    dilation: int = 1
    stride: int = 1
    causal: bool = False
    periodic: bool = False
    clipped: bool = False
    before: int | None = None

    @property
    def keys_before(self) -> int:
        return self.size // 2 if self.before is None else self.before

    def slots(self, length: Any = None, offset: Any = 0) -> tuple[jax.Array, jax.Array]:
        """Each slot's key, -1 where it is empty, and its bias index: both `[..., queries, size]`.

        An entry's own `length` and its queries' `offset` are `[..., 1, 1]`.
        """
        size, stride, rank = self.size, self.stride, 2 if length is None else length.ndim
        index = with_rank(jnp.arange(self.queries, dtype=jnp.int32)[:, None], rank) + offset
        place, group = jnp.divmod(index, self.dilation)
        count = -((group - (self.keys if length is None else length)) // self.dilation)
        start = place // stride * stride
        if self.causal:
            first = jnp.maximum(jnp.minimum(start + stride - 1, count - 1) - size + 1, 0)
        elif self.periodic or self.clipped:
            first = start + stride // 2 - self.keys_before
        else:
            first = jnp.clip(
                jnp.minimum(start + stride // 2, count - 1) - size // 2, 0, count - size
            )
        seen = first + with_rank(jnp.arange(size, dtype=jnp.int32), rank)
        key = seen % jnp.maximum(count, 1) if self.periodic else seen
        filled = (key >= 0) & (key <= place if self.causal else key < count)
        if length is not None:
            filled &= (index >= 0) & (index < length)
        offsets = jnp.clip(seen - place + size - 1, 0, 2 * size - 2)
        return jnp.where(filled, group + self.dilation * key, -1), offsets


def _product(parts: Sequence[jax.Array], extents: Sequence[int]) -> jax.Array:
    """`[..., queries, slots]` of flat indices, from those along each axis; negative if any is."""
    rank = len(parts)
    parts = [
        jnp.expand_dims(part, [i for i in range(-2 * rank, 0) if i % rank != axis])
        for axis, part in enumerate(parts)
    ]
    flat = sum(part * math.prod(extents[axis + 1 :]) for axis, part in enumerate(parts))
    flat = jnp.where(functools.reduce(jnp.minimum, parts) < 0, -1, flat)
    batch, queries, slots = (
        flat.shape[: -2 * rank],
        flat.shape[-2 * rank : -rank],
        flat.shape[-rank:],
    )
    return flat.reshape(*batch, math.prod(queries), math.prod(slots))


def _slots(axes: Sequence[Axis], frames: jax.Array | None) -> list[tuple[jax.Array, jax.Array]]:
    if frames is None:
        return [axis.slots() for axis in axes]
    return [
        axis.slots(frames[..., 0, a, None, None], frames[..., 1, a, None, None])
        for a, axis in enumerate(axes, -len(axes))
    ]


def bias_indices(axes: Sequence[Axis], frames: jax.Array | None = None) -> jax.Array:
    return _product([x[1] for x in _slots(axes, frames)], [2 * axis.size - 1 for axis in axes])


def key_indices(
    axes: Sequence[Axis], arrays: Mapping[str, jax.Array], prefix: int = 0
) -> jax.Array:
    """`arrays` may have `frames` and labels, as in csrc/geometry/window.h."""
    parts = [x[0] for x in _slots(axes, arrays.get("frames"))]
    indices = _product(parts, [axis.keys for axis in axes])
    if prefix:  # a causal window's first slot is filled, unless its query is padding
        keys = with_rank(jnp.arange(prefix, dtype=jnp.int32), indices.ndim)
        indices = jnp.concatenate([indices, jnp.where(keys < indices[..., :1], keys, -1)], -1)
    if "key_labels" not in arrays:
        return indices
    own, others = arrays["query_labels"][..., None], arrays["key_labels"]
    rank = max(indices.ndim, own.ndim, others.ndim + 1)
    indices, own = with_rank(indices, rank), with_rank(own, rank)
    return jnp.where(take(others, indices) == own, indices, -1)


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """From the last axis of `x`, for `[..., queries, slots]`."""
    flat = indices.reshape(*indices.shape[:-2], math.prod(indices.shape[-2:]))
    found = jnp.take_along_axis(with_rank(x, flat.ndim), with_rank(flat, x.ndim), -1)
    return found.reshape(found.shape[:-1] + indices.shape[-2:])


def pair_bias(axes: Sequence[Axis], frames: jax.Array | None, bias: jax.Array) -> jax.Array:
    """A position bias, from `[..., heads, offsets]` to `[..., queries, slots, heads]`."""
    return jnp.moveaxis(take(bias, bias_indices(axes, frames)[..., None, :, :]), -3, -1)


class WindowNeighbors(TableNeighbors):
    def __init__(self, axes: Sequence[Axis], arrays: Mapping[str, jax.Array]) -> None:
        super().__init__(key_indices(axes, arrays), math.prod(axis.keys for axis in axes))
        self.pair_bias = functools.partial(pair_bias, axes, arrays.get("frames"))
        self._is_full = not arrays and not any(axis.causal or axis.clipped for axis in axes)

    @property
    def filled(self) -> jax.Array:
        return jnp.ones((*self.indices.shape, 1), bool) if self._is_full else super().filled

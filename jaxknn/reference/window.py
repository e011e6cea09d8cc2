"""The reference for windows: their definition, spelled out as an index table."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxknn.reference.table import TableNeighbors


class Axis(NamedTuple):
    queries: int
    keys: int  # as many as the queries, unless every query sees them all
    size: int
    dilation: int = 1
    stride: int = 1
    causal: bool = False
    periodic: bool = False

    def slots(self) -> tuple[jax.Array, jax.Array]:
        """Each slot's key, -1 where it is empty, and its bias index: both `[queries, size]`."""
        size, stride = self.size, self.stride
        place, group = jnp.divmod(jnp.arange(self.queries, dtype=jnp.int32)[:, None], self.dilation)
        count = (self.keys - group + self.dilation - 1) // self.dilation
        start = place // stride * stride
        if self.causal:
            first = jnp.maximum(jnp.minimum(start + stride - 1, count - 1) - size + 1, 0)
        elif self.periodic:
            first = start + stride // 2 - size // 2
        else:
            first = jnp.clip(
                jnp.minimum(start + stride // 2, count - 1) - size // 2, 0, count - size
            )
        seen = first + jnp.arange(size, dtype=jnp.int32)[None]
        keys = group + self.dilation * (seen % count if self.periodic else seen)
        return jnp.where(seen > place, -1, keys) if self.causal else keys, seen - place + size - 1


def _product(parts: Sequence[jax.Array], extents: Sequence[int]) -> jax.Array:
    """`[queries, slots]` of flat indices, from those along each axis; negative if any is."""
    rank = len(parts)
    parts = [
        jnp.expand_dims(part, [i for i in range(2 * rank) if i % rank != axis])
        for axis, part in enumerate(parts)
    ]
    flat = sum(part * math.prod(extents[axis + 1 :]) for axis, part in enumerate(parts))
    flat = jnp.where(functools.reduce(jnp.minimum, parts) < 0, -1, flat)
    return flat.reshape(math.prod(flat.shape[:rank]), math.prod(flat.shape[rank:]))


def key_indices(axes: Sequence[Axis]) -> jax.Array:
    return _product([axis.slots()[0] for axis in axes], [axis.keys for axis in axes])


def bias_indices(axes: Sequence[Axis]) -> jax.Array:
    return _product([axis.slots()[1] for axis in axes], [2 * axis.size - 1 for axis in axes])


class WindowNeighbors(TableNeighbors):
    def __init__(self, axes: Sequence[Axis], key_mask: jax.Array | None) -> None:
        indices = key_indices(axes)
        self._axes = axes
        self._is_full = key_mask is None and not any(axis.causal for axis in axes)
        if key_mask is not None:
            indices = jax.lax.expand_dims(indices, range(key_mask.ndim - 1))
            indices = jnp.where(
                jnp.take(key_mask, indices[(0,) * (key_mask.ndim - 1)], -1), indices, -1
            )
        super().__init__(indices, math.prod(axis.keys for axis in axes))

    @property
    def filled(self) -> jax.Array:
        return jnp.ones((*self.indices.shape, 1), bool) if self._is_full else super().filled

    def pair_bias(self, position_bias: jax.Array) -> jax.Array:
        """From `[..., heads, offsets]` to `[..., queries, slots, heads]`."""
        return jnp.moveaxis(jnp.take(position_bias, bias_indices(self._axes), -1), -3, -1)

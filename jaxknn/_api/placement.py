"""Checks the arguments that say where a window's tokens stand, and which of them count."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxknn import reference
from jaxknn._base import checks
from jaxknn._base.types import Arrays, Shape
from jaxknn._neighborhoods import grids, windows
from jaxknn._neighborhoods.windows import Window


def _on_key_grid(name: str, x: Any, rank: int, key: jax.Array) -> None:
    named = ("key", key.shape), (name, x.shape)
    if x.ndim < rank:
        raise checks.mismatch(*named, f"{name} must be [..., *grid], with a grid of {rank} axes.")
    grids.same_grid(*named, (key.shape[-2 - rank : -2], x.shape[-rank:]))


def _check_segments(window: Window) -> None:
    if window.prefix:
        raise ValueError("segment_ids do not go with a prefix, which all documents would share.")
    for axis, size in enumerate(window.size):
        stays = window.causal[axis] or window.periodic[axis] or window.border[axis] == "clip"
        if size > 1 and not stays:
            raise ValueError(
                f"segment_ids are given, but the window shifts at the borders of axis {axis}, and "
                'would not at a document\'s. Use border="clip", or for one grid in each batch '
                "entry pass lengths."
            )


def _ids_fit(ids: Any, rank: int) -> jax.Array | None:
    """For each entry, whether int32 holds its ids; or None if it surely does."""
    if np.iinfo(ids.dtype).max <= checks.MAX_COUNT:
        return None
    if checks.is_traced(ids):
        return jnp.all(ids <= checks.MAX_COUNT, range(-rank, 0))
    if (most := np.asarray(ids).max(initial=0)) > checks.MAX_COUNT:
        raise ValueError(f"segment_ids has {most}; expected ids below 2**31.")
    return None


def _for_each_axis(name: str, x: jax.Array, rank: int) -> jax.Array:
    if x.shape[-1:] != (rank,):
        raise ValueError(
            f"{name} has shape {x.shape}; expected [..., {rank}], one for each axis of the grid."
            + f" Add that axis with {name}[..., None]." * (rank == 1)
        )
    return x


def _lengths(value: Any, axes: Sequence[reference.Axis]) -> tuple[jax.Array, jax.Array | None]:
    """And under tracing, whether the window takes each entry's. If not, they are the array's."""
    given = checks.integers("lengths", value)
    lengths = _for_each_axis(
        "lengths", checks.clipped("lengths", given, checks.MAX_COUNT), len(axes)
    )
    if not checks.is_traced(given):
        for number, axis in enumerate(axes):
            for length in np.unique(np.asarray(given)[..., number]).tolist():
                where = f"lengths has {length} on axis {number}"
                if not 0 <= length <= axis.keys:
                    raise ValueError(f"{where}; expected 0 to the key's length, {axis.keys}.")
                if length > 0:
                    windows.check_length(axis, length, where)
        return lengths, None
    rules = np.array([(*windows.length_rule(axis), axis.keys) for axis in axes], np.int32)
    least, unit, most = (jax.lax.expand_dims(x, range(lengths.ndim - 1)) for x in rules.T)
    fits = (lengths == 0) | ((lengths >= least) & (lengths <= most) & (lengths % unit == 0))
    return jnp.where(fits.all(-1, keepdims=True), lengths, most), fits.all(-1)


@dataclasses.dataclass(frozen=True)
class Placement:
    # `key_mask` and `segment_ids` are `[..., *grid]`; `lengths` and `query_offset` `[..., axes]`.
    arrays: Arrays
    valid: jax.Array | None  # for each batch entry, if only tracing keeps it from being refused

    @classmethod
    def checked(
        cls,
        window: Window,
        key: Any,  # for its shape
        key_mask: Any,
        segment_ids: Any,
        lengths: Any,
        query_offset: Any,
    ) -> "Placement":
        rank, arrays, fits = len(window.size), {}, []
        if key_mask is not None:
            arrays["key_mask"] = checks.booleans("key_mask", key_mask)
        if segment_ids is not None:
            _check_segments(window)
            arrays["segment_ids"] = checks.clipped("segment_ids", segment_ids, checks.MAX_COUNT)
        for name, x in arrays.items():
            _on_key_grid(name, x, rank, key)
        if segment_ids is not None:
            fits.append(_ids_fit(checks.integers("segment_ids", segment_ids), rank))
        if lengths is not None:
            axes = windows.axes_on(window, key.shape[-2 - rank : -2], f" of key {key.shape}")
            arrays["lengths"], lengths_fit = _lengths(lengths, axes)
            fits.append(lengths_fit)
        if query_offset is not None:
            offset = checks.clipped("query_offset", query_offset, checks.MAX_AXIS)
            offset = offset[..., None] if rank == 1 else offset
            arrays["query_offset"] = _for_each_axis("query_offset", offset, rank)
        given = [x for x in fits if x is not None]
        return cls(arrays, functools.reduce(reference.table.times, given) if given else None)

    def batch_shapes(self, rank: int) -> dict[str, tuple[Shape, int]]:
        cores = {"lengths": 1, "query_offset": 1}
        return {name: (x.shape, cores.get(name, rank)) for name, x in self.arrays.items()}
